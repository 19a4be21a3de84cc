"""Sorts each failure: a known finding, a fault already seen, or a new one. One bug gives one finding."""

from __future__ import annotations

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from attncheck.harness.data.evidence import Failure
from attncheck.harness.data.trigger import Trigger, fires
from attncheck.harness.faults.investigation import Fault, Sighting, investigate
from attncheck.harness.faults.lab import Reproducer, is_costly, nothing_else
from attncheck.harness.faults.ledger import Entry, without_trigger
from attncheck.harness.subject import Bench
from attncheck.harness.trial import Step

MOST_FAULTS = 12
MOST_PEELED = 8  # faults, from one case
HISTORY = 2000  # steps


class Suspect(NamedTuple):
    """What a failure looks like, and the step that should pass if it is only that."""

    culprit: Entry | Fault
    control: Step | None


@dataclass
class Verdict:
    step: Step  # the failing one, less the triggers of what was recognised in it
    failure: Failure
    culprit: Entry | Fault | None = None  # None while nothing accounts for that failure
    passed_control: Step | None = None


class Triage:
    def __init__(self, subject: Bench, entries: Sequence[Entry], shrink_seconds: float) -> None:
        self.subject, self.entries, self.shrink_seconds = subject, list(entries), shrink_seconds
        self.faults: list[Fault] = []
        self.hits: Counter[str] = Counter()  # for each ledger entry
        self.history: deque[Step] = deque(maxlen=HISTORY)
        self.seconds = 0.0  # spent on investigations
        self.on_sight: Callable[[Failure], object] | None = None  # of a failure that nothing accounts for
        self._controls_made = 0

    def settle(self, step: Step, failure: Failure) -> Verdict:
        """Its verdict always has a culprit."""
        verdict = self.peel(step, failure)
        if verdict.culprit is None:
            verdict.culprit = self._new_fault(verdict.step, verdict.failure, step.property.name)
        if isinstance(verdict.culprit, Fault):
            verdict.culprit.breaks.add(step.property.name)
        return verdict

    def peel(self, step: Step, failure: Failure) -> Verdict:
        """Takes the triggers of known findings and earlier faults out of the case one by one, until it passes."""
        entries_met: set[str] = set()
        for _ in range(MOST_PEELED):
            suspect = self._ledger_suspect(step, failure) or self._fault_suspect(step, failure)
            if suspect is None:
                break
            culprit, control = suspect
            trial = self.subject.attempt(control) if control else None
            if isinstance(culprit, Entry):
                entries_met.add(culprit.id)
            if control and trial and trial.failure:
                step, failure = control, trial.failure
                continue
            control_ran = trial is not None and trial.ran_cleanly
            if isinstance(culprit, Entry) and not control_ran and not self.hits[culprit.id]:
                break  # a control that cannot run proves nothing, unless an earlier one has
            self.hits.update(entries_met)
            control_passed = trial is not None and trial.status == "passed"
            return Verdict(step, failure, culprit, control if control_passed else None)
        return Verdict(step, failure)

    def retire_if_only_read(self, entry: Entry) -> None:
        """Its witness has passed. If the bug was never seen, it must not account for a failure."""
        if entry.from_source:
            self.entries = [each for each in self.entries if each is not entry]

    def recognises(self, step: Step, failure: Failure) -> bool:
        """By trigger and symptom alone, with no control."""
        return any(entry.suspects(step, failure) for entry in self.entries) or bool(self._by_trigger(failure))

    def _ledger_suspect(self, step: Step, failure: Failure) -> Suspect | None:
        for entry in self.entries:
            if entry.suspects(step, failure):
                if entry.avoid:
                    self.subject.restart()
                return Suspect(entry, entry.control(step, failure, self.subject.spec))
        return None

    def _fault_suspect(self, step: Step, failure: Failure) -> Suspect | None:
        if seen := self._by_trigger(failure):
            fault, trigger = seen
            return Suspect(fault, self._without_one_condition(trigger, step, failure))
        if explained := self._by_explanation(failure):
            explained.shows_on([failure.case])
            return Suspect(explained, None)
        return None

    def _without_one_condition(self, trigger: Trigger, step: Step, failure: Failure) -> Step | None:
        """The fault cannot fire without any one of them, so what still fails is another. They take turns."""
        if not trigger:
            return None
        self._controls_made += 1
        name = list(trigger)[self._controls_made % len(trigger)]
        return without_trigger({name: trigger[name]}, step, failure.case, self.subject.spec)

    def _by_trigger(self, failure: Failure) -> tuple[Fault, Trigger] | None:
        for fault in self.faults:
            if not fault.sightings or not _could_cause(fault, failure):
                continue
            for trigger in fault.triggers:
                if fires(trigger, failure.case):
                    return fault, trigger
            if failure.symptom == "error":  # the same line raised
                return fault, {}
        return None

    def _by_explanation(self, failure: Failure) -> Fault | None:
        explained = {rival: fault for fault in self.faults if fault.explanation for rival in fault.explanation.rivals}
        fitting = failure.case.kind.fitting_rivals(failure, self.subject.spec, explained) if explained else []
        return explained[fitting[0]] if fitting else None

    def _new_fault(self, step: Step, failure: Failure, found_by: str) -> Fault:
        """Or an earlier one, if the shrunk failure proves to be that."""
        fault = Fault(Reproducer(step, failure), found_by, step.case.kind.locate(failure, self.subject.spec))
        fault.breaks.add(found_by)
        self.faults.append(fault)  # already now, so that an interruption does not lose it
        if self.on_sight:
            self.on_sight(failure)
        self._investigate(fault)
        sighting = Sighting(fault.suspected, fault.reproducer)
        earlier = next((each for each in self.faults[:-1] if each.is_same_as(fault)), None)
        if earlier is None:
            fault.sightings.append(sighting)
            return fault
        self.faults.pop()
        earlier.sightings.append(sighting)
        if _plainness(fault) < _plainness(earlier):
            earlier.reproducer, earlier.location = fault.reproducer, fault.location
            earlier.trigger, earlier.suspected = fault.trigger, fault.suspected
            earlier.explanation, earlier.borderline = fault.explanation, fault.borderline
        return earlier

    def _investigate(self, fault: Fault) -> None:
        started = time.monotonic()
        is_other = nothing_else if self.recognises(fault.reproducer.step, fault.failure) else self.recognises
        # A slow backend, or one that must be restarted, needs longer for the same experiments.
        is_slow = fault.failure.symptom == "hang" or 0.01 < self.subject.pace.quickest < math.inf
        is_slow |= is_costly(self.subject, fault.failure)
        investigate(self.subject, fault, list(self.history), self.shrink_seconds * (4 if is_slow else 1), is_other)
        if fault.needs_its_property:
            fault.found_by = fault.reproducer.step.property.name
        self.history.clear()
        if fault.reproducer.before or not fault.reproducer.confirmed or not fault.failure.claim:
            self.subject.restart()  # what the experiments left behind is in no history
        fault.seconds_to_explain = time.monotonic() - started
        self.seconds += fault.seconds_to_explain


def _could_cause(fault: Fault, failure: Failure) -> bool:
    if fault.failure.manner != failure.manner:
        return False
    if fault.needs_its_property and not failure.place.claims:
        return False
    # A fault in the output reaches everything else; one in a gradient or a second result leaves the output right.
    return fault.failure.output == "out" or failure.output != "out"


def _plainness(fault: Fault) -> tuple[bool, bool, int, int]:
    extent = fault.case.kind.extent(fault.case)
    return not fault.reproducer.confirmed, fault.explanation is None, extent[0], len(fault.suspected)
