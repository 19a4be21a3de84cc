import os
import subprocess
import sys
from pathlib import Path

import hypothesis
import pytest

from harnessing import Backends

ROOT = Path(__file__).parents[1]

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.pop("GITHUB_STEP_SUMMARY", None)


@pytest.fixture(scope="session")
def backends():
    with Backends() as opened:
        yield opened


@pytest.fixture
def shell(tmp_path):
    """Runs `attncheck`, `pytest` or a script as a user would, in an empty folder."""

    def run(program, *arguments, **variables):
        start = ["-m", program] if program in ("attncheck", "pytest") else [str(program)]
        paths = os.pathsep.join(str(ROOT / folder) for folder in ("tests", "examples"))
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        return subprocess.run(
            [sys.executable, *start, *map(str, arguments)],
            cwd=tmp_path,
            env=inherited | {"PYTHONPATH": paths, "COLUMNS": "200"} | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    return run
