"""A side of a comparison: an interpreter, or requirements that pip builds into a cached environment."""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from packaging.requirements import InvalidRequirement, Requirement
from platformdirs import user_cache_path

from attncheck.harness.errors import UsageError
from attncheck.harness.worker.local_files import digest_of, local_paths

ARCHIVES = (".whl", ".zip", ".tar.gz")


def interpreter_for(side: str, say: Callable[[str], object]) -> str:
    side = side.strip()
    path = Path(side).expanduser()
    if (path / "bin" / "python").is_file():
        return str((path / "bin" / "python").absolute())
    if path.is_file() and os.access(path, os.X_OK) and not side.endswith((".txt", ".in", *ARCHIVES)):
        return str(path.absolute())  # not resolved: a venv's python is a link out of it
    if path.is_file() and not side.endswith(ARCHIVES):
        return _built(["-r", str(path.absolute())], say)
    if path.is_file() or _is_a_project(side, path):
        return _built([str(path.absolute())], say)
    if re.fullmatch(r"python[\d.]*", side) and (found := shutil.which(side)):
        return found
    if side and path.is_dir() and side.startswith(("/", ".", "~")):
        raise UsageError(f"{side!r} is no environment or project: it has no bin/python, pyproject.toml or setup.py")
    if not side or side.startswith(("/", ".", "~", "python")) or side.endswith((".txt", ".in", "/python")):
        raise UsageError(f"{side!r} is no interpreter, environment or requirements file: it does not exist")
    requirements = [f"torch=={word}" if word[0].isdigit() else word for word in side.split()]
    try:
        for requirement in requirements:
            Requirement(requirement)
    except InvalidRequirement:
        raise UsageError(f"{side!r} is neither a file nor requirements such as 'torch==2.14.1 xformers'") from None
    return _built(requirements, say)


def _is_a_project(side: str, path: Path) -> bool:
    """As for pip, a bare word is a package's name even if a folder has it too."""
    is_path = "/" in side or side.startswith(".")
    return is_path and any((path / name).is_file() for name in ("pyproject.toml", "setup.py"))


def _built(arguments: list[str], say: Callable[[str], object]) -> str:
    paths = list(local_paths(arguments, Path.cwd()))
    # Two jobs may hold other requirements under one name, and must not take turns at one environment.
    texts = [path.read_bytes() for path in paths if path.suffix in (".txt", ".in") and path.is_file()]
    named = [str(path.resolve()) for path in paths]
    key = hashlib.sha256(repr((sys.version, arguments, named, texts)).encode()).hexdigest()[:16]
    folder = user_cache_path("attncheck", ensure_exists=True) / key
    python, complete = folder / "bin" / "python", folder / "complete"
    with FileLock(f"{folder}.lock"):
        if not complete.exists() or complete.read_text() != digest_of(paths):
            say(f"Installing {' '.join(arguments)} into {folder}")
            # pip keeps the wheel that it built from an archive under the archive's name.
            fresh = ["--no-cache-dir"] if any(path.name.endswith(ARCHIVES[1:]) for path in paths) else []
            _run([sys.executable, "-m", "venv", "--clear", str(folder)], arguments)
            _run([str(python), "-m", "pip", "install", "--quiet", *fresh, *arguments, "numpy"], arguments)
            complete.write_text(digest_of(paths))  # after the build, which may write into a project's folder
    return str(python)


def _how_to_build_against_torch(arguments: list[str]) -> str:
    """Such a build takes a compiler and may take hours, so it is the user's to start."""
    pinned = [each for each in arguments if re.match(r"torch\s*[=<>~!]", each)]
    others = [each for each in arguments if each not in pinned]
    return (
        f"cannot install {' '.join(arguments)} in one step: a package is built against torch, as flash-attn is. "
        "Build this side once, and then give its folder, side-env, in its place:\n"
        "  python -m venv side-env\n"
        f"  side-env/bin/pip install {shlex.join(pinned or ['torch'])} numpy ninja packaging psutil setuptools wheel\n"
        f"  side-env/bin/pip install --no-build-isolation {shlex.join(others)}\n"
        "From torch 2.14 on, flash-attn 2.8.3 also needs the edit in docs/gpu.md."
    )


def _run(command: list[str], arguments: list[str]) -> None:
    ran = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if ran.returncode:
        said = ran.stdout + ran.stderr
        if "No module named 'torch'" in said:
            raise UsageError(_how_to_build_against_torch(arguments))
        lines = said.strip().splitlines() or [f"status {ran.returncode}"]
        errors = [line for line in lines if line.startswith("ERROR")] or lines
        raise UsageError(f"cannot install {' '.join(arguments)}: {errors[-1][:300]}")
