"""Sides that pip builds. The wheels are made here, so no index is needed."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from attncheck import UsageError
from attncheck.harness.worker.environments import interpreter_for
from attncheck.harness.worker.local_files import digest_of, local_paths

# A build backend that needs no other package: it hands over the wheel that lies in the project.
BACKEND = """
import shutil
def build_wheel(folder, *arguments, **options):
    return shutil.copy("kernel-0.1-py3-none-any.whl", folder).rpartition("/")[2]
"""


def write_wheel(folder, name, source=""):
    path = folder / f"{name}-0.1-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{name}.py", source)
        wheel.writestr(f"{name}-0.1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 0.1\n")
        wheel.writestr(f"{name}-0.1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{name}-0.1.dist-info/RECORD", "")
    return path


@pytest.fixture
def offline(tmp_path, monkeypatch):
    for name in ("index", "project"):
        (tmp_path / name).mkdir()
    write_wheel(tmp_path / "index", "numpy")
    for name, value in {"XDG_CACHE_HOME": "cache", "PIP_FIND_LINKS": "index"}.items():
        monkeypatch.setenv(name, str(tmp_path / value))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.chdir(tmp_path)


def test_requirements_are_installed_once_and_a_failure_is_an_error(offline):
    Path("requirements.txt").write_bytes(b"\xef\xbb\xbfnumpy==0.1\r\n\r\n")
    said = []
    assert len({interpreter_for("requirements.txt", said.append) for _ in range(2)}) == len(said) == 1
    with pytest.raises(UsageError, match=r"cannot install torch==0\.0\.1"):
        interpreter_for("0.0.1", said.append)


def test_a_side_that_is_built_against_torch_is_refused_with_commands_that_install_it(offline):
    project = Path("project")
    (project / "backend.py").write_text(BACKEND.replace("    return", "    import torch\n    return"))
    (project / "pyproject.toml").write_text('[build-system]\nrequires=[]\nbuild-backend="backend"\nbackend-path=["."]')
    write_wheel(project, "kernel")
    for name in ("torch", "ninja", "packaging", "psutil", "setuptools", "wheel"):
        write_wheel(Path("index"), name)
    with pytest.raises(UsageError, match="built against torch") as refusal:
        interpreter_for("./project", print)
    commands = [line for line in str(refusal.value).splitlines() if line.startswith("  ")]
    subprocess.run(" && ".join(commands).replace("python", sys.executable, 1), shell=True, check=True)
    subprocess.run([interpreter_for("side-env", print), "-c", "import kernel"], check=True)


@pytest.mark.parametrize("side", ["requirements.txt", "./project"])
def test_an_environment_is_built_again_when_the_wheel_or_folder_that_it_names_changes(offline, side):
    project = Path("project")
    (project / "backend.py").write_text(BACKEND)
    (project / "pyproject.toml").write_text('[build-system]\nrequires=[]\nbuild-backend="backend"\nbackend-path=["."]')
    Path("requirements.txt").write_text("./project/kernel-0.1-py3-none-any.whl\n")
    said = []
    for release in "12":
        write_wheel(project, "kernel", f"print({release})")
        python = interpreter_for(side, said.append)
        assert subprocess.check_output([python, "-c", "import kernel"], text=True).strip() == release
    assert interpreter_for(side, said.append) == python and len(said) == 2


@pytest.mark.parametrize(
    "line",
    [
        "./project",
        "project/",
        "-e ./project[fast]",
        "--editable=project",
        "-e .",
        "\ufeff./project ; python_version > '3'  # ours\r\n",
        "kernel @ file://{folder}/project",
        "--find-links project\nkernel",
        "-r more/inner.txt",
    ],
)
def test_each_way_to_name_a_local_folder_is_followed(tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    for folder in ("project/build", "project/.git", "more"):
        Path(folder).mkdir(parents=True)
    Path("more/inner.txt").write_text("./project")
    Path("requirements.txt").write_bytes(line.format(folder=tmp_path).encode())

    def digest_after_writing(name):
        Path(name).write_text("changed")
        return digest_of(list(local_paths(["-r", "requirements.txt"], tmp_path)))

    before = digest_after_writing("project/.git/HEAD")
    assert before == digest_after_writing("project/build/kernel.o") != digest_after_writing("project/kernel.py")
