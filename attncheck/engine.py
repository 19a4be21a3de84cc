"""The one engine behind pytest, the command line and `attncheck.check`.

What needs Hypothesis is imported late, so that its import runs beside the worker's import of torch.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.resources import as_file, files
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from attncheck import __version__, adapters
from attncheck.harness.data.evidence import Failure
from attncheck.harness.data.findings import Finding, Report, Run, Status, Tally
from attncheck.harness.data.kinds import DEFAULT_KIND, kind_named
from attncheck.harness.data.settings import Settings
from attncheck.harness.data.spec import RULED_OUT
from attncheck.harness.errors import UsageError, suggest
from attncheck.harness.faults.investigation import Fault
from attncheck.harness.faults.ledger import Entry, read_ledgers
from attncheck.harness.faults.recording import find_saved, load
from attncheck.harness.privacy import anonymous
from attncheck.harness.subject import Subject
from attncheck.harness.trial import Property, Step, by_name, reference
from attncheck.harness.worker.processes import REUSED_BYTES, Target, start
from attncheck.reports.journal import Journal
from attncheck.reports.rendering import printable
from attncheck.writeup import write_up

Backend = str | Callable[..., Any]
MOST_EARLIER = 20  # findings of earlier runs to try first


def target_of(backend: Backend, python: str | None = None) -> Target:
    if isinstance(backend, str):
        return Target(backend.strip(), adapters.locate(backend), python)
    module, name = getattr(backend, "__module__", None), getattr(backend, "__qualname__", None)
    if module and name and module != "__main__":
        with contextlib.suppress(AttributeError, KeyError):
            if functools.reduce(getattr, name.split("."), sys.modules[module]) is backend:
                return Target(f"{module}:{name}", f"{module}:{name}")
    return Target(getattr(backend, "__name__", type(backend).__name__), backend)


@contextlib.contextmanager
def numpy_for_judging() -> Iterator[None]:
    """NaN and overflow are everyday results here, and BLAS threads would only fight the backend's."""
    np.empty(REUSED_BYTES, np.uint8)  # once glibc has freed a block so large, it reuses memory and does not map it anew
    with np.errstate(all="ignore"), threadpool_limits(1, "blas"):
        yield


@contextlib.contextmanager
def loaded(target: Target, settings: Settings, side: str = "") -> Iterator[Subject]:
    """Leaves this process as it is, so it may stay open while a user's other tests run."""
    with contextlib.ExitStack() as stack:
        try:
            process = stack.enter_context(contextlib.closing(start(target, settings.device)))
            kind_named(DEFAULT_KIND)  # while the worker starts
            subject = Subject(target, process, settings.timeout)
            if target.python:
                subject.call_once()  # a backend may import its library only when it is called
                refuse_shadows(subject)
        except UsageError as error:
            raise type(error)(f"{side}: {error}" if side else str(error)) from None
        yield subject


