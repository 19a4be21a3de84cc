import json
import sys
import zipfile

import pytest

from attncheck import UsageError
from attncheck.harness.worker.environments import interpreter_for


@pytest.fixture
def release(tmp_path):
    """An interpreter under which `samples:versioned` is a given release."""

    def interpreter(number, variable="RELEASE"):
        path = tmp_path / f"python-{number}"
        path.write_text(f'#!/bin/sh\n{variable}={number} exec "{sys.executable}" "$@"\n')
        path.chmod(0o755)
        return path

    return interpreter


@pytest.fixture
def gate(shell, tmp_path):
    def run(old, new, *options, backend="samples:versioned"):
        ran = shell("attncheck", "gate", "--backend", backend, "--old", old, "--new", new, "--time", "3", *options)
        changes = json.loads((tmp_path / "attncheck-report/report.json").read_text())["gate"]["changes"]
        return ran.returncode, {change["kind"]: change for change in changes}

    return run


def test_a_new_fault_fails_the_gate_until_it_is_accepted(gate, release, shell, tmp_path):
    status, changes = gate(release(1), release(2))
    assert (status, set(changes)) == (1, {"new fault", "in both"})
    assert "65 or more keys" in changes["new fault"]["summary"] and "softcap" in changes["in both"]["summary"]
    folder = tmp_path / "attncheck-report/findings" / changes["new fault"]["finding"]
    assert [shell(folder / "repro.py", RELEASE=number).returncode for number in "12"] == [0, 1]
    assert (
        "First failing: " + str(release(2))
        in shell("attncheck", "bisect", folder, *map(release, (1, 2, 3, 4)), "--backend", "samples:versioned").stdout
    )

    (tmp_path / "ledger.toml").write_text(changes["new fault"]["entry"])
    status, changes = gate(release(1), release(2), "--ledger", "ledger.toml")
    assert status == 0 and changes["new fault"]["accepted"]


def test_the_other_way_round_it_is_fixed(gate, release):
    status, changes = gate(release(2), release(1))
    assert (status, set(changes)) == (0, {"fixed", "in both"})


def test_an_old_fault_that_fires_on_more_inputs_is_a_regression(gate, release):
    status, changes = gate(release(2), release(3))
    assert status == 1 and "17 or more keys" in changes["new fault"]["summary"]


def test_lost_support_is_a_regression_and_gained_support_is_not(gate, release, tmp_path):
    status, changes = gate(release(1), release(4))
    assert status == 1 and "causal was removed" in changes["support lost"]["summary"]
    (tmp_path / "ledger.toml").write_text(changes["support lost"]["entry"])
    assert gate(release(1), release(4), "--ledger", "ledger.toml")[0] == 0
    status, changes = gate(release(4), release(1))
    assert status == 0 and "support gained" in changes


def test_a_stray_read_that_is_lucky_on_the_old_side_is_in_both(gate, release):
    status, changes = gate(release(1), release(2), backend="samples:reads_stray_memory")
    assert (status, set(changes)) == (0, {"in both"})


def test_a_worse_note_fails_and_drift_fails_only_past_a_limit(gate, release):
    sides = release("plain", "KERNEL"), release("eager", "KERNEL")
    status, changes = gate(*sides, backend="samples:chosen")
    assert status == 1 and "drift" not in changes and "score_overflow" in changes["note worse"]["summary"]
    assert gate(*sides, "--max-drift", "0", backend="samples:chosen")[1]["drift"]["fails"]


def test_the_gate_can_fail_only_on_what_the_model_meets(gate, release, tmp_path):
    (tmp_path / "config.json").write_text('{"n_head": 2, "n_embd": 16, "n_positions": 32}')
    status, changes = gate(release(1), release(2), "--model", "config.json", "--only-model")
    assert status == 0 and "not seen to meet" in changes["new fault"]["summary"]


@pytest.mark.parametrize("backend", ["sdpa", "zoo:last_row_lost_one_call_in_three", "zoo:scale_cached_by_shape"])
def test_a_version_against_itself_passes_whatever_bugs_it_has(gate, backend):
    assert gate(sys.executable, sys.executable, backend=backend)[0] == 0


@pytest.mark.parametrize(
    ("side", "words"), [("./venv/bin/python", "does not exist"), ("torch=2", "neither"), ("/bin/true", "--new")]
)
def test_a_side_that_cannot_run_is_an_error(shell, side, words):
    ran = shell("attncheck", "gate", "--backend", "sdpa", "--old", sys.executable, "--new", side)
    assert ran.returncode == 4 and words in ran.stdout and "Traceback" not in ran.stdout


def test_requirements_are_installed_once_and_a_failure_is_an_error(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "numpy-0.1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("numpy-0.1.dist-info/METADATA", "Metadata-Version: 2.1\nName: numpy\nVersion: 0.1\n")
        wheel.writestr("numpy-0.1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("numpy-0.1.dist-info/RECORD", "")
    for name, value in {"XDG_CACHE_HOME": tmp_path, "PIP_NO_INDEX": 1, "PIP_FIND_LINKS": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    (tmp_path / "requirements.txt").write_bytes(b"\xef\xbb\xbfnumpy==0.1\r\n\r\n")
    said = []
    assert len({interpreter_for(str(tmp_path / "requirements.txt"), said.append) for _ in range(2)}) == len(said) == 1
    with pytest.raises(UsageError, match=r"cannot install torch==0\.0\.1"):
        interpreter_for("0.0.1", said.append)
