"""From one failure to a Fault: repeat it, shrink it, find its trigger and name its cause."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from attncheck.harness.case import Case
from attncheck.harness.contract import Spec
from attncheck.harness.evidence import Failure, excess
from attncheck.harness.faults.diagnosis import Explanation, explain
from attncheck.harness.faults.identity import Identity
from attncheck.harness.faults.isolate import find_trigger, in_words
from attncheck.harness.faults.lab import Lab, Reproducer
from attncheck.harness.faults.location import Location, locate_error
from attncheck.harness.faults.shrink import Shrinker
from attncheck.harness.faults.trigger import Trigger, fires, holds
from attncheck.harness.subject import Bench, Step


@dataclass(eq=False)
class Fault:
    known: Reproducer
    found_by: str
    location: Location
    trigger: Trigger = field(default_factory=dict)  # the conditions that were proven, and so are stated
    suspected: Trigger = field(default_factory=dict)  # those, and the ones that could not be told
    explanation: Explanation | None = None
    routes: list[Trigger] = field(default_factory=list)  # `suspected`, of each failure that proved to be this fault
    reproducers: list[Reproducer] = field(default_factory=list)  # the shrunk form of each
    breaks: set[str] = field(default_factory=set)
    faint: bool = False  # it depends on the values drawn, or is barely past the bound
    seconds_to_find: float = 0.0
    seconds_to_explain: float = 0.0

    @property
    def failure(self) -> Failure:
        return self.known.failure

    @property
    def special(self) -> bool:
        """Whether only one property's own claim shows it. That property is then part of its trigger."""
        return bool(self.failure.place.claims)

    @property
    def identity(self) -> Identity:
        return Identity(
            self.failure.symptom,
            self.failure.output,
            replace(self.failure.place, rows=self.location.rows),
            self.suspected,
            cause=self.explanation.cause if self.explanation else None,
            option=self.explanation.option if self.explanation else None,
            needs_history=bool(self.known.before) or not self.known.confirmed,
            faint=self.faint,
        )

    def by_route(self, spec: Spec) -> Iterator[Fault]:
        """Itself, and then each other failure that proved to be this fault, as a fault of its own."""
        yield self
        for route, known in zip(self.routes, self.reproducers, strict=True):
            if known is not self.known:
                location = locate_error(known.failure, spec)
                yield Fault(known, self.found_by, location, suspected=route, routes=[route])

    def shows_on(self, cases: Iterable[Case]) -> None:
        """Withdraws each condition that one of these failing cases does without."""
        for case in cases:
            self.trigger = {name: each for name, each in self.trigger.items() if holds(name, each, case)}

    @property
    def has_one_route(self) -> bool:
        return all(fires(self.trigger, each.case) for each in self.reproducers if each.confirmed)

    @property
    def diagnosis(self) -> str:
        known, symptom = self.known, self.failure.symptom
        subject = {"error": "the backend raises ", "crash": "the backend ", "hang": "the backend "}.get(symptom, "")
        what = self.explanation.sentence if self.explanation else subject + self.location.sentence
        when = [in_words(self.trigger, only=self.has_one_route)]
        if known.before:
            when.append(f"only after {len(known.before)} earlier call{'s' * (len(known.before) > 1)}")
        if known.tries > 1:
            when.append("not on every call")
        if self.faint and self.trigger:
            when.append("a faint error, which other inputs may show too")
        if not known.confirmed:
            when.append("seen once, and not when repeated")
        sentence = "; ".join(filter(None, [what.rstrip("."), *when])) + "."
        if not re.match(r"(out|lse|d[qkv]|dbias)\b", sentence):  # names keep their case
            sentence = sentence[0].upper() + sentence[1:]
        return sentence


def investigate(
    subject: Bench, fault: Fault, history: Sequence[Step], seconds: float, is_other: Callable[[Step, Failure], bool]
) -> None:
    """Fills the fault in stage by stage, so that an interruption keeps what is known so far."""
    lab = Lab(subject, seconds / 2, is_other)
    # Each experiment that hangs costs the whole wait, so for a hang it is barely more than a call has taken.
    hangs = fault.failure.symptom == "hang"
    with subject.impatient(0.5 + subject.pace.slowest if hangs else subject.pace.patience):
        fault.known = lab.stabilise(fault.known.step, fault.failure, history)
        if not fault.known.confirmed:
            lab.allow(seconds)
            fault.known = lab.repeat_rare(fault.known)
        if not fault.known.confirmed:
            return
        shrunk, settled_sizes = _shrunk(lab, fault.known, seconds)
        fault.known, fault.location = shrunk, locate_error(shrunk.failure, subject.spec)
        lab.allow(seconds / 2)
        fault.trigger, fault.suspected = find_trigger(lab, shrunk, settled_sizes)
        lab.allow(seconds / 2)
        fault.explanation = explain(lab, shrunk)
        fault.shows_on(fault.explanation.cases if fault.explanation else ())
        fault.faint = not fault.explanation and _is_faint(lab, shrunk)


def _shrunk(lab: Lab, start: Reproducer, seconds: float) -> tuple[Reproducer, set[str]]:
    """With the sizes that shrinking had time to settle."""
    lab.allow(seconds)
    shrinker = Shrinker(lab, start)
    shrunk = shrinker.run()
    lab.allow(seconds)
    if shrunk.failure.symptom == "hang":  # a call that compiles first can outlast the short patience
        with lab.subject.impatient(lab.subject.pace.patience):
            return (shrunk, shrinker.settled) if lab.retry(shrunk) else (start, set())
    if lab.retry(replace(shrunk, fresh=True)):
        return shrunk, shrinker.settled
    shrinker = Shrinker(lab, replace(start, fresh=True))  # what failed was state that earlier experiments left behind
    return shrinker.run(), shrinker.settled


def _is_faint(lab: Lab, known: Reproducer) -> bool:
    claim = known.failure.claim
    if claim is None or claim.says or known.before or known.tries > 1:
        return False
    if excess(known.failure.got, claim.expected, claim.allowed).max() < 4:
        return True
    # Masks are drawn from the seed too, so only a case without them shows what the values do.
    case = known.case
    reseeded = [lab.moved(known, case.edit(seed=case.seed + 4 * n)) for n in range(1, 9)]
    masked = {case.mask, case.bias_holes} - {None, "all", "none", "last_only", "ends", "triangle"}
    return not masked and not lab.out_of_time and sum(bool(moved and lab.retry(moved)) for moved in reseeded) < 6
