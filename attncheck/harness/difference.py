"""One case on two versions of a backend: whether they fail alike, and experiments that keep to where they do not."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from enum import Enum, auto

from attncheck.harness.case import LAYOUT_FIELDS
from attncheck.harness.evidence import Failure
from attncheck.harness.faults.identity import same_showing, same_values
from attncheck.harness.faults.investigation import Fault
from attncheck.harness.faults.lab import MOST_TRIES, Lab, Reproducer
from attncheck.harness.faults.ledger import without_trigger
from attncheck.harness.subject import Outcome, Step, Subject
from attncheck.harness.trial import Trial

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

    def attempt(self, step: Step, twin: Trial | None = None) -> Outcome:
        outcome = self.failing.attempt(step, twin)
        # The other side meets every step, so that both have the same history.
        theirs = attempt_within_limits(self.other, step, self.failing, outcome.trial)
        if outcome.failure is None:
            return outcome
        for _ in range(2):  # a fault that fires only sometimes may be there too
            if theirs.status == "passed":
                theirs = self.other.attempt(step, theirs.trial)
        if theirs.failure is None:
            differs = _is_clear_of(theirs, outcome.failure)
        else:
            differs = self.or_fails_otherwise and not fails_alike(self.other, step, theirs.failure, outcome.failure)
        return outcome if differs else Outcome("unchecked")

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


def _is_clear_of(outcome: Outcome, failure: Failure) -> bool:
    """Only a wrong number needs a narrow bound to show."""
    return outcome.status == "passed" or (outcome.ran_cleanly and failure.symptom != "wrong")


def attempt_within_limits(
    subject: Subject, step: Step, drawn_for: Subject, twin: Trial | None = None, trace: bool = False
) -> Outcome:
    reason = subject.spec != drawn_for.spec and subject.refuses(step.case)
    return Outcome("declined", reason) if reason else subject.attempt(step, twin, trace)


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
    known = fault.known
    with own.impatient(own.pace.patience), other.impatient(other.pace.patience):
        if attempt_within_limits(other, known.step, own).status == "declined":
            return Answer.DECLINES
        lab = Lab(other, seconds)
        theirs = _failure_in_replays(lab, known)
        if theirs is None:
            by_luck = _reads_outside_too(lab, fault) or (fault.faint and _meets_it_nearby(other, known, own))
            return Answer.FAILS_ALIKE if by_luck else Answer.PASSES
        if known.steady and not fails_alike(other, known.step, theirs, known.failure):
            return Answer.FAILS_OTHERWISE
        if not same_showing(theirs, known.failure):
            return Answer.FAILS_OTHERWISE
        if _fails_more_rarely(Lab(other, seconds), known, own) and not _reads_outside_too(lab, fault):
            return Answer.FAILS_MORE_RARELY
        return Answer.FAILS_ALIKE


def _fails_more_rarely(lab: Lab, known: Reproducer, own: Subject) -> bool:
    if known.before or not known.confirmed:
        return False
    ours = theirs = 0
    for count in range(1, RATE_TRIES + 1):
        ours += bool(own.attempt(known.step).failure)
        theirs += bool(lab.subject.attempt(known.step).failure)
        if lab.out_of_time or theirs == count == 6:
            break
    return ours - theirs > RATE_SIGMAS * math.sqrt(ours + theirs)


def _failure_in_replays(lab: Lab, known: Reproducer) -> Failure | None:
    tries = 1 if known.before else 8 * known.tries if known.confirmed else MOST_TRIES // 5
    for _ in range(2):
        if failure := lab.outcome(replace(known, fresh=True, tries=tries)).failure:
            return failure
    return None


def _reads_outside_too(lab: Lab, fault: Fault) -> bool:
    """A stray read may meet harmless memory on one side, every time. With NaN round each tensor it cannot."""
    if not fault.suspected or fault.failure.symptom not in ("wrong", "nan", "crash"):
        return False
    case = fault.known.case
    guarded = lab.moved(fault.known, case.edit(**{name: "guarded" for name in LAYOUT_FIELDS if not case.has(name)}))
    failure = guarded and lab.outcome(guarded).failure
    if not (guarded and failure and failure.symptom == "nan"):
        return False
    # It is this fault, and not another stray read, if it goes with this fault's trigger.
    control = without_trigger(dict(list(fault.suspected.items())[:1]), guarded.step, failure.case, lab.spec)
    return control is not None and not lab.subject.attempt(control).failure


def _meets_it_nearby(other: Subject, known: Reproducer, own: Subject) -> bool:
    """An error at the very edge of the bound may fall inside it on one side. With other values, both sides fail."""
    for seed in range(1, 9):
        step = known.step._replace(case=known.case.edit(seed=known.case.seed + seed))
        ours, theirs = own.attempt(step).failure, other.attempt(step).failure
        if ours and theirs and same_showing(ours, known.failure) and fails_alike(other, step, theirs, ours):
            return True
    return False
