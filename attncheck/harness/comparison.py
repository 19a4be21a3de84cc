"""One search on two versions of a backend: both meet every case, so luck cannot look like a change."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from attncheck.harness.case import LAYOUT_FIELDS
from attncheck.harness.evidence import Failure
from attncheck.harness.faults.investigation import Fault
from attncheck.harness.faults.lab import Lab
from attncheck.harness.faults.ledger import Entry, without_trigger
from attncheck.harness.faults.triage import MOST_FAULTS, Triage
from attncheck.harness.findings import Drift, Tally
from attncheck.harness.generation.schedule import Schedule
from attncheck.harness.search import Search, is_remark
from attncheck.harness.settings import Settings
from attncheck.harness.subject import Outcome, Step, Subject
from attncheck.harness.trial import Property, Trial

TRACE_EVERY = 8  # steps


class OnlyOn(Subject):
    """Fails where one side fails and the other passes, so that shrinking keeps to the difference."""

    def __init__(self, failing: Subject, passing: Subject) -> None:
        vars(self).update(vars(failing))
        self.passing = passing

    def attempt(self, step: Step, twin: Trial | None = None, trace: bool = False) -> Outcome:
        outcome = super().attempt(step, trace=trace)
        other = _attempt_within_limits(self.passing, step, self, outcome.trial)
        for _ in range(2):
            if outcome.failure and other.status == "passed":
                other = self.passing.attempt(step, other.trial)
        return outcome if other.status == "passed" or not outcome.failure else Outcome("unchecked")

    def restart(self) -> None:
        super().restart()
        self.passing.restart()


def _attempt_within_limits(
    subject: Subject, step: Step, drawn_for: Subject, twin: Trial | None = None, trace: bool = False
) -> Outcome:
    reason = subject.spec != drawn_for.spec and subject.refuses(step.case)
    return Outcome("declined", reason) if reason else subject.attempt(step, twin, trace)


def passes_reliably(subject: Subject, fault: Fault, drawn_for: Subject) -> bool | None:
    """Replays another side's fault many times, in fresh processes. None if this side declines it."""
    known = fault.known
    if _attempt_within_limits(subject, known.step, drawn_for).status == "declined":
        return None
    lab, tries = Lab(subject, 0, lambda *_: False), 1 if known.before else 8 * known.tries
    if any(lab.outcome(replace(known, fresh=True, tries=tries)).failure for _ in range(2)):
        return False
    return not _reads_outside_too(lab, fault)


def _reads_outside_too(lab: Lab, fault: Fault) -> bool:
    """A stray read may meet harmless memory on one side, every time. With NaN round each tensor it cannot."""
    case = fault.known.case
    guarded = lab.moved(fault.known, case.edit(**{name: "guarded" for name in LAYOUT_FIELDS if not case.has(name)}))
    failure = guarded and lab.outcome(guarded).failure
    if not (guarded and failure and fault.trigger):
        return False
    # It is this fault, and not another stray read, if it goes with this fault's trigger.
    control = without_trigger(dict(list(fault.trigger.items())[:1]), guarded.step, failure.case, lab.spec)
    return control is not None and not lab.subject.attempt(control).failure


