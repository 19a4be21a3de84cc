"""The upgrade gate: what got worse between two versions of a backend."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from attncheck import engine
from attncheck.harness.data.findings import Change, Finding, Gate, Report, Run
from attncheck.harness.data.settings import Settings
from attncheck.harness.errors import UsageError
from attncheck.harness.faults.investigation import Fault
from attncheck.harness.faults.ledger import acceptance_of, entry_for, one_for_each_id, read_ledgers
from attncheck.harness.privacy import anonymous
from attncheck.harness.search.comparison import Comparison
from attncheck.harness.search.difference import Answer, answer_of
from attncheck.harness.subject import Subject
from attncheck.harness.trial import Step
from attncheck.harness.worker.environments import interpreter_for
from attncheck.harness.worker.processes import Target
from attncheck.reports.journal import Journal
from attncheck.writeup import write_up


def run_gate(
    backend: Target, old_side: str, new_side: str, settings: Settings, journal: Journal, say: Callable[[str], object]
) -> Report:
    targets = [backend._replace(python=interpreter_for(side, say)) for side in (old_side, new_side)]
    with engine.opened(targets[0], settings, "--old") as old, engine.opened(targets[1], settings, "--new") as new:
        if old.device != new.device:
            devices = f"{old.device} and {new.device}"
            raise UsageError(f"the sides would run on {devices}. Choose one with --device.")

        if old.kind is not new.kind:
            raise UsageError(
                f"--old is a {old.spec.kind_name} and --new a {new.spec.kind_name}, which cannot be compared."
            )
        properties = new.kind.properties

        def keep(fault: Fault) -> None:
            journal.add(write_up(fault, new, properties, settings, hurry=True))

        code = {old: _code_of(old), new: _code_of(new)}
        accepted = engine.known_findings(new, settings, shipped=False)
        comparison = Comparison(old, new, properties, settings, accepted, say, keep)
        comparison.triage.on_sight = engine.sight_teller(say)
        interrupted = False
        try:
            comparison.run(engine.saved_steps(new, properties, settings, []) + _known_to_differ(old, new, settings))
            comparison.compare_declarations(properties)
        except KeyboardInterrupt:
            interrupted = True
            comparison.triage.subject.restart()
        for side in (old, new):  # some path may have imported more by now
            engine.refuse_shadows(side)
        faults = FaultChanges(comparison, hurry=interrupted)
        changes = [*faults.of_new_side(), *faults.accepted(), *faults.fixed(), *_other_changes(comparison)]

    new_run = comparison.summary().model_copy(update={"interrupted": interrupted, "code": code[new]})
    changes.sort(key=lambda change: not change.fails)
    if not any(change.fails for change in changes):
        new_run.problem = comparison.problem()
    old_run = _old_run(comparison, new_run, code[old])
    gate = Gate(old=old_run, new=new_run, changes=changes, drift=dict(sorted(comparison.drift.items())))
    results = {"runs": [new_run], "findings": list(faults.findings.values()), "gate": gate}
    return engine.blank_report(settings).model_copy(update=results)


def _code_of(side: Subject) -> dict[str, list[str]]:
    return {anonymous(folder): packages for folder, packages in side.ask("folders").items()}


def _old_run(comparison: Comparison, new_run: Run, code: dict[str, list[str]]) -> Run:
    old = comparison.old
    facts = {
        "versions": old.versions,
        "kernels": old.kernel_names(),
        "code": code,
        "properties": comparison.old_tallies,
        "peak": max((drift.old_peak for drift in comparison.drift.values()), default=0.0),
    }
    return new_run.model_copy(
        update=facts | {"known": [], "coverage": {}, "strength": None, "remarks": [], "problem": None}
    )


def _known_to_differ(old: Subject, new: Subject, settings: Settings) -> list[Step]:
    """The witnesses of bugs that only one side's version is known to have. They are run, not believed."""
    before, after = (engine.known_findings(side, settings) for side in (old, new))
    differing = [entry for entry in (*after, *before) if (entry in before) != (entry in after) and not entry.avoid]
    return engine.witness_steps(differing, new, new.kind.properties)


