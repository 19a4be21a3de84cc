"""A side of a comparison: an interpreter, or requirements that pip builds into a cached environment."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from packaging.requirements import InvalidRequirement, Requirement
from platformdirs import user_cache_path

from attncheck.harness.errors import UsageError


def interpreter_for(side: str, say: Callable[[str], object]) -> str:
    side = side.strip()
    path = Path(side).expanduser()
    if (path / "bin" / "python").is_file():
        return str((path / "bin" / "python").absolute())
    if path.is_file() and os.access(path, os.X_OK) and path.suffix not in (".txt", ".in", ".whl"):
        return str(path.absolute())  # not resolved: a venv's python is a link out of it
    if path.is_file():
        wheel = path.suffix == ".whl"
        return _built([*([] if wheel else ["-r"]), str(path.absolute())], _contents(path, set()), say)
    if re.fullmatch(r"python[\d.]*", side) and (found := shutil.which(side)):
        return found
    if not side or side.startswith(("/", ".", "~", "python")) or side.endswith((".txt", ".in", "/python")):
        raise UsageError(f"{side!r} is no interpreter, environment or requirements file: it does not exist")
    requirements = [f"torch=={word}" if word[0].isdigit() else word for word in side.split()]
    try:
        for requirement in requirements:
            Requirement(requirement)
    except InvalidRequirement:
        raise UsageError(f"{side!r} is neither a file nor requirements such as 'torch==2.14.1 xformers'") from None
    return _built(requirements, b"", say)


def _contents(path: Path, seen: set[Path]) -> bytes:
    """A requirements file and those that it includes, so that an edit to any of them builds anew."""
    if path.resolve() in seen or not path.is_file():
        return b""
    seen.add(path.resolve())
    text = path.read_bytes()
    included = re.findall(rb"(?m)^\s*(?:-r|-c|--requirement|--constraint)[ =]*(\S+)", text)
    return text + b"".join(_contents(path.parent / os.fsdecode(name), seen) for name in included)


def _built(arguments: list[str], contents: bytes, say: Callable[[str], object]) -> str:
    key = hashlib.sha256(repr((sys.version, arguments, contents)).encode()).hexdigest()[:16]
    folder = user_cache_path("attncheck", ensure_exists=True) / key
    python, complete = folder / "bin" / "python", folder / "complete"
    with FileLock(f"{folder}.lock"):
        if not complete.exists():
            say(f"Installing {' '.join(arguments)} into {folder}")
            _run([sys.executable, "-m", "venv", "--clear", str(folder)], arguments)
            _run([str(python), "-m", "pip", "install", "--quiet", *arguments, "numpy"], arguments)
            complete.touch()
    return str(python)


def _run(command: list[str], arguments: list[str]) -> None:
    ran = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if ran.returncode:
        lines = (ran.stdout + ran.stderr).strip().splitlines() or [f"status {ran.returncode}"]
        errors = [line for line in lines if line.startswith("ERROR")] or lines
        raise UsageError(f"cannot install {' '.join(arguments)}: {errors[-1][:300]}")
