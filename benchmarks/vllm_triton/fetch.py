"""Installs what the benchmark needs, once, outside the repository and the environment."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from filelock import FileLock

VERSIONS = {"vllm": "0.36.0", "triton": "3.7.1"}
CACHE = Path(os.environ.get("ATTNCHECK_BENCHMARK_CACHE", "~/.cache/attncheck-benchmarks")).expanduser()


def fetched(package: str) -> Path:
    """The folder that holds it."""
    folder = CACHE / f"{package}-{VERSIONS[package]}-{sys.implementation.cache_tag}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / "lock"):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                target = Path(scratch, package)
                pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile", "--only-binary=:all:"]
                subprocess.run([*pip, "--target", target, f"{package}=={VERSIONS[package]}"], check=True)
                target.rename(folder)
    return folder