class FaultChanges:
    """Replays each side's faults on the other, and writes up those that are changes."""

    def __init__(self, comparison: Comparison, hurry: bool) -> None:
        self.comparison, self.hurry = comparison, hurry
        self.old, self.new, self.settings = comparison.old, comparison.new, comparison.settings
        self.findings: dict[str, Finding] = {}

    def of_new_side(self) -> Iterator[Change]:
        comparison = self.comparison
        regressions: list[Fault] = []
        in_both: list[Fault] = []
        for triage in (comparison.triage, comparison.erratic, comparison.shared):
            for fault in triage.faults:
                if self._is_the_adapters(fault, self.new):
                    continue
                fault, answer = self._least_shared_sighting(fault, undecided=triage is comparison.shared)
                if answer is not Answer.PASSES and comparison.hardly_runs(self.old):
                    continue
                if answer is Answer.FAILS_ALIKE:
                    yield from self._in_both(fault, in_both)
                else:
                    yield from self._regression(fault, answer, regressions)

    def accepted(self) -> Iterator[Change]:
        triage = self.comparison.triage
        for entry in one_for_each_id(triage.entries):
            if triage.hits[entry.id]:
                yield Change(kind="new fault", summary=entry.summary, accepted=True)

    def fixed(self) -> Iterator[Change]:
        for fault in self.comparison.fixed.faults:
            if self.hurry or not fault.reproducer.confirmed or self._is_the_adapters(fault, self.old):
                continue
            if answer_of(self.new, fault, self.old, self.settings.shrink_seconds) is Answer.PASSES:
                finding = self._written(fault, self.old, fully=False)
                yield Change(kind="fixed", summary=finding.diagnosis, finding=finding.id)

    def _is_the_adapters(self, fault: Fault, side: Subject) -> bool:
        """Where nearly every call raises, the adapter does not fit that version. That is no bug of the library's."""
        return fault.failure.symptom == "error" and self.comparison.hardly_runs(side)

    def _least_shared_sighting(self, fault: Fault, undecided: bool) -> tuple[Fault, Answer]:
        """The old side has a fault only if it shows it in every way that the new side did."""
        for sighted in fault.by_sighting(self.new.spec):
            answer = self._old_answer(sighted, undecided)
            if answer is not Answer.FAILS_ALIKE:
                return sighted, answer
        return fault, Answer.FAILS_ALIKE

    def _old_answer(self, fault: Fault, undecided: bool) -> Answer:
        if not fault.reproducer.confirmed and fault.reproducer.step in self.comparison.failed_alike:
            return Answer.FAILS_ALIKE
        if self.hurry:
            return Answer.FAILS_ALIKE if undecided else Answer.PASSES
        return answer_of(self.old, fault, self.new, 2 * self.settings.shrink_seconds)

    def _in_both(self, fault: Fault, earlier: list[Fault]) -> Iterator[Change]:
        if _is_another(fault, earlier):
            finding = self._written(fault, self.new, fully=False)
            yield Change(kind="in both", summary=finding.diagnosis, finding=finding.id)

    def _regression(self, fault: Fault, answer: Answer, earlier: list[Fault]) -> Iterator[Change]:
        triage = self.comparison.triage
        if entry := next(
            (each for each in triage.entries if each.suspects(fault.reproducer.step, fault.failure)), None
        ):
            triage.hits[entry.id] += 1
            return
        if not _is_another(fault, earlier):
            return
        finding = self._written(fault, self.new, fully=True)
        elsewhere = self.settings.only_model and finding.meets_model is False
        summary = finding.diagnosis
        if answer is Answer.FAILS_OTHERWISE:
            summary += " The old side fails there too, but in another way."
        if answer is Answer.FAILS_MORE_RARELY:
            summary += " The old side fails there too, but far more rarely."
        if elsewhere:
            summary += " Your model was not seen to meet it."
        yield Change(
            kind="new fault" if fault.reproducer.confirmed else "not repeatable",
            summary=summary,
            finding=finding.id,
            fails=not elsewhere,
            entry=entry_for(finding, fault.triggers or [finding.trigger]),
        )

    def _written(self, fault: Fault, side: Subject, fully: bool) -> Finding:
        finding = write_up(fault, side, side.kind.properties, self.settings, hurry=self.hurry or not fully)
        if fully or finding.id not in self.findings:
            self.findings[finding.id] = finding
        return finding


def _is_another(fault: Fault, earlier: list[Fault]) -> bool:
    """One fault may be met both where the old side passes and where it does not. Another is added to `earlier`."""
    if any(each.is_same_as(fault) for each in earlier):
        return False
    earlier.append(fault)
    return True


def _other_changes(comparison: Comparison) -> Iterator[Change]:
    settings, backend = comparison.settings, comparison.new.name
    ledger = read_ledgers(filter(None, [settings.ledger]))

    def regression(kind: str, what: str, example: str = "", matters: bool = True) -> Change:
        accepted = any((each.backend, anonymous(each.change)) == (backend, what) for each in ledger.accepted)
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
    case = workload and step.property.adapt(step.case.kind.as_the_model(workload, step.case), comparison.old.spec)
    if not case:
        return True
    return bool(comparison.new.refuses(case)) or comparison.new.attempt(step._replace(case=case)).status == "declined"