def refuse_shadows(subject: Subject) -> None:
    """Another environment is given this folder and PYTHONPATH too, and they come before its own packages."""
    shared = [os.getcwd(), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    for shadow in subject.ask("shadows", shared):
        raise UsageError(
            f"{shadow.module} was imported from {shadow.loaded}, which hides that environment's own {shadow.hidden}. "
            "Run from another folder, and keep this one off PYTHONPATH. To check a project's folder, give it as a side."
        )


@contextlib.contextmanager
def opened(target: Target, settings: Settings, side: str = "") -> Iterator[Subject]:
    with loaded(target, settings, side) as subject, numpy_for_judging():
        yield subject


def select(names: Sequence[str | Property] | None, kind_name: str = DEFAULT_KIND) -> list[Property]:
    built_in, chosen = kind_named(kind_name).properties, []
    for name in built_in if names is None else names:
        found = name if isinstance(name, Property) else by_name(built_in, name)
        if found is None:
            raise UsageError(f"no property is named {name!r}. {suggest(str(name), (p.name for p in built_in))}")
        chosen.append(found)
    return chosen


def known_findings(subject: Subject, settings: Settings, shipped: bool = True) -> list[Entry]:
    with as_file(files(adapters) / "known_findings.toml") as ours:
        ledger = read_ledgers([*([ours] * shipped), *filter(None, [settings.ledger])])
    return [entry for entry in ledger.known if entry.applies(subject)]


def witness_steps(entries: Sequence[Entry], subject: Subject, properties: Sequence[Property]) -> list[Step]:
    return list(filter(None, (entry.witness_step(properties, subject.spec) for entry in entries)))


def blank_report(settings: Settings) -> Report:
    model = str(settings.workload) if settings.workload else None
    return Report(attncheck=__version__, seed=settings.seed, profile=settings.profile, model=model)


def journal_for(settings: Settings, findings_only: bool = False) -> Journal:
    return Journal(settings.report, blank_report(settings), findings_only)


@numpy_for_judging()
def examine(
    subject: Subject,
    properties: Sequence[Property],
    settings: Settings,
    journal: Journal,
    stop_at_first: bool = False,
    progress: Callable[[str], object] | None = None,
) -> Report:
    """Searches one backend. Each finding is written as soon as it is made, so that even a kill loses none."""
    from attncheck.harness.search.loop import Search

    entries, remarks = known_findings(subject, settings), list[str]()
    first = saved_steps(subject, properties, settings, remarks)
    if names := ", ".join(subject.spec.left_alone):
        remarks.append(f"never passed, since the contract has no such keyword (docs/own-backend.md): {names}")
    first += witness_steps(entries, subject, properties) if settings.strict else []
    written: dict[Fault, Finding] = {}

    def write(fault: Fault, hurry: bool = False) -> Finding:
        written[fault] = write_up(fault, subject, properties, settings, hurry, written.get(fault))
        return written[fault]

    def tell(fault: Fault) -> None:
        if journal.folder and not _is_misuse(fault, subject):
            journal.add(write(fault, hurry=True))  # first, since what follows makes more calls
            journal.add(finding := write(fault))
            if progress:
                progress(printable(f"found: {finding.diagnosis} ({journal.folder / 'findings' / finding.id})"))

    def faults() -> list[Fault]:
        return [fault for fault in search.triage.faults if not _is_misuse(fault, subject)]

    search = Search(subject, properties, settings, () if settings.strict else entries, stop_at_first, progress, tell)
    search.triage.on_sight = progress and sight_teller(progress)
    interrupted = False
    try:
        search.run(first)
        run = search.summary()
        findings = [write(fault) for fault in faults()]
        remarks += filter(None, [subject.kind.decorator_hint(subject, faults())])
    except KeyboardInterrupt:
        interrupted, run = True, search.summary()
        subject.restart()
        findings = [write(fault, hurry=True) for fault in faults()]
    except UsageError as error:  # such as a backend that no longer loads after its crash
        run, findings = search.summary(), [write(fault, hurry=True) for fault in faults()]
        if not findings:
            raise
        remarks.append(f"the search ended early: {error}")
    run.interrupted = interrupted
    run.remarks += map(anonymous, remarks)
    if not findings:
        run.problem = search.problem() if run.checked else why_nothing(run, search.triage.faults)
    for finding in findings:  # a property that was found to break, but by the search of another
        if finding.property in run.properties:
            run.properties[finding.property].failed = max(1, run.properties[finding.property].failed)
    return blank_report(settings).model_copy(update={"runs": [run], "findings": findings})


def sight_teller(say: Callable[[str], object]) -> Callable[[Failure], object]:
    """Shrinking a slow backend's failure takes a while, and the user need not wait to learn of it."""
    return lambda failure: say(printable(f"failed, and is being shrunk: {failure.message} (on {failure.case})"))


def _is_misuse(fault: Fault, subject: Subject) -> bool:
    """If every call raises, the backend is misused rather than wrong."""
    return fault.failure.symptom == "error" and not subject.returned


def unusable(backend: str, properties: Sequence[Property], settings: Settings, error: UsageError) -> Report:
    problem = anonymous(str(error))
    tallies = {each.name: Tally(unsupported=problem) for each in properties}
    run = Run(backend=backend, shards=[settings.shard], properties=tallies, problem=problem)
    return blank_report(settings).model_copy(update={"runs": [run]})


def discover(target: Target, settings: Settings) -> tuple[str, Status]:
    """The decorator that fits, as Python with comments, after a short search under it."""
    from attncheck.harness.search.loop import Search
    from attncheck.kernels.discovery import Discovery, decorator_text

    with opened(target, settings) as subject:
        discovery = Discovery(subject)
        if not discovery.run():
            raise UsageError(f"{target.name} took none of the probes. `attncheck run {target.name}` shows why.")
        search = Search(subject, select(None), settings.model_copy(update={"time": 4.0, "workload": None}))
        search.run()
    comments = [f"Could not tell {what}." for what in discovery.unknown]
    comments += [f"No convention explains this fault: {fault.diagnosis}" for fault in search.triage.faults]
    comments.append(
        f"Keywords: {', '.join(sorted(subject.spec.keywords)) or 'none'}. Checked on {search.steps:,} cases."
    )
    lines = [decorator_text(subject.spec), *(f"# {printable(comment)}" for comment in comments)]
    return "\n".join(lines), Status.FINDINGS if search.triage.faults else Status.PASSED


def why_nothing(run: Run, errors: Sequence[Fault]) -> str:
    tallies = [tally for tally in run.properties.values() if not tally.note]
    if errors:
        return (
            f"every call raised, for example {errors[0].failure.message}. "
            f"Declare its limits with @attncheck.backend, or try `attncheck discover {run.backend}`."
        )
    if any(RULED_OUT in tally.declined for tally in tallies):
        return (
            "its `accepts` predicate ruled out every case. State sizes with head_dims=, length_multiple= and the like."
        )
    if declined := next((why for tally in tallies for why in tally.declined), None):
        return f"every case was declined ({declined}). Declare its limits with @attncheck.backend."
    if any(tally.known for tally in tallies):
        return "every case met a known finding."
    if not tallies and run.properties:
        return "only notes were selected, and a note is no verdict. Select a property too."
    return "no selected property applies to it, or none could be judged. Select more."


def saved_steps(subject: Subject, properties: Sequence[Property], settings: Settings, remarks: list[str]) -> list[Step]:
    """The committed suite, then what earlier runs found."""
    suite = find_saved(settings.cases) if settings.cases else []
    if settings.cases and not suite:
        raise UsageError(f"{settings.cases}: holds no saved finding (a folder with a finding.json)")
    earlier = list(settings.report.glob("findings/*/finding.json")) if settings.report else []
    steps = []
    for path in (*suite, *sorted(earlier, key=lambda path: -path.stat().st_mtime)[:MOST_EARLIER]):
        try:
            finding, recording = load(path)
        except UsageError as error:
            if path in suite:
                raise
            remarks.append(f"an earlier finding was passed over: {error}")
            continue
        named = next((each for each in properties if each.name in (finding.property, *finding.also)), None)
        reason = subject.refuses(finding.case) if named else f"its property, {finding.property}, is not selected"
        if reason and path in suite:
            remarks.append(f"the saved case {finding.id} was not run: {reason}")
        if reason or not named or not (path in suite or finding.backend == subject.name):
            continue
        if finding.backend == subject.name and finding.output in subject.kind.gradients and path in suite:
            subject.differentiable = True
        # Its case first, which can be shrunk and explained anew; then its very calls, whatever the generator does now.
        own = by_name(properties, finding.needs_property or reference.name)
        if own and (case := own.adapt(finding.case, subject.spec)):
            steps.append(Step(own.renamed(named.name), case))
        steps.append(Step(recording.as_property(named.name), finding.case))
    return steps
