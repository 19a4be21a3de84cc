"""From a Fault to a Finding: its recording, its pictures, and a script that has been run."""

from __future__ import annotations

import hashlib
import os
import re
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path

from attncheck.harness.call import Call
from attncheck.harness.faults.grids import grids_of
from attncheck.harness.faults.investigation import Fault
from attncheck.harness.faults.lab import Lab
from attncheck.harness.faults.recording import Recording, basis_of, saved_files
from attncheck.harness.findings import Finding
from attncheck.harness.generation.workload import Workload
from attncheck.harness.settings import Settings
from attncheck.harness.subject import Subject
from attncheck.harness.trial import Property, reference
from attncheck.harness.worker.source import is_installed
from attncheck.reports.rendering import anonymous
from attncheck.reports.script import Library, reproduces, script_files


def write_up(
    fault: Fault,
    subject: Subject,
    properties: Sequence[Property],
    settings: Settings,
    hurry: bool = False,
    draft: Finding | None = None,
) -> Finding:
    """`hurry` makes no further calls: the user has pressed Ctrl-C. `draft` is an earlier write-up of this fault."""
    if hurry and draft:
        return draft
    known, failure = fault.known, fault.failure
    earlier: list[Call] = []
    for step in () if hurry else known.before:
        trial = subject.attempt(step).trial
        earlier += trial.calls if trial else ()
    basis = basis_of(failure.claim, failure.calls[-1], subject.spec)
    recording = Recording((*earlier, *failure.calls), failure.claim, known.tries, len(earlier), basis)

    calls_on = not hurry and failure.symptom not in ("crash", "hang")
    traced = subject.execute(failure.calls[-1], trace=True) if calls_on else failure.result
    owner, also = _properties_broken(fault, properties)
    identity = draft.id if draft else _identity(fault, subject.target.name)
    description = subject.description
    finding = Finding(
        id=identity,
        backend=subject.target.name,
        property=owner,
        also=also,
        diagnosis=anonymous(fault.diagnosis),
        cause=fault.explanation.cause if fault.explanation else None,
        trigger=fault.trigger or {},
        other_triggers=not fault.has_one_route,
        symptom=failure.symptom,
        output=failure.output,
        message=anonymous(failure.message),
        case=known.case if known.case.steps else failure.calls[-1].case,
        needs_property=None if known.step.property is reference else known.step.property.name,
        tries=known.tries,
        earlier_calls=len(earlier),
        versions=description.versions,
        device=f"{description.device} ({description.hardware})",
        kernels=subject.kernel_names(traced.kernels),
        grids=grids_of(subject, failure) if calls_on and not known.before and known.tries == 1 else [],
        meets_model=_meets(settings.workload, fault, subject) if settings.workload and not hurry else None,
        repro=f"findings/{identity}/repro.py",
        seconds_to_find=round(fault.seconds_to_find, 3),
        seconds_to_explain=round(fault.seconds_to_explain, 3),
    )
    # Only the branches that ran are shown, which is safe only if the script makes no other call.
    lines = traced.lines if len(recording.calls) == 1 and traced.status == "ok" else []
    library = _library(subject, lines, settings)
    finding.files = script_files(finding, recording, library)
    if draft and finding.files.items() <= draft.files.items():
        finding.reproduced = draft.reproduced
    elif not hurry:
        finding.reproduced = reproduces(finding, subject.target.python, settings.timeout)
    finding.files |= saved_files(finding, recording)
    return finding


def _properties_broken(fault: Fault, properties: Sequence[Property]) -> tuple[str, list[str]]:
    """One that owns certain symptoms is not blamed for a wrong value that its call happened to meet."""
    if owner := next((each.name for each in properties if fault.failure.symptom in each.owns), None):
        return owner, []
    bystanders = {each.name for each in properties if each.owns}
    first, *others = [name for name in (fault.found_by, *sorted(fault.breaks)) if name not in bystanders] or [
        reference.name if reference in properties else fault.found_by
    ]
    return first, [name for name in others if name != first]


def _identity(fault: Fault, backend: str) -> str:
    name = re.sub(r"\W+", "-", backend, flags=re.ASCII).strip("-")[-40:]
    digest = hashlib.sha256(f"{backend} {fault.known.case} {fault.failure.symptom}".encode()).hexdigest()
    return f"{name}-{digest[:8]}"


def _library(subject: Subject, lines: list[int], settings: Settings) -> Library:
    place = subject.target.function
    if isinstance(place, str) and not place.startswith("attncheck.adapters."):
        module, _, function = place.partition(":")
        code = f"from {module} import {function.partition('.')[0]} as attention"
        code = f"sys.path += [{', '.join(_import_paths(module, settings))}]\n{code}"
        function = ".".join(["attention", *function.split(".")[1:]])
        if subject.description.setup_at:
            code += f"\n{function}{subject.description.setup_at}.setup()"
    else:
        code, function = subject.runner.ask("source", lines)
        if not code:
            code, function = "from your_module import attention  # the backend has no source to show", "attention"
    return Library(code, function, subject.spec, subject.description.device, settings.timeout)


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


def _meets(workload: Workload, fault: Fault, subject: Subject) -> bool:
    """Whether the fault shows with the model's own heads, dims, dtype and options."""
    lab, known = Lab(subject, 20.0, lambda *_: False), fault.known
    pinned = workload.pin(known.case)
    cases = [pinned]
    if pinned.window:  # a model's window shows only past its own length
        cases.append(pinned.edit(kv_heads=1, kv_len=min(workload.max_len, known.case.kv_len + (workload.window or 0))))
    fitting = (lab.moved(known, case) for case in cases)
    as_the_model = (m for m in fitting if m and workload.pin(m.case).edit(kv_heads=m.case.kv_heads) == m.case)
    return any(lab.fails_near(known, moved.case, seeds=1) for moved in as_the_model)
