"""The upgrade gate: what got worse between two versions of a backend."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from attncheck import engine
from attncheck.harness.comparison import Comparison, passes_reliably
from attncheck.harness.errors import UsageError
from attncheck.harness.faults.investigation import Fault
from attncheck.harness.faults.ledger import acceptance_of, entry_for, read_ledgers
from attncheck.harness.findings import Change, Finding, Gate, Report
from attncheck.harness.settings import Settings
from attncheck.harness.subject import Step, Subject
from attncheck.harness.worker.environments import interpreter_for
from attncheck.properties import PROPERTIES
from attncheck.reports.rendering import headline
from attncheck.writeup import write_up


def run_gate(backend: str, old_side: str, new_side: str, settings: Settings, say: Callable[[str], object]) -> Report:
    engine.target_of(backend)  # a misspelt name should not wait for an install
    targets = [engine.target_of(backend, interpreter_for(side, say)) for side in (old_side, new_side)]
    with engine.opened(targets[0], settings, "--old") as old, engine.opened(targets[1], settings, "--new") as new:
        if old.description.device != new.description.device:
            devices = f"{old.description.device} and {new.description.device}"
            raise UsageError(f"the sides would run on {devices}. Choose one with --device.")
        accepted = engine.known_findings(new, settings, shipped=False)
        comparison = Comparison(old, new, PROPERTIES, settings, accepted, say)
        interrupted = False
        try:
            comparison.run(engine.saved_steps(new, PROPERTIES, settings, []) + _known_to_differ(old, new, settings))
            comparison.compare_declarations(PROPERTIES)
        except KeyboardInterrupt:
            interrupted = True
            comparison.triage.subject.restart()
        findings: list[Finding] = []
        changes = [*_fault_changes(comparison, findings, interrupted), *_other_changes(comparison)]

    new_run = comparison.summary().model_copy(update={"interrupted": interrupted})
    old_facts = {"versions": old.description.versions, "kernels": old.kernel_names(), "known": [], "coverage": {}}
    peak = max((drift.old_peak for drift in comparison.drift.values()), default=0.0)
    old_run = new_run.model_copy(update=old_facts | {"properties": comparison.old_tallies, "peak": peak})
    if not comparison.drift and not (old_run.checked and any(change.fails for change in changes)):
        new_run.problem = "no case passed on both sides, so there is nothing to compare."
        changes = [change.model_copy(update={"fails": False}) for change in changes]
    changes.sort(key=lambda change: not change.fails)
    gate = Gate(old=old_run, new=new_run, changes=changes, drift=dict(sorted(comparison.drift.items())))
    return engine.blank_report(settings).model_copy(update={"runs": [new_run], "findings": findings, "gate": gate})


def _known_to_differ(old: Subject, new: Subject, settings: Settings) -> list[Step]:
    """The witnesses of bugs that only one side's version is known to have. They are run, not believed."""
    before, after = (engine.known_findings(side, settings) for side in (old, new))
    differing = [entry for entry in (*after, *before) if (entry in before) != (entry in after) and not entry.avoid]
    return engine.witness_steps(differing, new, PROPERTIES)


def _fault_changes(comparison: Comparison, findings: list[Finding], hurry: bool) -> Iterator[Change]:
    old, new, settings = comparison.old, comparison.new, comparison.settings

    def recorded(fault: Fault, subject: Subject, fully: bool) -> Finding:
        finding = write_up(fault, subject, PROPERTIES, settings, hurry=hurry or not fully)
        findings.extend([finding] if finding.id not in {other.id for other in findings} else [])
        return finding

    regressions: list[Fault] = []
    for fault in (*comparison.triage.faults, *comparison.shared.faults):
        if not fault.known.confirmed:  # seen once, it tells nothing about either side
            yield Change(kind="not repeatable", summary=fault.diagnosis)
        elif not hurry and passes_reliably(old, fault, new) is False:
            finding = recorded(fault, new, fully=False)
            yield Change(kind="in both", summary=headline(finding), finding=finding.id)
        elif not any(entry.suspects(fault.known.step, fault.failure) for entry in comparison.triage.entries):
            if any(map(fault.is_same_as, regressions)):  # met once where the old side passes, once where it cannot
                continue
            regressions.append(fault)
            finding = recorded(fault, new, fully=True)
            elsewhere = settings.only_model and not finding.meets_model
            summary = headline(finding) + " Your model was not seen to meet it." * elsewhere
            entry = entry_for(finding, fault.routes or [finding.trigger])
            yield Change(kind="new fault", summary=summary, finding=finding.id, fails=not elsewhere, entry=entry)
    for known in {entry.id: entry for entry in comparison.triage.entries}.values():
        if comparison.triage.hits[known.id]:
            yield Change(kind="new fault", summary=known.summary, accepted=True)
    for fault in comparison.fixed.faults:
        if fault.known.confirmed and not hurry and passes_reliably(new, fault, old):
            finding = recorded(fault, old, fully=False)
            yield Change(kind="fixed", summary=headline(finding), finding=finding.id)


def _other_changes(comparison: Comparison) -> Iterator[Change]:
    settings, backend = comparison.settings, comparison.new.target.name
    ledger = read_ledgers(filter(None, [settings.ledger]))

    def regression(kind: str, what: str, example: str = "", matters: bool = True) -> Change:
        accepted = any((each.backend, each.change) == (backend, what) for each in ledger.accepted)
        fields = {"kind": kind, "summary": what + example, "accepted": accepted, "fails": matters and not accepted}
        return Change.model_validate(fields | {"entry": acceptance_of(backend, what)})

    for reason, step in comparison.lost.items():
        matters = not settings.only_model or _model_loses(comparison, reason)
        yield regression("support lost", reason, f" (under the {step.property.name} property)", matters)
    for name, remark in sorted(comparison.worse - comparison.remarks["old"]):
        yield regression("note worse", f"{name}: {remark}")
    for name, remark in sorted(comparison.better - comparison.remarks["new"]):
        yield Change(kind="note better", summary=f"{name}: no longer seen: {remark}")
    for reason in comparison.gained:
        yield Change(kind="support gained", summary=f"no longer declined: {reason}")
    for (before, after), count in comparison.kernel_changes.most_common():
        yield Change(kind="other kernel", summary=f"{before} -> {after}, in {count} sampled cases")
    for dtype, drift in comparison.drift.items():
        if settings.max_drift is not None and drift.new_peak - drift.old_peak > settings.max_drift:
            moved = f"peak error over bound rose from {drift.old_peak:.2f} to {drift.new_peak:.2f}"
            yield Change(kind="drift", summary=f"{dtype}: {moved}, more than {settings.max_drift:g}", fails=True)


def _model_loses(comparison: Comparison, reason: str) -> bool:
    """Whether the case that showed the loss is still declined once it has the model's shapes."""
    step, workload = comparison.lost[reason], comparison.settings.workload
    case = workload and step.property.adapt(
        workload.pin(step.case.edit(batch=1, q_len=2, kv_len=2)), comparison.old.spec
    )
    if not case:
        return True
    return bool(comparison.new.refuses(case)) or comparison.new.attempt(step._replace(case=case)).status == "declined"
