import json
import sys

import pytest

from attncheck.harness.data.settings import Settings
from attncheck.harness.privacy import anonymous
from attncheck.harness.search.comparison import Comparison
from attncheck.harness.trial import Step, by_name
from attncheck.kernels.case import Case
from attncheck.kernels.properties import PROPERTIES
from harnessing import Backends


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
    def run(old, new, *options, backend="samples:versioned", **variables):
        sides = ("--old", old, "--new", new)
        ran = shell("attncheck", "gate", "--backend", backend, *sides, "--time", "3", *options, **variables)
        print(ran.stdout)
        changes = json.loads((tmp_path / "attncheck-report/report.json").read_text())["gate"]["changes"]
        return ran.returncode, {change["kind"]: change for change in changes}

    return run


@pytest.fixture
def between(gate, release):
    def run(old, new, *options, **variables):
        sides = (release(name, "KERNEL") for name in (old, new))
        return gate(*sides, *options, backend="releases:attention", **variables)

    return run


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("raises_past_16_keys", "wrong_past_16_keys", "in another way"),
        ("declines_past_16_keys", "wrong_past_16_keys", "17 or more keys"),
        ("nan_past_16_keys", "segfaults_past_16_keys", "SIGSEGV"),
        ("nan_past_16_keys", "wrong_past_16_keys", "in another way"),
        ("wrong_past_16_keys", "wronger_past_16_keys", "in another way"),
        ("wrong_past_16_keys", "wrong_past_16_keys_and_segfaults_if_causal", "SIGSEGV"),
        ("wrong_past_16_keys", "wrong_past_16_keys_and_wronger_if_causal", "in another way"),
        ("wrong_once_in_3", "wrong_once_in_3_and_past_16_keys", "The old side fails there too"),
        ("seldom_wrong_past_16_keys", "wrong_past_16_keys", "more rarely"),
        ("wrong_once_in_200", "wrong_once_in_3", "not on every call"),
    ],
)
def test_one_failure_on_the_old_side_excuses_no_other_on_the_new(between, old, new, words):
    status, changes = between(old, new)
    assert status == 1 and words in changes["new fault"]["summary"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("wrong_in_float16_and_raises_past_16_keys", "wrong_in_float16"),
        ("garbage_past_16_keys", "garbage_past_16_keys"),
        ("segfaults_past_16_keys", "segfaults_past_16_keys"),
    ],
)
def test_a_fault_that_both_sides_have_is_no_regression(between, old, new):
    status, changes = between(old, new)
    assert status == 0 and "in both" in changes


@pytest.mark.parametrize(("old", "status"), [("plain", 1), ("wrong_once_in_200", 0)])
def test_a_fault_on_one_call_in_200_is_a_regression_unless_both_have_it(between, old, status):
    exited, changes = between(old, "wrong_once_in_200", "--time", "15")
    assert exited == status and [change["fails"] for change in changes.values() if change["finding"]] == [bool(status)]


def test_a_failure_seen_once_and_on_the_new_side_only_fails(between, tmp_path):
    status, changes = between("plain", "wrong_just_once", "--time", "8", MARK=str(tmp_path / "mark"))
    assert status == 1 and changes["not repeatable"]["finding"]


@pytest.mark.parametrize("sides", [("hardly_runs", "plain"), ("plain", "hardly_runs")], ids=["old", "new"])
def test_a_side_that_hardly_runs_gives_no_verdict_and_is_not_blamed(between, tmp_path, sides):
    status, changes = between(*sides)
    report = json.loads((tmp_path / "attncheck-report/report.json").read_text())
    assert status == 5 and not report["findings"] and "fixed" not in changes
    assert "build_mask() missing" in report["runs"][0]["problem"]


def test_a_checkout_that_hides_the_sides_own_copies_is_refused(shell, release, tmp_path):
    for folder, kernel in (("old", "zoo:plain"), ("new", "samples:top_left"), ("checkout", "zoo:plain")):
        (tmp_path / folder).mkdir()
        module, function = kernel.split(":")
        (tmp_path / folder / "kernel.py").write_text(f"from {module} import {function} as run")
    (tmp_path / "mine.py").write_text(
        "def attention(q, k, v, causal=False):\n    import kernel\n    return kernel.run(q, k, v, causal=causal)"
    )
    old, new = (release(side, f'PYTHONPATH="$PYTHONPATH":{tmp_path / side} SIDE') for side in ("old", "new"))
    command = ("attncheck", "gate", "--backend", "mine:attention", "--old", old, "--new", new, "--time", "2")
    ran = shell(*command)
    assert ran.returncode == 1
    assert all(f"kernel from {anonymous(str(tmp_path / side))}" in ran.stdout for side in ("old", "new"))

    (tmp_path / "checkout" / "kernel.py").rename(tmp_path / "kernel.py")
    ran = shell(*command)
    assert ran.returncode == 4 and f"hides that environment's own {tmp_path / 'old/kernel.py'}" in ran.stdout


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


def test_a_note_that_does_not_recur_is_no_change():
    with Backends() as old, Backends() as new:
        sides = old("zoo:plain"), new("releases:differs_once")
        determinism = by_name(PROPERTIES, "determinism")
        comparison = Comparison(*sides, [determinism], Settings(), ())
        comparison.attempt(Step(determinism, Case(kv_len=4, head_dim=4)))
    assert comparison.remarks["new"] and not comparison.worse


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
