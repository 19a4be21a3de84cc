"""From a Fault to a Finding: its recording, its pictures, and a script that has been run."""

from __future__ import annotations

import hashlib
import math
import os
import re
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path

from attncheck.harness.data.call import BaseCall
from attncheck.harness.data.findings import Finding
from attncheck.harness.data.settings import Settings
from attncheck.harness.errors import UsageError
from attncheck.harness.faults.investigation import Fault
from attncheck.harness.faults.recording import Recording, basis_of, saved_files
from attncheck.harness.privacy import anonymous
from attncheck.harness.subject import Subject
from attncheck.harness.trial import Property, reference
from attncheck.harness.worker.source import is_installed
from attncheck.reports.script import Library, reproduces, script_files


def write_up(
    fault: Fault,
    subject: Subject,
    properties: Sequence[Property],
    settings: Settings,
    hurry: bool = False,
    draft: Finding | None = None,
) -> Finding:
    """`hurry` makes no further calls. `draft` is an earlier write-up of this fault."""
    if hurry and draft:
        return draft
    with subject.impatient(subject.pace.patience):
        finding, recording, lines = _described(fault, subject, properties, settings, hurry, draft)
    finding.files = script_files(finding, recording, _library(subject, lines, settings))
    if draft and draft.reproduced is not None and finding.files.items() <= draft.files.items():
        finding.reproduced = draft.reproduced
    elif not hurry:
        seconds = 30 + 3 * subject.load_seconds + 2 * subject.pace.patience
        finding.reproduced = reproduces(finding, subject.target.python, seconds + _repeating_seconds(fault, subject))
    finding.files |= saved_files(finding, recording)
    return finding


def _described(
    fault: Fault,
    subject: Subject,
    properties: Sequence[Property],
    settings: Settings,
    hurry: bool,
    draft: Finding | None,
) -> tuple[Finding, Recording, list[int]]:
    """The finding without its files, its calls, and the backend's lines that its script needs."""
    reproducer, failure = fault.reproducer, fault.failure
    earlier: list[BaseCall] = []
    for step in () if hurry else reproducer.before:
        trial = subject.attempt(step)
        if trial.status != "declined":
            earlier += trial.calls
    basis = basis_of(failure.claim, failure.calls[-1], subject.spec)
    recording = Recording((*earlier, *failure.calls), failure.claim, reproducer.tries, len(earlier), basis)

    calls_on = not hurry and failure.symptom not in ("crash", "hang")
    traced = subject.execute(failure.calls[-1], trace=True) if calls_on else failure.result
    owner, also = _properties_broken(fault, properties)
    name = draft.id if draft else _name(fault, subject.name)
    finding = Finding(
        id=name,
        backend=subject.name,
        kind=subject.spec.kind_name,
        property=owner,
        also=also,
        diagnosis=fault.diagnosis,
        cause=fault.explanation.cause if fault.explanation else None,
        trigger=fault.trigger,
        other_triggers=not fault.has_one_trigger,
        symptom=failure.symptom,
        output=failure.output,
        message=failure.message,
        identity=fault.identity,
        case=fault.case if fault.case.is_history else failure.calls[-1].case,
        needs_property=None if reproducer.step.property is reference else reproducer.step.property.name,
        tries=reproducer.tries,
        earlier_calls=len(earlier),
        versions=subject.versions,
        device=f"{subject.device} ({subject.hardware})",
        kernels=subject.kernel_names(traced.kernels),
        grids=subject.kind.grids(subject, failure)
        if calls_on and not reproducer.before and reproducer.tries == 1
        else [],
        repro=f"findings/{name}/repro.py",
        seconds_to_find=round(fault.seconds_to_find, 3),
        seconds_to_explain=round(fault.seconds_to_explain, 3),
    )
    if settings.workload and not hurry:
        finding.meets_model = (draft and draft.meets_model) or subject.kind.model_meets(
            settings.workload, fault, subject
        )
    # Only the branches that ran are shown, which is safe only if the script makes no other call.
    lines = traced.lines if len(recording.calls) == 1 and traced.status == "ok" else []
    return finding, recording, lines


def _repeating_seconds(fault: Fault, subject: Subject) -> float:
    """What a script needs for its earlier calls, and to repeat a fault that fires only sometimes."""
    calls = 2 * fault.reproducer.tries + len(fault.reproducer.before)
    return 3 * calls * subject.pace.estimate(fault.case)


def _properties_broken(fault: Fault, properties: Sequence[Property]) -> tuple[str, list[str]]:
    """One that owns certain symptoms is not blamed for a wrong value that its call happened to meet."""
    if owner := next((each.name for each in properties if fault.failure.symptom in each.owns), None):
        return owner, []
    bystanders = {each.name for each in properties if each.owns}
    first, *others = [name for name in (fault.found_by, *sorted(fault.breaks)) if name not in bystanders] or [
        reference.name if reference in properties else fault.found_by
    ]
    return first, [name for name in others if name != first]


def _name(fault: Fault, backend: str) -> str:
    name = re.sub(r"\W+", "-", backend, flags=re.ASCII).strip("-")[-40:]
    digest = hashlib.sha256(f"{backend} {fault.case} {fault.failure.symptom}".encode()).hexdigest()
    return f"{name}-{digest[:8]}"


def _library(subject: Subject, lines: list[int], settings: Settings) -> Library:
    place = subject.target.function
    if isinstance(place, str) and not place.startswith("attncheck.adapters."):
        module, _, function = place.partition(":")
        code = f"from {module} import {function.partition('.')[0]} as attention"
        code = f"sys.path += [{', '.join(_import_paths(module, settings))}]\n{code}"
        function = ".".join(["attention", *function.split(".")[1:]])
        if subject.setup_at:
            code += f"\n{function}{subject.setup_at}.setup()"
    else:
        code, function = _source(subject, lines)
        if not code:
            code, function = "from your_module import attention  # the backend has no source to show", "attention"
    hang_seconds = min(settings.timeout, math.ceil(subject.pace.patience))
    return Library(code, function, subject.spec, subject.device, hang_seconds)


def _source(subject: Subject, lines: list[int]) -> tuple[str, str]:
    try:
        code, function = subject.ask("source", lines)
    except UsageError:  # the backend no longer loads, which must not cost the finding
        return "", ""
    return code, function


def _import_paths(module: str, settings: Settings) -> Iterator[str]:
    """The user's folders, from where the run started and from the script, unless a path would name the user."""
    here, top = Path.cwd(), module.partition(".")[0]
    given = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    added = [path for path in sys.path if path not in given and not is_installed(path + os.sep)]
    own = (path for path in added if path and (Path(path).is_relative_to(here) or PathFinder.find_spec(top, [path])))
    for folder in dict.fromkeys([here, *(Path(path).absolute() for path in own)]):
        ways = {
            "{!r}": os.path.relpath(folder),
            "sys.path[0] + {!r}": f"/../../{os.path.relpath(folder, settings.report or here)}",
        }
        yield from (form.format(way) for form, way in ways.items() if anonymous(f"/{way}") == f"/{way}")
