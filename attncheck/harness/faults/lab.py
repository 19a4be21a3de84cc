"""Experiments on one failure: what it takes to make it happen again."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from attncheck.harness.data.case import BaseCase
from attncheck.harness.data.evidence import Failure
from attncheck.harness.subject import Bench
from attncheck.harness.trial import BaseTrial, Step, reference

MOST_TRIES = 10_000
LARGEST_COST = 12_000_000  # for one experiment: about a gigabyte of reference


@dataclass(frozen=True)
class Reproducer:
    step: Step
    failure: Failure
    before: tuple[Step, ...] = ()  # must run first, in a fresh process
    tries: int = 1  # above 1 for a fault that fires only sometimes
    fresh: bool = False  # whether every experiment needs a fresh process
    confirmed: bool = True

    @property
    def case(self) -> BaseCase:
        return self.step.case

    @property
    def steady(self) -> bool:
        """It fails every time, whatever came before."""
        return self.confirmed and self.tries == 1 and not self.before


class Experiment(NamedTuple):
    """One that neither failed nor passed shows nothing: it was declined, met another fault, or had no time."""

    failed: Reproducer | None = None
    passed: BaseTrial | None = None
    declined: bool = False


def is_costly(subject: Bench, failure: Failure) -> bool:
    """Whether each experiment near this failure takes a compile, or a long call."""
    return subject.spec.compiles or subject.pace.usual > 0.2 or failure.result.seconds > 0.1


def nothing_else(step: Step, failure: Failure) -> bool:
    return False


class Lab:
    def __init__(
        self, subject: Bench, seconds: float, is_other: Callable[[Step, Failure], bool] = nothing_else
    ) -> None:
        """`is_other` recognises known findings and earlier faults, which an experiment must not slide into."""
        self.subject, self.spec, self.is_other = subject, subject.spec, is_other
        self.allow(seconds)

    def allow(self, seconds: float) -> None:
        self.deadline = time.monotonic() + seconds

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() > self.deadline

    def attempt(self, reproducer: Reproducer) -> BaseTrial:
        if reproducer.before or reproducer.fresh:
            self.subject.restart()
        for step in reproducer.before:
            self.subject.attempt(step)
        trial = self.subject.attempt(reproducer.step)
        for _ in range(reproducer.tries - 1):
            if not trial.ran_cleanly:
                break
            if self.out_of_time:
                trial.withdraw("out of time")
                break
            trial = self.subject.attempt(reproducer.step, trial)
        return trial

    def retry(self, reproducer: Reproducer) -> Reproducer | None:
        """The reproducer with its new failure, if it fails in the same way."""
        return self._failed_alike(reproducer, self.attempt(reproducer))

    def _failed_alike(self, reproducer: Reproducer, trial: BaseTrial) -> Reproducer | None:
        failure = trial.failure
        if failure and failure.manner == reproducer.failure.manner and not self.is_other(reproducer.step, failure):
            return replace(reproducer, failure=failure)
        return None

    def moved(self, reproducer: Reproducer, case: BaseCase) -> Reproducer | None:
        """The same experiment on another case, if there is one. Earlier calls follow the change."""
        adapted = reproducer.step.property.adapt(case, self.spec)
        if adapted is None or case.kind.cost(adapted) > max(LARGEST_COST, case.kind.cost(reproducer.case)):
            return None
        old = vars(reproducer.case)
        changes = {name: value for name, value in vars(adapted).items() if value != old[name]}
        before = []
        for earlier, its_case in reproducer.before:
            shared = {name: value for name, value in changes.items() if getattr(its_case, name) == old[name]}
            before.append(Step(earlier, earlier.adapt(its_case.edit(**shared), self.spec) or its_case))
        return replace(reproducer, step=Step(reproducer.step.property, adapted), before=tuple(before))

    def fails_near(self, reproducer: Reproducer, case: BaseCase, seeds: int = 2) -> Reproducer | None:
        return self.experiment(reproducer, case, seeds).failed

    def experiment(self, reproducer: Reproducer, case: BaseCase, seeds: int = 2) -> Experiment:
        """Tries a case, and other values for it: on a small case, one draw can miss by luck."""
        cases = [case]
        if reproducer.failure.claim is not None and not reproducer.before:
            cases += case.kind.with_other_values(case, seeds)
        trials = []
        for each in cases:
            moved = self.moved(reproducer, each)
            if self.out_of_time:
                return Experiment()
            if moved:
                trials.append(self.attempt(moved))
                if found := self._failed_alike(moved, trials[-1]):
                    return Experiment(failed=found)
        if any(trial.failure for trial in trials):
            return Experiment()
        for trial in trials:
            if trial.clears(reproducer.failure):
                return Experiment(passed=trial)
        return Experiment(declined=any(trial.status == "declined" for trial in trials))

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
        # The calls of a case that is itself a history are made from its own state, which their cases do not hold.
        if before and not step.case.is_history and (found := self.retry(replace(general, before=before))):
            return self._fewer_before(found)
        if general.step != step and (found := self._repeated(own, 12)):
            return found
        count = 1
        while count < 2 * len(history) and not self.out_of_time:
            if found := self.retry(replace(own, before=tuple(history[-count:]))):
                return self._fewer_before(self.retry(replace(found, step=general.step)) or found)
            count *= 4 if count * 4 < 2 * len(history) else 2
        return replace(own, confirmed=False)

    def as_one_call(self, shrunk: Reproducer) -> Reproducer:
        """A plain call may show on the shrunk case what it did not on the first, whose bound was wider."""
        last = reference.adapt(shrunk.failure.calls[-1].case, self.spec)
        if shrunk.step.property is reference or shrunk.before or not shrunk.failure.claim or last is None:
            return shrunk
        return self._repeated(replace(shrunk, step=Step(reference, last)), 12) or shrunk

    def repeat_rare(self, reproducer: Reproducer) -> Reproducer:
        """For what `stabilise` could not repeat: as many more tries as there is time for."""
        return self._repeated(replace(reproducer, confirmed=True), MOST_TRIES // 5) or reproducer

    def _repeated(self, reproducer: Reproducer, most: int) -> Reproducer | None:
        self.subject.restart()
        failures, trial = [], None
        for count in range(1, most + 1):
            trial = self.subject.attempt(reproducer.step, trial)
            if found := self._failed_alike(reproducer, trial):
                failures.append(found)
            steady = len(failures) == count >= (6 if reproducer.failure.claim else 2)
            if steady or self.out_of_time or (len(failures) > 3 and count >= 12):
                break
        if not failures:
            return None
        # Five mean gaps miss a fault less than once in a hundred.
        return replace(failures[0], tries=1 if len(failures) == count else 5 * count // len(failures))

    def _fewer_before(self, reproducer: Reproducer) -> Reproducer:
        size = len(reproducer.before) // 2
        while size and not self.out_of_time:
            start = 0
            while start < len(reproducer.before) and not self.out_of_time:
                fewer = reproducer.before[:start] + reproducer.before[start + size :]
                found = self.retry(replace(reproducer, before=fewer)) if fewer else None
                reproducer, start = found or reproducer, start + (0 if found else size)
            size = min(size, len(reproducer.before)) // 2
        return reproducer
