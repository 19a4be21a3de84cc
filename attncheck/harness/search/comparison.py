"""One search on two versions of a backend: both meet every case, so luck cannot look like a change."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from attncheck.harness.data.evidence import Failure
from attncheck.harness.data.findings import Drift, Tally
from attncheck.harness.data.settings import Settings
from attncheck.harness.data.trigger import fires, first_condition
from attncheck.harness.faults.investigation import Fault
from attncheck.harness.faults.ledger import Entry, without_trigger
from attncheck.harness.faults.triage import MOST_FAULTS, Triage
from attncheck.harness.search.difference import Difference, attempt_within_limits, fails_alike
from attncheck.harness.search.loop import Search, count, remarks_on
from attncheck.harness.search.schedule import Schedule
from attncheck.harness.subject import Subject
from attncheck.harness.trial import BaseTrial, Property, Step

TRACE_EVERY = 8  # steps
LEAST_SHARE = 1 / 8  # of the shapes, that a side must run
LEAST_COMPARED = 10
NOTE_REPEATS = 20
MOST_FORGIVEN = 15  # seconds


class Comparison(Search):
    """Failures of the new side go to one of three triages, so that a broad fault in one hides none in another."""

    def __init__(
        self,
        old: Subject,
        new: Subject,
        properties: Sequence[Property],
        settings: Settings,
        accepted: Sequence[Entry],
        progress: Callable[[str], object] | None = None,
        on_fault: Callable[[Fault], object] | None = None,
    ) -> None:
        super().__init__(new, properties, settings, progress=progress, on_fault=on_fault)
        self.old, self.new = old, new
        seconds = settings.shrink_seconds
        regressions = Triage(Difference(new, old, or_fails_otherwise=True), accepted, seconds / 2)  # every time
        self.erratic = Triage(new, (), seconds / 2)  # where the old side passed, but not every time
        self.shared = Triage(new, (), seconds / 4)  # where the old side did not pass either
        self.fixed = Triage(Difference(old, new), (), seconds / 4)
        self.use_triages(regressions, self.erratic, self.shared, self.fixed)
        self.forgave_stall = False
        self._latest_shape: object = None
        self.failed_alike: set[Step] = set()
        self.drawn = 0  # cases that were not steered, and that at least one side did not decline
        self.ran: Counter[Subject] = Counter()  # how many of those gave a result
        self.refusals: dict[Subject, Counter[str]] = {old: Counter(), new: Counter()}
        self.old_trial: BaseTrial  # of the step that was attempted last
        self.old_tallies = {name: tally.model_copy(deep=True) for name, tally in self.tallies.items()}
        self.lost: dict[str, Step] = {}
        self.gained: dict[str, Step] = {}
        self.remarks: dict[str, set[tuple[str, str]]] = {"old": set(), "new": set()}  # (property, remark)
        self.worse: set[tuple[str, str]] = set()
        self.better: set[tuple[str, str]] = set()
        self.kernel_changes: Counter[tuple[str, str]] = Counter()
        self.drift: dict[str, Drift] = defaultdict(Drift)

    def attempt(self, step: Step) -> BaseTrial:
        trace = self.steps % TRACE_EVERY == 0
        started = time.monotonic()
        new = self.new.attempt(step, trace=trace, records_branches=self.wants_branches)
        old = attempt_within_limits(self.old, step, self.new, new, trace)
        self._forgive_one_stall(time.monotonic() - started)
        self.old_trial, tally = old, self.old_tallies.setdefault(step.property.name, Tally())
        if old.status == "passed":
            tally.checked += 1
        elif not old.failure:
            count(tally.declined if old.status == "declined" else tally.unchecked, old.reason)
        if step.property.note:
            self._compare_note(step, old, new)
            return new
        self._count_what_ran(step, {self.old: old, self.new: new})
        if old.status == "passed":  # then what the new side does with the feature is a change
            self.features.record_pass(step.case)
        if old.failure:
            tally.failed += 1
            if new.status == "passed" and len(self.fixed.faults) < MOST_FAULTS:
                self.fixed.settle(step, old.failure)
        elif (old.status, new.status) == ("passed", "declined"):
            self.lost.setdefault(new.reason, step)
        elif (old.status, new.status) == ("declined", "passed"):
            self.gained.setdefault(old.reason, step)
        elif old.status == new.status == "passed":
            self._compare_results(step, old, new)
        return new

    def _forgive_one_stall(self, seconds: float) -> None:
        """A library may import much at some early call. Paid for twice, that would use up a short run."""
        if 1 < seconds < MOST_FORGIVEN and not self.forgave_stall:
            self.forgave_stall = True
            self.uncounted += seconds

    def failed(self, tally: Tally, step: Step, failure: Failure) -> None:
        old = self.old_trial
        if old.ran_cleanly and (self.triage.recognises(step, failure) or self._differs_every_time(step, failure)):
            super().failed(tally, step, failure)
        elif old.ran_cleanly:
            tally.failed += 1
            self.erratic.settle(step, failure)
        elif old.failure and fails_alike(self.old, step, old.failure, failure):
            tally.known += 1
            self.failed_alike.add(step)
            if len(self.shared.faults) < MOST_FAULTS:
                self.shared.settle(step, failure)
        elif self._is_a_changed_fault(step, failure):
            super().failed(tally, step, failure)
        else:
            tally.known += 1

    def _differs_every_time(self, step: Step, failure: Failure) -> bool:
        if failure.symptom == "hang":  # one more costs too much
            return True
        if not self.new.attempt(step).failure:
            return False
        self.triage.subject.restart()
        return all(self.triage.subject.attempt(step).failure for _ in range(3))

    def _is_a_changed_fault(self, step: Step, failure: Failure) -> bool:
        """For a case that the old side did not pass, nor fail alike. Its shrunk form is replayed there at the end.

        That would excuse a fault that both sides have and that got worse, so here the old side must share its trigger.
        """
        fault = self.shared.settle(step, failure).culprit
        if not (self.old_trial.failure and isinstance(fault, Fault)):
            return False
        for trigger in fault.triggers:
            if trigger and fires(trigger, failure.case):
                control = without_trigger(first_condition(trigger), step, failure.case, self.new.spec)
                if control and attempt_within_limits(self.old, control, self.new).failure:
                    return False  # the old side has another fault on this case, so the two cannot be compared
        return self.triage.recognises(step, failure) or self._differs_every_time(step, failure)

    def _count_what_ran(self, step: Step, trials: dict[Subject, BaseTrial]) -> None:
        shape = step.case.kind.compiled_for(step.case)
        if shape == self._latest_shape:  # the plan makes more calls only on a shape that ran
            return
        self._latest_shape = shape
        if self.catching_up or (self.turn and self.turn.follows_accepted):
            return
        if all(trial.status == "declined" for trial in trials.values()):
            return
        self.drawn += 1
        for side, trial in trials.items():
            refused = trial.status == "declined" or (trial.failure and trial.failure.symptom == "error")
            if refused:
                self.refusals[side][trial.reason] += 1
            else:
                self.ran[side] += 1

    def hardly_runs(self, side: Subject) -> bool:
        return self.ran[side] < LEAST_SHARE * self.drawn

    def problem(self) -> str | None:
        for name, side in (("--old", self.old), ("--new", self.new)):
            if self.hardly_runs(side):
                commonest = self.refusals[side].most_common(1)[0][0]
                return f"on {name} it ran only {self.ran[side]:,} of {self.drawn:,} cases. Mostly: {commonest}"
        compared = sum(drift.compared for drift in self.drift.values())
        if not compared:
            return "no case passed on both sides, so there is nothing to compare."
        if compared < LEAST_COMPARED:
            return f"only {compared} cases passed on both sides, and a comparison needs {LEAST_COMPARED}."
        return super().problem()

    def compare_declarations(self, properties: Sequence[Property]) -> None:
        """The search keeps to the new side's limits, so what only the old side allows is drawn apart."""
        if self.old.spec == self.new.spec:
            return
        regular = [each for each in properties if not each.note and not each.unsupported(self.old.spec)]
        schedule = Schedule(regular, self.old.spec, str(self.settings.seed))
        for turn in filter(None, (schedule.next() for _ in range(600))):
            step = turn.step
            reason = self.new.refuses(step.case)
            if reason and reason not in self.lost and self.old.attempt(step).status == "passed":
                self.lost[reason] = step
        for name in self.old.kind.conventions:
            if getattr(self.old.spec, name) != getattr(self.new.spec, name):
                self.lost[f"it no longer declares {name}={getattr(self.old.spec, name)!r}"] = step

    def _compare_note(self, step: Step, old: BaseTrial, new: BaseTrial) -> None:
        seen = {"old": _remarks(self.old, step, old), "new": _remarks(self.new, step, new)}
        for side, remarks in seen.items():
            self.remarks[side] |= remarks
        for changed, side, other, trial in ((self.worse, "new", "old", old), (self.better, "old", "new", new)):
            unseen = seen[side] - self.remarks[other] - changed
            if unseen and (trial.status == "passed" or (seen[other] and not step.property.weight)):
                if step.property.weight:
                    unseen &= self._recurring(step, side)
                changed |= unseen

    def _recurring(self, step: Step, side: str) -> set[tuple[str, str]]:
        """A remark may be luck on either side, as with determinism, so both take the step again."""
        counts: Counter[tuple[str, str]] = Counter()
        for name, subject in [("old", self.old), ("new", self.new)] * NOTE_REPEATS:
            remarks = _remarks(subject, step, subject.attempt(step))
            self.remarks[name] |= remarks
            counts.update(remarks if name == side else ())
        return {remark for remark, times in counts.items() if times >= NOTE_REPEATS / 4}

    def _compare_results(self, step: Step, old: BaseTrial, new: BaseTrial) -> None:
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


def _remarks(subject: Subject, step: Step, trial: BaseTrial) -> set[tuple[str, str]]:
    remarks = remarks_on(step, trial.failure, subject, subject.attempt) if trial.failure else ()
    return {(step.property.name, remark) for remark in remarks}
