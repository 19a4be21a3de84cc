"""Sorts each failure: a known finding, a fault already seen, or a new one. One bug gives one finding."""

from __future__ import annotations

import math
import time
from collections import Counter, deque
from collections.abc import Sequence

from attncheck.harness.evidence import Failure
from attncheck.harness.faults.diagnosis import explicable, fits
from attncheck.harness.faults.identity import same_fault
from attncheck.harness.faults.investigation import Fault, investigate
from attncheck.harness.faults.lab import Reproducer, nothing_else
from attncheck.harness.faults.ledger import Entry, without_trigger
from attncheck.harness.faults.location import locate_error
from attncheck.harness.faults.trigger import Trigger, fires
from attncheck.harness.subject import Bench, Step

MOST_FAULTS = 12
HISTORY = 2000  # steps


class Triage:
    def __init__(self, subject: Bench, entries: Sequence[Entry], shrink_seconds: float) -> None:
        self.subject, self.entries, self.shrink_seconds = subject, list(entries), shrink_seconds
        self.faults: list[Fault] = []
        self.hits: Counter[str] = Counter()
        self.met: Counter[str] = Counter()  # steps on which an entry's trigger held
        self.history: deque[Step] = deque(maxlen=HISTORY)
        self.passed_control: Step | None = None  # of the failure that was settled last
        self.seconds = 0.0  # spent on investigations

    def settle(self, step: Step, failure: Failure) -> Entry | Fault:
        """Takes the triggers of known faults out of the case one by one, until it passes or is a new fault."""
        found_by, spec = step.property.name, self.subject.spec
        verdict: Entry | Fault | None = None
        removed: set[str] = set()
        self.passed_control = None
        for _ in range(8):
            if entry := next((entry for entry in self.entries if entry.suspects(step, failure)), None):
                verdict, control = entry, entry.control(step, failure, spec)
                removed.add(entry.id)
                if entry.avoid:
                    self.subject.restart()
            elif seen := self._by_trigger(failure):
                verdict, trigger = seen
                # Without any one condition the known fault cannot fire, so what still fails is another.
                names = list(trigger)[step.case.seed % len(trigger) :][:1] if trigger else []
                control = without_trigger({n: trigger[n] for n in names}, step, failure.case, spec) if names else None
            elif fault := self._by_explanation(failure):
                verdict, control = fault, None
                fault.shows_on([failure.case])
            else:
                break
            outcome = self.subject.attempt(control) if control else None
            if control and outcome and outcome.failure:
                step, failure = control, outcome.failure
                continue
            if isinstance(verdict, Entry) and not (outcome and outcome.ran_cleanly) and not self.hits[verdict.id]:
                break  # a control that cannot run proves nothing, unless an earlier one has
            if outcome and outcome.status == "passed":
                self.passed_control = control
            self.hits.update(removed)
            if isinstance(verdict, Fault):
                verdict.breaks.add(found_by)
            return verdict
        return self._investigate(step, failure, found_by)

    def steer(self, step: Step) -> Step | str:
        """Moves a step off what is known to crash, hang or nearly always fail; or says why it cannot run."""
        spec = self.subject.spec
        for fault in self.faults:
            symptom = fault.failure.symptom
            fatal = symptom == "hang" or (symptom == "crash" and step.property.name in fault.breaks)
            for trigger in (route for route in fault.routes if fatal and fires(route, step.case)):
                steered = without_trigger(dict(list(trigger.items())[:1]), step, step.case, spec) if trigger else None
                if steered is None or steered.property is not step.property:
                    return "it would repeat a crash or hang"
                step = steered
        for entry in (entry for entry in self.entries * 2 if entry.when and fires(entry.when, step.case)):
            # One in four still goes in, in case another fault lies behind the known one.
            futile = 2 * self.hits[entry.id] > self.met[entry.id] > 1 and step.case.seed % 4
            steered = without_trigger(entry.removal, step, step.case, spec) if entry.avoid or futile else None
            if steered and steered.property is step.property:
                step = steered
            elif entry.avoid:
                return f"it would meet {entry.id}, which corrupts the process"
        self.met.update(entry.id for entry in self.entries if fires(entry.when, step.case))
        return step

    def _by_trigger(self, failure: Failure) -> tuple[Fault, Trigger] | None:
        for fault in self.faults:
            under_investigation = not fault.routes
            if under_investigation or (fault.special and not failure.place.claims):
                continue
            if fault.failure.kind == failure.kind and _could_spoil(fault.failure.output, failure.output):
                for trigger in fault.routes:
                    if fires(trigger, failure.case):
                        return fault, trigger
                if failure.symptom == "error":  # the same line raised
                    return fault, {}
        return None

    def _by_explanation(self, failure: Failure) -> Fault | None:
        explained = {rival: fault for fault in self.faults if fault.explanation for rival in fault.explanation.rivals}
        if not explained or not explicable(failure):
            return None
        fitting = fits(failure.calls[-1], failure.result, self.subject.spec, failure.output, explained)
        return explained[next(iter(fitting))] if fitting else None

    def recognises(self, step: Step, failure: Failure) -> bool:
        return any(entry.suspects(step, failure) for entry in self.entries) or bool(self._by_trigger(failure))

    def _investigate(self, step: Step, failure: Failure, found_by: str) -> Fault:
        started = time.monotonic()
        fault = Fault(Reproducer(step, failure), found_by, locate_error(failure, self.subject.spec), breaks={found_by})
        self.faults.append(fault)
        is_other = nothing_else if self.recognises(step, failure) else self.recognises
        # A slow backend, or one that must be restarted, needs longer for the same experiments.
        slow = 4 if failure.symptom == "hang" or 0.01 < self.subject.pace.quickest < math.inf else 1
        investigate(self.subject, fault, list(self.history), self.shrink_seconds * slow, is_other)
        if fault.special:
            fault.found_by = fault.known.step.property.name
        self.history.clear()
        if fault.known.before or not fault.known.confirmed or not fault.failure.claim:
            self.subject.restart()  # what the experiments left behind is in no history
        fault.seconds_to_explain = time.monotonic() - started
        self.seconds += fault.seconds_to_explain

        same = next((earlier for earlier in self.faults[:-1] if same_fault(earlier.identity, fault.identity)), None)
        (same or fault).routes.append(fault.suspected)
        (same or fault).reproducers.append(fault.known)
        if same is None:
            return fault
        self.faults.pop()
        same.breaks.add(found_by)
        if _plainness(fault) < _plainness(same):
            same.known, same.location, same.explanation = fault.known, fault.location, fault.explanation
            same.trigger, same.suspected = fault.trigger, fault.suspected
        return same


def _could_spoil(faulty: str, other: str) -> bool:
    """A fault in the output reaches everything else; one in the gradients or the LSE leaves the output right."""
    return faulty == "out" or other != "out"


def _plainness(fault: Fault) -> tuple[bool, bool, int, int]:
    return not fault.known.confirmed, fault.explanation is None, fault.known.case.kv_len, len(fault.suspected)
