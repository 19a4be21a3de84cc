"""From one failure to a Fault: repeat it, shrink it, find its trigger and name its cause."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from attncheck.harness.case import Case
from attncheck.harness.evidence import Failure, excess
from attncheck.harness.faults.diagnosis import Explanation, explain, locate_error
from attncheck.harness.faults.isolate import find_trigger, in_words
from attncheck.harness.faults.lab import Lab, Reproducer
from attncheck.harness.faults.shrink import Shrinker
from attncheck.harness.faults.trigger import Trigger, family, fires
from attncheck.harness.findings import LIMIT_ADVICE
from attncheck.harness.subject import Step, Subject

# Traits that often only give a fault room to show.
CIRCUMSTANCES = {"batch", "heads", "q_len", "kv_len", "lengths_differ", "empty_rows", "empty_sequence"}


@dataclass(eq=False)
class Fault:
    known: Reproducer
    found_by: str
    place: str
    trigger: Trigger | None = None  # None until it has been looked for
    explanation: Explanation | None = None
    routes: list[Trigger] = field(default_factory=list)  # every trigger seen to lead to it
    cases: list[Case] = field(default_factory=list)  # the shrunk case of each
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
        return bool(self.failure.claim and self.failure.claim.says)

    @property
    def has_one_route(self) -> bool:
        return all(fires(self.trigger or {}, case) for case in self.cases)

    @property
    def diagnosis(self) -> str:
        known, symptom = self.known, self.failure.symptom
        subject = {"error": "the backend raises ", "crash": "the backend ", "hang": "the backend "}.get(symptom, "")
        what = self.explanation.sentence if self.explanation else subject + self.place
        when = [in_words(self.trigger or {}, only=self.has_one_route)]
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
        return f"{sentence} {LIMIT_ADVICE}" if symptom == "error" else sentence

    def is_same_as(self, other: Fault) -> bool:
        """Both are minimal, so removing any trait of a trigger cures that case."""
        if self.explanation and other.explanation:
            if self.explanation.cause == "option_ignored":  # two ignored options are two faults
                return self.explanation == other.explanation
            return self.explanation.cause == other.explanation.cause
        if self.failure.kind != other.failure.kind:
            return False
        return self._shows_like(other) or self._is_triggered_like(other)

    def _shows_like(self, other: Fault) -> bool:
        pair = (self, other)
        rows = [fault.place.partition(" on rows ")[2] for fault in pair]
        return (
            self.failure.symptom == "error"  # the same line raised
            or (self.place == other.place and (self.special or self.failure.symptom == "form"))
            or all(fault.known.before or not fault.known.confirmed for fault in pair)
            or rows[0] == rows[1] != ""
            # What a faint fault seems to need is whatever happened to make it large enough to see.
            or all(fault.faint or "extreme_scores" in (fault.trigger or ()) for fault in pair)
        )

    def _is_triggered_like(self, other: Fault) -> bool:
        mine, theirs = (family(fault.trigger or {}) for fault in (self, other))
        if any(name.endswith("_layout") and name in (other.trigger or ()) for name in self.trigger or ()):
            return True  # laying that one tensor out plainly cures both
        if self.special != other.special:
            return theirs <= mine if self.special else mine <= theirs
        if mine <= theirs or theirs <= mine or "empty_rows" in mine & theirs:
            return True
        features = (mine & theirs) - CIRCUMSTANCES - {"grads", "dtype"}
        if features and len(features | (mine & theirs & {"batch", "heads"})) > 1:
            return True
        return bool(features) and (mine ^ theirs) <= CIRCUMSTANCES and not (self.explanation or other.explanation)


def investigate(
    subject: Subject, fault: Fault, history: Sequence[Step], seconds: float, is_other: Callable[[Step, Failure], bool]
) -> None:
    """Fills the fault in stage by stage, so that an interruption keeps what is known so far."""
    lab = Lab(subject, seconds / 2, is_other)
    with subject.impatient(0.5 if fault.failure.symptom == "hang" else math.inf):
        fault.known = lab.stabilise(fault.known.step, fault.failure, history)
        if not fault.known.confirmed:
            fault.trigger = {}
            return
        shrunk = _shrunk(lab, fault.known, seconds)
        fault.known, fault.place = shrunk, locate_error(shrunk.failure, subject.spec)
        lab.allow(seconds / 2)
        fault.trigger = find_trigger(lab, shrunk)
        lab.allow(seconds / 2)
        fault.explanation = explain(lab, shrunk)
        fault.faint = not fault.explanation and _is_faint(lab, shrunk)


def _shrunk(lab: Lab, start: Reproducer, seconds: float) -> Reproducer:
    lab.allow(seconds)
    shrunk = Shrinker(lab, start).run()
    if shrunk.failure.symptom == "hang":  # a call that compiles first can outlast the short patience
        with lab.subject.impatient(10.0):
            return lab.retry(shrunk) or start
    if lab.retry(replace(shrunk, fresh=True)):
        return shrunk
    lab.allow(seconds)  # what failed was state that earlier experiments left behind
    return Shrinker(lab, replace(start, fresh=True)).run()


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
