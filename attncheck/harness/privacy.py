"""Keeps the user's name and machine out of reports. It is for text from outside, never for our own sentences."""

import contextlib
import functools
import getpass
import re
import socket
from pathlib import Path

NAMES_NOBODY = ("root", "localhost")


def anonymous(text: str) -> str:
    """Without this machine's home path, user name or host name."""
    for pattern, stand_in in _stand_ins():
        text = pattern.sub(stand_in, text)
    return text


@functools.cache
def _stand_ins() -> list[tuple[re.Pattern[str], str]]:
    patterns = {}
    home = str(Path.home())
    if len(home) > 1:
        patterns[rf"{re.escape(home)}(?![\w-])"] = "~"
    patterns[r"(/home|/Users)/[^/\s]+"] = "~"
    names = {socket.gethostname(): "HOST"}
    with contextlib.suppress(KeyError, OSError):
        names[getpass.getuser()] = "USER"
    for name, stand_in in names.items():
        if len(name) > 3 and name not in NAMES_NOBODY:
            patterns[rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])"] = stand_in
    return [(re.compile(pattern), stand_in) for pattern, stand_in in patterns.items()]
