"""One case on two versions of a backend: whether they fail alike, and experiments that keep to where they do not."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from enum import Enum, auto

from attncheck.harness.data.evidence import Failure
from attncheck.harness.data.identity import same_showing, same_values
from attncheck.harness.data.trigger import first_condition
from attncheck.harness.faults.investigation import Fault
from attncheck.harness.faults.lab import MOST_TRIES, Lab, Reproducer
from attncheck.harness.faults.ledger import without_trigger
from attncheck.harness.subject import Subject
from attncheck.harness.trial import BaseTrial, Step

RATE_TRIES = 100
RATE_SIGMAS = 4.5  # by chance, less than once in 100,000 comparisons


class Answer(Enum):
    """What the other side does with a fault's case."""

    PASSES = auto()
    DECLINES = auto()
    FAILS_ALIKE = auto()
    FAILS_OTHERWISE = auto()
    FAILS_MORE_RARELY = auto()


class Difference:
    """A Bench that fails where one side fails and the other passes."""

    def __init__(self, failing: Subject, other: Subject, or_fails_otherwise: bool = False) -> None:
        self.failing, self.other, self.or_fails_otherwise = failing, other, or_fails_otherwise
        self.spec, self.pace = failing.spec, failing.pace

    def attempt(self, step: Step, reusing: BaseTrial | None = None) -> BaseTrial:
        trial = self.failing.attempt(step, reusing)
        # The other side meets every step, so that both have the same history.
        theirs = attempt_within_limits(self.other, step, self.failing, trial)
        if trial.failure is None:
            return trial
        for _ in range(2):  # a fault that fires only sometimes may be there too
            if theirs.status == "passed":
                theirs = self.other.attempt(step, theirs)
        if theirs.failure is None:
            differs = theirs.clears(trial.failure)
        else:
            differs = self.or_fails_otherwise and not fails_alike(self.other, step, theirs.failure, trial.failure)
        if not differs:
            trial.withdraw("the other side fails too")
        return trial

    def restart(self) -> None:
        self.failing.restart()
        self.other.restart()

    def shed_memory(self) -> None:
        self.failing.shed_memory()
        self.other.shed_memory()

    @contextlib.contextmanager
    def impatient(self, seconds: float) -> Iterator[None]:
        with self.failing.impatient(seconds), self.other.impatient(max(seconds, 0.5 + self.other.pace.slowest)):
            yield


def attempt_within_limits(
    subject: Subject, step: Step, drawn_for: Subject, reusing: BaseTrial | None = None, trace: bool = False
) -> BaseTrial:
    reason = subject.spec != drawn_for.spec and subject.refuses(step.case)
    return subject.declined(step, reason) if reason else subject.attempt(step, reusing, trace)


def fails_alike(other: Subject, step: Step, theirs: Failure, ours: Failure) -> bool:
    """Whether two sides' failures on one step are one fault. `other` is the side that gave `theirs`."""
    if not same_showing(theirs, ours):
        return False
    if same_values(theirs, ours):
        return True
    # Stray memory gives other values each time, so its values tell nothing.
    other.restart()
    again = (other.attempt(step).failure for _ in range(3))
    return any(each and same_showing(each, theirs) and not same_values(each, theirs) for each in again)


def answer_of(other: Subject, fault: Fault, own: Subject, seconds: float) -> Answer:
    """Replays one side's fault on the other, many times and in fresh processes."""
    reproducer = fault.reproducer
    with own.impatient(own.pace.patience), other.impatient(other.pace.patience):
        if attempt_within_limits(other, reproducer.step, own).status == "declined":
            return Answer.DECLINES
        lab = Lab(other, seconds)
        theirs = _failure_in_replays(lab, reproducer)
        if theirs is None:
            by_luck = _reads_outside_too(lab, fault) or (fault.borderline and _meets_it_nearby(other, reproducer, own))
            return Answer.FAILS_ALIKE if by_luck else Answer.PASSES
        if reproducer.steady and not fails_alike(other, reproducer.step, theirs, reproducer.failure):
            return Answer.FAILS_OTHERWISE
        if not same_showing(theirs, reproducer.failure):
            return Answer.FAILS_OTHERWISE
        if _fails_more_rarely(Lab(other, seconds), reproducer, own) and not _reads_outside_too(lab, fault):
            return Answer.FAILS_MORE_RARELY
        return Answer.FAILS_ALIKE


def _fails_more_rarely(lab: Lab, reproducer: Reproducer, own: Subject) -> bool:
    if reproducer.before or not reproducer.confirmed:
        return False
    ours = theirs = 0
    for count in range(1, RATE_TRIES + 1):
        ours += bool(own.attempt(reproducer.step).failure)
        theirs += bool(lab.subject.attempt(reproducer.step).failure)
        if lab.out_of_time or theirs == count == 6:
            break
    return ours - theirs > RATE_SIGMAS * math.sqrt(ours + theirs)


def _failure_in_replays(lab: Lab, reproducer: Reproducer) -> Failure | None:
    tries = 1 if reproducer.before else 8 * reproducer.tries if reproducer.confirmed else MOST_TRIES // 5
    for _ in range(2):
        if failure := lab.attempt(replace(reproducer, fresh=True, tries=tries)).failure:
            return failure
    return None


def _reads_outside_too(lab: Lab, fault: Fault) -> bool:
    """A stray read may meet harmless memory on one side, every time. With NaN round each tensor it cannot."""
    if not fault.suspected or fault.failure.symptom not in ("wrong", "nan", "crash"):
        return False
    case = fault.case.kind.guarded(fault.case)
    guarded = lab.moved(fault.reproducer, case) if case else None
    failure = guarded and lab.attempt(guarded).failure
    if not (guarded and failure and failure.symptom == "nan"):
        return False
    # It is this fault, and not another stray read, if it goes with this fault's trigger.
    control = without_trigger(first_condition(fault.suspected), guarded.step, failure.case, lab.spec)
    return control is not None and not lab.subject.attempt(control).failure


def _meets_it_nearby(other: Subject, reproducer: Reproducer, own: Subject) -> bool:
    """An error at the very edge of the bound may fall inside it on one side. With other values, both sides fail."""
    for seed in range(1, 9):
        step = reproducer.step._replace(case=reproducer.case.edit(seed=reproducer.case.seed + seed))
        ours, theirs = own.attempt(step).failure, other.attempt(step).failure
        if ours and theirs and same_showing(ours, reproducer.failure) and fails_alike(other, step, theirs, ours):
            return True
    return False
