"""What pip would read from this machine for some requirements, so that a change to any of it builds anew."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

INCLUDES = ("-r", "-c", "--requirement", "--constraint")
# What a build or a run leaves in a project's folder, and is no part of its source.
LEFT_BEHIND = re.compile(r"\..*|__pycache__|build|dist|.*\.egg-info")
MARKS_OF_NO_SOURCE = ("pyvenv.cfg", "report.json")  # an environment, and one of our reports


def local_paths(words: Sequence[str], folder: Path, seen: set[Path] | None = None) -> Iterator[Path]:
    """The files and folders that pip's arguments name, directly or through requirements files."""
    seen = set() if seen is None else seen
    for before, word in zip(["", *words], words, strict=False):
        # pip takes some paths from the file that names them, and others from the current folder.
        for path in (folder / _as_path(word), _as_path(word)):
            is_path = before.startswith("-") or "/" in word or path.suffix or word.startswith(".")
            if not (is_path and os.path.exists(path)) or path.resolve() in seen:
                continue
            seen.add(path.resolve())
            yield path
            if before in INCLUDES and path.is_file():
                yield from local_paths(_words_of(path), path.parent, seen)


def digest_of(paths: Sequence[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        for file in _files_under(path):
            digest.update(os.fsencode(file.relative_to(path)))
            with file.open("rb") as stream:
                while chunk := stream.read(2**20):
                    digest.update(chunk)
    return digest.hexdigest()


def _words_of(requirements: Path) -> list[str]:
    words = []
    for line in os.path.expandvars(requirements.read_text("utf-8-sig", errors="replace")).splitlines():
        line = re.sub(r"(^|\s)#.*|;\s.*", "", line).strip()
        if option := re.fullmatch(r"(--[\w-]+|-\w)[\s=]*(.*)", line):
            words += [option[1], option[2].strip("'\"")]
        elif line:
            words.append(line)
    return words


def _as_path(word: str) -> Path:
    if url := re.search(r"file:\S+", word):
        return Path(url2pathname(urlparse(url[0]).path))
    return Path(os.path.expanduser(re.sub(r"\[[^\]]*\]$", "", word)))  # less its extras


def _files_under(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif path.is_dir():
        for inner in sorted(path.iterdir()):
            if inner.is_file() or _holds_source(inner):
                yield from _files_under(inner)


def _holds_source(folder: Path) -> bool:
    if folder.is_symlink():
        return False
    if LEFT_BEHIND.fullmatch(folder.name) and not (folder / "__init__.py").exists():
        return False
    return not any((folder / mark).exists() for mark in MARKS_OF_NO_SOURCE)
