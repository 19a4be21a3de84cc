"""The core works on a subject that is no attention kernel, with no search, shrinker, gate or report of its own."""

import ast
import sys
from pathlib import Path

import pytest

import attncheck
import running_sums
from attncheck import engine
from attncheck.gate import run_gate
from attncheck.harness.data.findings import Status
from attncheck.harness.data.settings import Settings
from attncheck.harness.faults.ledger import entry_for
from attncheck.replay import replay
from attncheck.reports.folder import read_report


def test_a_fault_is_found_shrunk_reported_replayed_and_accepted(tmp_path):
    assert attncheck.check("running_sums:right", time=0.3).runs[0].checked
    with pytest.raises(AssertionError, match="only with reverse, with 18 or more numbers"):
        attncheck.check("running_sums:wrong", time=1, report=tmp_path / "report")
    (finding,) = read_report(tmp_path / "report").findings
    assert finding.case == running_sums.Case(length=18, reverse=True)
    assert finding.reproduced
    assert "18 or more numbers" in (tmp_path / "report/report.html").read_text()

    for backend, status in ((None, Status.FINDINGS), ("running_sums:right", Status.PASSED), ("zoo:plain", 5)):
        assert replay([tmp_path / "report"], backend or finding.backend, None, Settings(), print) == status

    (tmp_path / "ledger.toml").write_text(entry_for(finding, [finding.trigger]))
    (known,) = attncheck.check("running_sums:wrong", time=0.5, ledger=tmp_path / "ledger.toml").runs[0].known
    assert known.hits and not known.stale


def test_the_gate_compares_two_versions_of_one(tmp_path, monkeypatch):
    for side, function in (("old", "right"), ("new", "wrong")):
        (tmp_path / side).mkdir()
        (tmp_path / side / "sums.py").write_text(f"from running_sums import {function} as sums")
        python = tmp_path / side / "python"
        paths = f"{tmp_path / side}:{Path(__file__).parent}"
        python.write_text(f'#!/bin/sh\nPYTHONPATH={paths} exec "{sys.executable}" "$@"\n')
        python.chmod(0o755)
    monkeypatch.chdir(tmp_path)
    settings = Settings(time=1, report=None)
    sides = (str(tmp_path / side / "python") for side in ("old", "new"))
    report = run_gate(engine.target_of("sums:sums"), *sides, settings, engine.journal_for(settings), print)
    assert [(change.kind, change.fails) for change in report.gate.changes] == [("new fault", True)]


def test_the_core_names_no_part_of_a_kernel():
    of_kernels = {"q", "k", "v", "qkv", "lse", "q_len", "kv_len", "causal", "mask", "bias", "kv_lens", "empty_rows"}
    for path in (Path(attncheck.__file__).parent / "harness").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        names = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        names |= {node.value for node in nodes if isinstance(node, ast.Constant)}
        assert not names & of_kernels, path
