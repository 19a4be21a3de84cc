"""Reruns saved findings: on any backend, or across versions to find the first that fails."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from importlib.machinery import PathFinder
from pathlib import Path

from attncheck import adapters, engine
from attncheck.harness.data.findings import Finding, Status
from attncheck.harness.data.settings import Settings
from attncheck.harness.errors import UsageError
from attncheck.harness.faults.recording import Recording, find_saved, load
from attncheck.harness.subject import Subject
from attncheck.harness.trial import BaseTrial, Step
from attncheck.harness.worker.environments import interpreter_for
from attncheck.reports.rendering import printable, versions

Say = Callable[[str], object]


def _replayed(subject: Subject, finding: Finding, recording: Recording) -> BaseTrial:
    step = Step(recording.as_property(finding.property), finding.case)
    for call in recording.calls:
        if reason := subject.refuses(call.case):
            return subject.declined(step, reason)
    if subject.returned:
        subject.restart()
    # On its own backend, a finding in the gradients proves that there is a backward pass.
    subject.differentiable |= finding.output in subject.kind.gradients and finding.backend == subject.name
    trial = subject.attempt(step)
    if trial.ran_cleanly:  # a bound too wide for the values still shows that a crash or a NaN is gone
        trial.status, trial.reason = "passed", ""
    return trial


def _describe(trial: BaseTrial) -> str:
    word = {"failed": "FAILS", "passed": "passes", "declined": "declined", "unchecked": "not checked"}[trial.status]
    return printable(f"{word}: {trial.reason}" if trial.reason else word)


def replay(paths: Sequence[Path], backend: str | None, side: str | None, settings: Settings, say: Say) -> Status:
    saved = [load(found) for path in paths for found in find_saved(path)]
    python = interpreter_for(side, say) if side else None
    statuses = []
    for name in dict.fromkeys(backend or _own_backend(finding) for finding, _ in saved):
        with engine.opened(engine.target_of(name, python), settings) as subject:
            say(printable(f"{name}: {versions(subject.versions)} on {subject.device}"))
            for finding, recording in saved:
                if backend or finding.backend == name:
                    trial = _replayed(subject, finding, recording)
                    statuses.append(trial.status)
                    say(f"  {finding.id} {_describe(trial)}\n    saved as: {printable(finding.diagnosis)}")
    if "failed" in statuses:
        return Status.FINDINGS
    if "passed" in statuses:
        return Status.PASSED
    say(
        "Nothing was checked: "
        + ("the backend declined every saved finding." if saved else "no saved finding is there.")
    )
    return Status.TOO_LITTLE_CHECKED


def _own_backend(finding: Finding) -> str:
    """A saved file may name a registered backend or the user's own code, and nothing else to be imported."""
    module, colon, _ = finding.backend.partition(":")
    own_folders = [os.getcwd(), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    source = printable(f"{finding.id} is from {finding.backend}")
    if not colon and not {module, module.lower()} & adapters.registered().keys():
        raise UsageError(f"{source}, which is not installed or has no importable name. Add --backend module:function.")
    if colon and not PathFinder.find_spec(re.split("[./]", module)[0], own_folders):
        advice = printable(f"Put its folder on PYTHONPATH, or if it is installed, add --backend {finding.backend}")
        raise UsageError(f"{source}, which is not in this folder. {advice}")
    return finding.backend


def bisect(path: Path, sides: Sequence[str], backend: str | None, settings: Settings, say: Say) -> Status:
    found = find_saved(path)
    if len(found) != 1:
        raise UsageError(f"{path} holds {len(found)} findings. Name one folder under findings/.")
    finding, recording = load(found[0])
    fails: dict[str, bool | None] = {}

    def probe(side: str) -> bool | None:
        if side not in fails:
            target = engine.target_of(backend or _own_backend(finding), interpreter_for(side, say))
            with engine.opened(target, settings, side) as subject:
                trial = _replayed(subject, finding, recording)
                say(f"{side} ({versions(subject.versions)}) {_describe(trial)}")
            fails[side] = {"failed": True, "passed": False}.get(trial.status)
        return fails[side]

    # It may have been fixed again by the last, so the search needs a failing end first.
    end = 0 if probe(sides[0]) else next((i for i in reversed(range(len(sides))) if probe(sides[i])), None)
    if end is None:
        judged = False in fails.values()
        say("It fails on none of them." if judged else "Nothing was checked: every one declined it.")
        return Status.FINDINGS if judged else Status.TOO_LITTLE_CHECKED
    first, earlier = sides[end], list(sides[:end])
    while earlier:
        middle = len(earlier) // 2
        verdict = probe(earlier[middle])
        if verdict:
            first, earlier = earlier[middle], earlier[:middle]
        else:
            earlier = earlier[:middle] * (verdict is None) + earlier[middle + 1 :]
    say(f"First failing: {first}" + (" (the first in the list, so it may be older)" if end == 0 else ""))
    return Status.PASSED
