"""Experiments on one failure: what it takes to make it happen again."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from attncheck.harness.case import Case
from attncheck.harness.evidence import Failure
from attncheck.harness.faults.trigger import MILD_LOGITS
from attncheck.harness.generation.cost import LARGEST_COST, cost
from attncheck.harness.subject import Bench, Outcome, Step
from attncheck.harness.trial import reference

MOST_TRIES = 10_000


@dataclass(frozen=True)
class Reproducer:
    step: Step
    failure: Failure
    before: tuple[Step, ...] = ()  # must run first, in a fresh process
    tries: int = 1  # above 1 for a fault that fires only sometimes
    fresh: bool = False  # whether every experiment needs a fresh process
    confirmed: bool = True

    @property
    def case(self) -> Case:
        return self.step.case

    @property
    def steady(self) -> bool:
        """It fails every time, whatever came before."""
        return self.confirmed and self.tries == 1 and not self.before


class Experiment(NamedTuple):
    """One that neither failed nor passed shows nothing: it was declined, met another fault, or had no time."""

    failed: Reproducer | None = None
    passed: Outcome | None = None
    declined: bool = False


def nothing_else(step: Step, failure: Failure) -> bool:
    return False


class Lab:
    def __init__(
        self, subject: Bench, seconds: float, is_other: Callable[[Step, Failure], bool] = nothing_else
    ) -> None:
        """`is_other` recognises the faults already known, which an experiment must not slide into."""
        self.subject, self.spec, self.is_other = subject, subject.spec, is_other
        self.allow(seconds)

    def allow(self, seconds: float) -> None:
        self.deadline = time.monotonic() + seconds

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() > self.deadline

    def outcome(self, known: Reproducer) -> Outcome:
        if known.before or known.fresh:
            self.subject.restart()
        for step in known.before:
            self.subject.attempt(step)
        outcome = self.subject.attempt(known.step)
        for _ in range(known.tries - 1):
            if not outcome.ran_cleanly:
                break
            if self.out_of_time:
                return Outcome("unchecked", "out of time")
            outcome = self.subject.attempt(known.step, outcome.trial)
        return outcome

    def retry(self, known: Reproducer) -> Reproducer | None:
        """The reproducer with its new failure, if it fails in the same way."""
        return self._failed_alike(known, self.outcome(known))

    def _failed_alike(self, known: Reproducer, outcome: Outcome) -> Reproducer | None:
        failure = outcome.failure
        if failure and failure.kind == known.failure.kind and not self.is_other(known.step, failure):
            return replace(known, failure=failure)
        return None

    def moved(self, known: Reproducer, case: Case) -> Reproducer | None:
        """The same experiment on another case, if there is one. Earlier calls follow the change."""
        adapted = known.step.property.adapt(case, self.spec)
        if adapted is None or cost(adapted) > max(LARGEST_COST, cost(known.case)):
            return None
        old = vars(known.case)
        changes = {name: value for name, value in vars(adapted).items() if value != old[name]}
        before = []
        for earlier, its_case in known.before:
            shared = {name: value for name, value in changes.items() if getattr(its_case, name) == old[name]}
            before.append(Step(earlier, earlier.adapt(its_case.edit(**shared), self.spec) or its_case))
        return replace(known, step=Step(known.step.property, adapted), before=tuple(before))

    def fails_near(self, known: Reproducer, case: Case, seeds: int = 2) -> Reproducer | None:
        return self.experiment(known, case, seeds).failed

    def experiment(self, known: Reproducer, case: Case, seeds: int = 2) -> Experiment:
        """Tries a case, and other values for it: on a small case, one draw can miss by luck."""
        lucky = known.failure.claim is not None and not known.before
        outcomes = []
        for variant in _other_values(case, seeds) if lucky else [case]:
            moved = self.moved(known, variant)
            if self.out_of_time:
                return Experiment()
            if moved:
                outcomes.append(self.outcome(moved))
                if found := self._failed_alike(moved, outcomes[-1]):
                    return Experiment(failed=found)
        if any(outcome.failure for outcome in outcomes):
            return Experiment()
        # Only a wrong number needs a narrow bound to show.
        needs_bound = known.failure.symptom == "wrong"
        passed = [each for each in outcomes if each.status == "passed" or (each.ran_cleanly and not needs_bound)]
        if passed:
            return Experiment(passed=passed[0])
        return Experiment(declined=any(outcome.status == "declined" for outcome in outcomes))

    def stabilise(self, step: Step, failure: Failure, history: Sequence[Step]) -> Reproducer:
        """The simplest way to repeat a failure in a fresh process."""
        own = Reproducer(step, failure)
        *earlier, last = (reference.adapt(call.case, self.spec) for call in failure.calls)
        general = replace(own, step=Step(reference, last or step.case))
        if failure.symptom == "hang":  # one more costs too much, and shrinking will repeat it anyway
            return general if last == failure.calls[-1].case else own
        if found := self._repeated(general, 12):
            return found
        before = tuple(Step(reference, case) for case in earlier if case)
        if before and not step.case.steps and (found := self.retry(replace(general, before=before))):
            return self._fewer_before(found)
        if general.step != step and (found := self._repeated(own, 12)):
            return found
        count = 1
        while count < 2 * len(history) and not self.out_of_time:
            if found := self.retry(replace(own, before=tuple(history[-count:]))):
                return self._fewer_before(self.retry(replace(found, step=general.step)) or found)
            count *= 4 if count * 4 < 2 * len(history) else 2
        return replace(own, confirmed=False)

    def repeat_rare(self, known: Reproducer) -> Reproducer:
        """For what `stabilise` could not repeat: as many more tries as there is time for."""
        return self._repeated(replace(known, confirmed=True), MOST_TRIES // 5) or known

    def _repeated(self, known: Reproducer, most: int) -> Reproducer | None:
        self.subject.restart()
        failures, trial = [], None
        for count in range(1, most + 1):
            outcome = self.subject.attempt(known.step, trial)
            trial = outcome.trial
            if found := self._failed_alike(known, outcome):
                failures.append(found)
            steady = len(failures) == count >= (6 if known.failure.claim else 2)
            if steady or self.out_of_time or (len(failures) > 3 and count >= 12):
                break
        if not failures:
            return None
        # Five mean gaps miss a fault less than once in a hundred.
        return replace(failures[0], tries=1 if len(failures) == count else 5 * count // len(failures))

    def _fewer_before(self, known: Reproducer) -> Reproducer:
        size = len(known.before) // 2
        while size and not self.out_of_time:
            start = 0
            while start < len(known.before) and not self.out_of_time:
                fewer = known.before[:start] + known.before[start + size :]
                found = self.retry(replace(known, before=fewer)) if fewer else None
                known, start = found or known, start + (0 if found else size)
            size = min(size, len(known.before)) // 2
        return known


def _other_values(case: Case, seeds: int) -> Iterator[Case]:
    yield case
    if case.logits in MILD_LOGITS and (case.logits, case.values) != ("zero", "one_hot"):
        yield case.edit(logits="zero", values="one_hot", seed=0)
    for seed in range(seeds):
        plain = case.without("values", "logits") if seed % 2 and case.logits in MILD_LOGITS else case
        yield plain.edit(seed=case.seed + 1 + seed)
