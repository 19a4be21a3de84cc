"""From one failure to a Fault: repeat it, shrink it, find its trigger and name its cause."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from attncheck.harness.data.case import BaseCase
from attncheck.harness.data.evidence import Explanation, Failure, Location, excess
from attncheck.harness.data.identity import Identity, same_fault
from attncheck.harness.data.spec import BaseSpec
from attncheck.harness.data.trigger import Trigger, fires, holds, in_words
from attncheck.harness.faults.isolate import find_trigger
from attncheck.harness.faults.lab import Lab, Reproducer
from attncheck.harness.faults.shrink import Shrinker
from attncheck.harness.subject import Bench
from attncheck.harness.trial import Step

SUBJECTS = {"error": "the backend raises ", "crash": "the backend ", "hang": "the backend "}  # of a diagnosis


class Sighting(NamedTuple):
    """One failure that was investigated, and proved to be a certain fault."""

    trigger: Trigger  # every condition that it was not seen to do without
    reproducer: Reproducer


@dataclass(eq=False)
class Fault:
    reproducer: Reproducer  # the plainest of its sightings'
    found_by: str
    location: Location
    trigger: Trigger = field(default_factory=dict)  # the conditions that were proven, and so are stated
    suspected: Trigger = field(default_factory=dict)  # those, and the ones that could not be told
    explanation: Explanation | None = None
    sightings: list[Sighting] = field(default_factory=list)  # none while it is being investigated
    breaks: set[str] = field(default_factory=set)
    borderline: bool = False  # it depends on the values drawn, or is barely past the bound
    seconds_to_find: float = 0.0
    seconds_to_explain: float = 0.0

    @property
    def failure(self) -> Failure:
        return self.reproducer.failure

    @property
    def case(self) -> BaseCase:
        return self.reproducer.case

    @property
    def triggers(self) -> list[Trigger]:
        return [sighting.trigger for sighting in self.sightings]

    @property
    def needs_its_property(self) -> bool:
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
            needs_history=bool(self.reproducer.before) or not self.reproducer.confirmed,
            borderline=self.borderline,
        )

    def is_same_as(self, other: Fault) -> bool:
        return same_fault(self.identity, other.identity, self.case.kind_name)

    def by_sighting(self, spec: BaseSpec) -> Iterator[Fault]:
        """Itself, and then each other sighting as a fault of its own."""
        yield self
        for sighting in self.sightings:
            if sighting.reproducer is not self.reproducer:
                location = spec.kind.locate(sighting.reproducer.failure, spec)
                yield Fault(
                    sighting.reproducer, self.found_by, location, suspected=sighting.trigger, sightings=[sighting]
                )

    def shows_on(self, cases: Iterable[BaseCase]) -> None:
        """Withdraws each condition that one of these failing cases does without."""
        for case in cases:
            self.trigger = {name: each for name, each in self.trigger.items() if holds(name, each, case)}

    @property
    def has_one_trigger(self) -> bool:
        return all(fires(self.trigger, each.case) for _, each in self.sightings if each.confirmed)

    @property
    def diagnosis(self) -> str:
        what = SUBJECTS.get(self.failure.symptom, "") + self.location.sentence
        if self.explanation:
            what = self.explanation.sentence
        parts = [what.rstrip("."), in_words(self.trigger, self.case.kind_name, only=self.has_one_trigger)]
        if earlier := len(self.reproducer.before):
            parts.append(f"only after {earlier} earlier call{'s' * (earlier > 1)}")
        if self.reproducer.tries > 1:
            parts.append("not on every call")
        if self.borderline and self.trigger:
            parts.append("a faint error, which other inputs may show too")
        if not self.reproducer.confirmed:
            parts.append("seen once, and not when repeated")
        sentence = "; ".join(filter(None, parts)) + "."
        if sentence.partition(" ")[0] in self.case.kind.outputs:  # names keep their case
            return sentence
        return sentence[0].upper() + sentence[1:]


def investigate(
    subject: Bench, fault: Fault, history: Sequence[Step], seconds: float, is_other: Callable[[Step, Failure], bool]
) -> None:
    """Fills the fault in stage by stage, so that an interruption keeps what is known so far."""
    lab, kind = Lab(subject, seconds / 2, is_other), subject.spec.kind
    # Each experiment that hangs costs the whole wait, so for a hang it is barely more than a call has taken.
    hangs = fault.failure.symptom == "hang"
    with subject.impatient(0.5 + subject.pace.slowest if hangs else subject.pace.patience):
        fault.reproducer = lab.stabilise(fault.reproducer.step, fault.failure, history)
        if not fault.reproducer.confirmed:
            lab.allow(seconds)
            fault.reproducer = lab.repeat_rare(fault.reproducer)
        if not fault.reproducer.confirmed:
            return
        shrunk, settled_sizes = _shrunk(lab, fault.reproducer, seconds)
        shrunk = lab.as_one_call(shrunk)
        fault.reproducer, fault.location = shrunk, kind.locate(shrunk.failure, subject.spec)
        lab.allow(seconds / 2)
        fault.trigger, fault.suspected = find_trigger(lab, shrunk, settled_sizes)
        lab.allow(seconds / 2)
        fault.explanation = kind.explain(lab, shrunk)
        if fault.explanation:
            fault.shows_on(fault.explanation.cases)
        else:
            fault.borderline = _is_borderline(lab, shrunk)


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


def _is_borderline(lab: Lab, reproducer: Reproducer) -> bool:
    claim, case = reproducer.failure.claim, reproducer.case
    if claim is None or claim.says or reproducer.before or reproducer.tries > 1:
        return False
    if excess(reproducer.failure.got, claim.expected, claim.allowed).max() < 4:
        return True
    if lab.out_of_time or not case.kind.seed_sets_only_values(case):
        return False
    reseeded = [lab.moved(reproducer, case.edit(seed=case.seed + n)) for n in range(1, 9)]
    return sum(bool(moved and lab.retry(moved)) for moved in reseeded) < 6
