"""Results are never lost, stale or leaked, and nothing that follows a finding goes on without end."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import psutil
import pytest

from attncheck import engine
from attncheck.harness import privacy
from attncheck.harness.data.settings import Settings
from attncheck.harness.faults.triage import Triage
from attncheck.harness.trial import Step, reference
from attncheck.kernels.case import Case
from attncheck.kernels.properties import PROPERTIES
from attncheck.reports.folder import read_report
from attncheck.writeup import write_up
from harnessing import CountedSearch

TESTS = Path(__file__).parent


@contextlib.contextmanager
def running(folder, *arguments, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment = inherited | {"PYTHONPATH": str(TESTS)} | variables
    with subprocess.Popen([sys.executable, "-m", *arguments], cwd=folder, env=environment) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("command", "merged"),
    [
        (("attncheck", "run", "--backend"), 1),
        (("pytest", "--backend"), 1),
        (("pytest", "-n", "1", "--backend"), 3),  # a worker writes its findings, and leaves the report to the end
    ],
)
def test_a_killed_rerun_takes_back_the_earlier_pass_and_keeps_its_finding(shell, tmp_path, command, merged):
    backend, report = "unlucky:broken_on_demand", tmp_path / "attncheck-report"
    assert shell(*command, backend, "--attn-time=0.3").returncode == 0
    with running(tmp_path, *command, backend, "--attn-time=300", BROKEN="1") as process:
        wait_for(lambda: any(report.glob("findings/*/issue.md")) and (merged == 3 or read_report(report).findings))
        workers = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGTERM)
        process.wait()
        for worker in workers:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.terminate()
    assert shell("attncheck", "merge", report, "--report", "all").returncode == merged
    assert shell("attncheck", "replay", report, BROKEN="1").returncode == 1
    assert "<error" in (report / "junit.xml").read_text()
    assert "No new findings" not in (report / "summary.md").read_text() + (report / "report.html").read_text()


def test_a_rerun_that_cannot_start_takes_back_the_earlier_pass(shell):
    assert shell("attncheck", "run", "zoo:plain", "--time=0.3").returncode == 0
    assert shell("attncheck", "run", "zoo:gone").returncode == 4
    assert shell("attncheck", "merge", "attncheck-report", "--report", "all").returncode == 3


@pytest.mark.parametrize("program", [("attncheck", "run"), ("pytest",)])
def test_a_failed_write_hides_no_finding_and_is_no_pass(shell, tmp_path, program):
    (tmp_path / "attncheck-report" / "report.html").mkdir(parents=True)
    (tmp_path / "attncheck-report" / "findings").touch()
    ran = shell(*program, "--backend", "samples:top_left", "-x")
    assert ran.returncode == 1 and "top-left" in ran.stdout and "cannot write" in ran.stdout
    assert shell(*program, "--backend", "zoo:plain", "--attn-time=0.3").returncode == 4


def test_a_step_summary_that_cannot_be_written_hides_no_finding(shell):
    ran = shell("attncheck", "run", "samples:top_left", "-x", GITHUB_STEP_SUMMARY="no/such/folder")
    assert ran.returncode == 1 and "cannot write" in ran.stdout and "Traceback" not in ran.stdout


def test_a_backend_that_no_longer_loads_after_its_crash_is_still_a_finding(shell, tmp_path):
    ran = shell("attncheck", "run", "unlucky:loads_only_once", MARK=str(tmp_path / "mark"))
    assert ran.returncode == 1 and "SIGABRT" in ran.stdout and "the lock is held" in ran.stdout


def test_a_home_path_in_a_decline_reaches_no_report(shell, tmp_path):
    home = tmp_path / "alice"
    assert shell("attncheck", "run", "unlucky:declines_with_a_path", "--time=0.5", HOME=str(home)).returncode == 0
    assert "no kernel in ~/kernels" in (tmp_path / "attncheck-report/report.json").read_text()
    assert not [path for path in (tmp_path / "attncheck-report").iterdir() if "alice" in path.read_text()]


@pytest.mark.parametrize("user", ["root", "square"])
def test_a_users_name_is_not_taken_out_of_our_own_words(shell, tmp_path, user):
    ran = shell("attncheck", "run", "unlucky:takes_the_root_of_scale", "-x", LOGNAME=user)
    assert "its square root" in ran.stdout
    assert "its square root" in (tmp_path / "attncheck-report/summary.md").read_text()


def test_a_users_name_is_taken_out_of_a_backends_words(monkeypatch):
    monkeypatch.setenv("LOGNAME", "alice")
    monkeypatch.setattr(privacy, "_stand_ins", privacy._stand_ins.__wrapped__)
    assert privacy.anonymous("/tmp/torchinductor_alice/x.py, /home/bob/y") == "/tmp/torchinductor_USER/x.py, ~/y"


@pytest.mark.parametrize("name", ["hangs_past_70_keys", "top_left_and_hangs_past_70_keys"])
def test_after_a_finding_no_call_waits_out_the_timeout(backends, monkeypatch, name):
    """The waits are counted, and cut short."""
    subject, waits = backends(f"unlucky:{name}", timeout=3600), []
    execute = subject.process.execute

    def counted(request, timeout, meanwhile=None):
        result = execute(request, min(timeout, 1.0))
        if result.status == "hang":
            waits.append(timeout)
        return result

    monkeypatch.setattr(subject.process, "execute", counted)
    monkeypatch.setattr(subject.pace.__class__, "patience", 2.0)
    settings = Settings(report=None, profile="quick", time=60, timeout=3600)
    first = [Step(reference, Case(q_len=2, kv_len=3, causal=True)), Step(reference, Case(kv_len=80))]
    monkeypatch.setattr(engine, "saved_steps", lambda *_: first)
    (finding,) = engine.examine(subject, PROPERTIES, settings, engine.journal_for(settings), True).findings
    assert finding.symptom == ("wrong" if "top_left" in name else "hang") and finding.reproduced
    assert waits.count(3600) == (finding.symptom == "hang") and 0 < len(waits) < 20


def test_a_segfault_beside_a_forked_child_is_a_crash_and_leaves_nothing_running(shell, tmp_path):
    children = tmp_path / "children"
    ran = shell("attncheck", "run", "unlucky:segfaults_beside_a_child", "-x", CHILDREN=str(children))
    assert ran.returncode == 1 and "SIGSEGV" in ran.stdout and "did not return" not in ran.stdout
    assert "the script" not in ran.stdout
    wait_for(lambda: all(has_ended(int(pid)) for pid in children.read_text().split()))


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_leaves_no_orphan(tmp_path, stop):
    children = tmp_path / "children"
    with running(tmp_path, "attncheck", "run", "unlucky:waits_beside_a_child", CHILDREN=str(children)) as process:
        wait_for(lambda: children.exists() and children.read_text())
        started = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
        process.send_signal(stop)
    assert len(started) >= 3
    wait_for(lambda: all(map(has_ended, started)))


def test_a_lost_device_is_laid_to_its_call_and_hides_no_other_fault(backends):
    search = CountedSearch(backends("unlucky:loses_its_device_when_causal"), 150, [reference])
    search.run()
    faults = {fault.failure.symptom: fault for fault in search.triage.faults}
    assert len(search.triage.faults) == 2
    assert faults["crash"].trigger == {"causal": True} and "illegal memory access" in faults["crash"].diagnosis
    assert faults["wrong"].explanation.option == "scale"
    assert search.tallies["reference"].checked > 50 and not search.tallies["reference"].declined


@pytest.mark.skipif(not hasattr(signal, "SIGRTMIN"), reason="this system has no real-time signals")
def test_a_real_time_signal_is_a_crash(backends):
    outcome = backends("unlucky:dies_of_a_real_time_signal").attempt(Step(reference, Case(causal=True)))
    assert outcome.failure.symptom == "crash" and f"signal {signal.SIGRTMIN + 3}" in outcome.reason


def test_a_long_exception_keeps_its_first_and_last_lines(backends):
    message = backends("unlucky:raises_at_length").attempt(Step(reference, Case(causal=True))).reason
    assert message.startswith("RuntimeError: compiling failed") and message.endswith("BLOCK must be a power of 2")
    assert len(message) < 700


def test_a_long_exception_keeps_a_compilers_first_error(backends):
    message = backends("unlucky:fails_to_compile").attempt(Step(reference, Case())).reason
    assert "[...] error: 'tile' was not declared [...]" in message


def test_a_finding_is_written_before_the_model_is_asked_about(backends, tmp_path, monkeypatch):
    def killed(*_):
        raise SystemExit

    monkeypatch.setattr("attncheck.kernels.kind.KIND.model_meets", killed)
    settings = Settings(report=tmp_path, workload={"q_heads": 2, "head_dim": 8})
    with pytest.raises(SystemExit):
        engine.examine(backends("samples:top_left"), PROPERTIES, settings, engine.journal_for(settings))
    assert "top-left" in json.loads((tmp_path / "report.json").read_text())["findings"][0]["diagnosis"]


def test_asking_whether_a_long_context_model_meets_a_finding_keeps_to_2_gb(backends):
    subject = backends("samples:wrong_past_100_000_keys")
    step = Step(reference, Case(kv_len=131_072, logits="rising", values="one_hot", head_dim=4))
    fault = Triage(subject, (), 30).settle(step, subject.attempt(step).failure).culprit
    settings = Settings(workload={"q_heads": 32, "kv_heads": 8, "head_dim": 128, "max_len": 131_072})
    tracemalloc.start()
    try:
        finding = write_up(fault, subject, PROPERTIES, settings)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert finding.meets_model and peak < 1.5 * 2**30