class Comparison(Search):
    """`triage` holds the faults of the new side alone."""

    def __init__(
        self,
        old: Subject,
        new: Subject,
        properties: Sequence[Property],
        settings: Settings,
        accepted: Sequence[Entry],
        progress: Callable[[str], object] | None = None,
    ) -> None:
        super().__init__(new, properties, settings, progress=progress)
        self.old, self.new = old, new
        self.triage = Triage(OnlyOn(new, old), accepted, settings.shrink_seconds / 2)
        self.fixed = Triage(OnlyOn(old, new), (), settings.shrink_seconds / 4)
        self.shared = Triage(new, (), settings.shrink_seconds / 4)
        self.triages = [self.triage, self.fixed, self.shared]
        self.old_outcome = Outcome("unchecked")
        self.old_tallies = {name: tally.model_copy(deep=True) for name, tally in self.tallies.items()}
        self.lost: dict[str, Step] = {}
        self.gained: dict[str, Step] = {}
        self.remarks: dict[str, set[tuple[str, str]]] = {"old": set(), "new": set()}  # (property, remark)
        self.worse: set[tuple[str, str]] = set()
        self.better: set[tuple[str, str]] = set()
        self.kernel_changes: Counter[tuple[str, str]] = Counter()
        self.drift: dict[str, Drift] = defaultdict(Drift)

    def was_accepted(self, outcome: Outcome) -> bool:
        return super().was_accepted(outcome) and super().was_accepted(self.old_outcome)

    def attempt(self, step: Step) -> Outcome:
        trace = self.steps % TRACE_EVERY == 0
        new = self.new.attempt(step, trace=trace)
        old = _attempt_within_limits(self.old, step, self.new, new.trial, trace)
        self.old_outcome, tally = old, self.old_tallies[step.property.name]
        tally.checked += old.status == "passed"
        if step.property.note:
            self._compare_note(step, old, new)
        elif old.failure:
            tally.failed += 1
            if new.status == "passed" and len(self.fixed.faults) < MOST_FAULTS:
                self.fixed.settle(step, old.failure)
        elif (old.status, new.status) == ("passed", "declined"):
            self.lost.setdefault(new.reason, step)
        elif (old.status, new.status) == ("declined", "passed"):
            self.gained.setdefault(old.reason, step)
        elif old.trial and new.trial and old.status == new.status == "passed":
            self._compare_results(step, old.trial, new.trial)
        return new

    def failed(self, tally: Tally, step: Step, failure: Failure) -> None:
        if self.old_outcome.status == "passed":
            super().failed(tally, step, failure)
        else:
            tally.known += 1
            if len(self.shared.faults) < MOST_FAULTS:
                self.shared.settle(step, failure)

    def compare_declarations(self, properties: Sequence[Property]) -> None:
        """The search keeps to the new side's limits, so what only the old side allows is drawn apart."""
        if self.old.spec == self.new.spec:
            return
        regular = [each for each in properties if not each.note and not each.unsupported(self.old.spec)]
        schedule = Schedule(regular, self.old.spec, str(self.settings.seed))
        for step in filter(None, (schedule.next() for _ in range(600))):
            reason = self.new.refuses(step.case)
            if reason and reason not in self.lost and self.old.attempt(step).status == "passed":
                self.lost[reason] = step
        differing = [name for name, value in vars(self.old.spec).items() if getattr(self.new.spec, name) != value]
        for name in set(differing) & {"layout", "causal", "mask_true", "window", "lse_base", "empty_rows"}:
            self.lost[f"it no longer declares {name}={getattr(self.old.spec, name)!r}"] = step

    def _compare_note(self, step: Step, old: Outcome, new: Outcome) -> None:
        seen = {side: _remarks(step, outcome) for side, outcome in (("old", old), ("new", new))}
        for side, remarks in seen.items():
            self.remarks[side] |= remarks
        for changed, side, other, subject, outcome in (
            (self.worse, "new", "old", self.old, old),
            (self.better, "old", "new", self.new, new),
        ):
            unseen = seen[side] - self.remarks[other] - changed
            if unseen and (outcome.status == "passed" or (seen[other] and not step.property.weight)):
                for _ in range(20 if step.property.weight else 0):  # it may be luck, as with determinism
                    self.remarks[other] |= _remarks(step, subject.attempt(step))
                changed |= unseen

    def _compare_results(self, step: Step, old: Trial, new: Trial) -> None:
        before, after = old.results[-1], new.results[-1]
        if before.kernels != after.kernels:
            self.kernel_changes[", ".join(before.kernels) or "none", ", ".join(after.kernels) or "none"] += 1
        drift = self.drift[step.case.dtype]
        drift.compared += 1
        drift.bit_equal += all(
            name in after.arrays and np.array_equal(array, after[name], equal_nan=True)
            for name, array in before.arrays.items()
        )
        drift.old_peak, drift.new_peak = max(drift.old_peak, old.peak), max(drift.new_peak, new.peak)


def _remarks(step: Step, outcome: Outcome) -> set[tuple[str, str]]:
    if not outcome.failure or not is_remark(step, outcome.failure):
        return set()
    return {(step.property.name, part) for part in outcome.failure.message.partition(": ")[0].split("; ")}
