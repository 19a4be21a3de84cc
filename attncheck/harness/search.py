"""One search for one backend: all the selected properties, interleaved under one budget."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from attncheck.harness.case import Case
from attncheck.harness.evidence import Failure
from attncheck.harness.faults.investigation import Fault
from attncheck.harness.faults.ledger import Entry, one_for_each_id
from attncheck.harness.faults.triage import MOST_FAULTS, Triage
from attncheck.harness.faults.trigger import Trigger, fires
from attncheck.harness.findings import Known, Run, Tally
from attncheck.harness.generation.coverage import Coverage
from attncheck.harness.generation.schedule import Schedule
from attncheck.harness.named_features import NamedFeatures
from attncheck.harness.settings import Settings
from attncheck.harness.subject import Outcome, Step, Subject
from attncheck.harness.trial import Property, by_name, reference

CATCH_UP_TRIES = 40  # for a property that has no checked case when time is up
FEATURE_DRAWS, FEATURE_CALLS = 200, 20  # for a feature with no passing case by then; a decline costs little
MOST_REASONS = 12
SHED_EVERY = 500  # steps
KILLED = "calls that met a SIGKILL, and did not when made again: {:,}. The machine may be short of memory"
COUNTS = {"checked", "failed", "known", "declined", "unchecked"}


class Search:
    def __init__(
        self,
        subject: Subject,
        properties: Sequence[Property],
        settings: Settings,
        entries: Sequence[Entry] = (),
        stop_at_first: bool = False,
        progress: Callable[[str], object] | None = None,
        on_fault: Callable[[Fault], object] | None = None,
    ) -> None:
        self.subject, self.settings, self.entries = subject, settings, entries
        self.stop_at_first, self.progress, self.on_fault = stop_at_first, progress, on_fault
        self.tallies = {
            each.name: Tally(reason=each.reason, note=each.note, unsupported=each.unsupported(subject.spec))
            for each in properties
        }
        self.properties = [each for each in properties if not self.tallies[each.name].unsupported]
        focus = settings.workload.focus if settings.workload else None
        regular = [each for each in self.properties if each.weight]
        self.schedule = Schedule(regular, subject.spec, f"{settings.seed} {settings.shard}", focus)
        self.triage = Triage(subject, entries, settings.shrink_seconds)
        self.triages = [self.triage]
        self.coverage = Coverage(subject.spec)
        self.features = NamedFeatures(subject.spec, self.properties)
        self.without_backward: deque[Step] = deque(maxlen=30)  # they wanted gradients before any call had given some
        self.stale: set[str] = set()
        self.peak, self.steps = 0.0, 0
        self.started = time.monotonic()
        self.uncounted = 0.0  # seconds
        self.forgave_timeout = False
        self.catching_up = False

    @property
    def elapsed(self) -> float:
        """Search time. Start-up and compiling are on top of it, and so is shrinking, up to a limit."""
        shrinking = min(sum(triage.seconds for triage in self.triages), 2.5 * self.settings.shrink_seconds)
        return time.monotonic() - self.started - shrinking - self.uncounted

    @property
    def out_of_time(self) -> bool:
        return self.elapsed >= self.settings.search_seconds

    @property
    def done(self) -> bool:
        return len(self.triage.faults) >= (1 if self.stop_at_first else MOST_FAULTS)

    def run(self, first: Sequence[Step] = ()) -> None:
        for saved in first:
            if not self.done:
                self.take(saved)
        self._check_witnesses()
        self.uncounted += self.elapsed
        next_progress = 10.0
        for step in self._steps():
            if step:
                self._take_and_learn(step)
            while self.without_backward and self.subject.differentiable and not self.done:
                self.take(self.without_backward.popleft())
            if self.progress and self.elapsed > next_progress:
                next_progress = self.elapsed + max(10.0, self.settings.search_seconds / 20)
                self.progress(f"{self.elapsed:.0f} s, {self.steps:,} cases, {len(self.triage.faults)} findings")

    def _take_and_learn(self, step: Step) -> None:
        returned = self.subject.returned
        if outcome := self.take(step):
            self.schedule.report(self.was_accepted(outcome) and self.subject.returned > returned)

    def _steps(self) -> Iterator[Step | None]:
        while self.schedule.queue and not self.out_of_time and not self.done:
            yield self.schedule.next()
        self.catching_up = True
        started = self.elapsed
        for step in self._catch_up():
            if self.done or (self.triage.faults and self.elapsed > started + self.settings.shrink_seconds):
                return
            yield step

    def _catch_up(self) -> Iterator[Step | None]:
        """However slow the backend, every property and feature gets a case. Weight 0 may harm it, and comes last."""
        for each in self.properties:
            if each.weight:
                yield from self._first_case_for(each)
        yield from self._first_cases_for_features()
        for each in self.properties:
            if not each.weight:
                yield from self._first_case_for(each)

    def _first_case_for(self, chosen: Property) -> Iterator[Step | None]:
        tally = self.tallies[chosen.name]
        for _ in range(CATCH_UP_TRIES):
            if tally.checked or tally.failed or tally.known > 4:
                return
            yield self.schedule.next(chosen)
        if not tally.model_dump(include=COUNTS, exclude_defaults=True):
            tally.unsupported = "no case inside the backend's limits fits it"

    def _first_cases_for_features(self) -> Iterator[Step | None]:
        self.features.explain(self._known_triggers())
        for feature in list(self.features.unproven):
            properties, most_calls = feature.checked_by(self.properties), feature.calls_taken + FEATURE_CALLS
            for draw in range(FEATURE_DRAWS):
                if feature.passed or feature.calls_taken >= most_calls or self.triage.faults:
                    break
                step = self.schedule.next(properties[draw % len(properties)], feature)
                if step is None and not feature.tries:
                    break  # the backend's other declarations leave no case with it
                yield step

    def _known_triggers(self) -> Iterator[Trigger]:
        for triage in self.triages:
            yield from (entry.when for entry in triage.entries if entry.avoid or triage.hits[entry.id])
            yield from (route for fault in triage.faults for route in fault.routes)

    def take(self, step: Step) -> Outcome | None:
        tally = self.tallies.setdefault(step.property.name, Tally())
        steered = self.steer(step)
        if isinstance(steered, str) or not self._affordable(steered.case):
            count(tally.unchecked, steered if isinstance(steered, str) else "too large for this backend's pace")
            return None
        self.steps += 1
        with self._patience():
            outcome = self.attempt(steered)
        if steered.case.grads and outcome.status != "failed" and not self.subject.differentiable:
            self.without_backward.append(steered)
        self._record(tally, steered, outcome)
        for triage in self.triages:
            triage.history.append(steered)
            if self.steps % SHED_EVERY == 0:
                triage.subject.shed_memory()
        return outcome

    def _patience(self) -> contextlib.AbstractContextManager[None]:
        """Once a hang is known, no other call waits out the whole timeout."""
        if any(fault.failure.symptom == "hang" for triage in self.triages for fault in triage.faults):
            return self.triage.subject.impatient(self.subject.pace.patience)
        return contextlib.nullcontext()

    def _affordable(self, case: Case) -> bool:
        """A slow backend gets mostly small cases, and now and then as large a one as the budget bears."""
        seconds = 0.25 if case.seed % 32 else max(0.25, self.settings.search_seconds / 20)
        seconds = min(seconds, self.settings.timeout / 8)
        return self.catching_up or self.subject.spec.compiles or self.subject.pace.affordable(case, seconds)

    def _record(self, tally: Tally, step: Step, outcome: Outcome) -> None:
        timed_out = self.subject.unfinished or (outcome.failure and outcome.failure.symptom == "hang")
        if timed_out and not self.forgave_timeout:
            self.forgave_timeout = True
            self.uncounted += self.subject.timeout  # or one would use up the whole search
        if not step.property.note:
            self.features.record(step.case, outcome)
        if outcome.failure and step.property.note:
            self._note(tally, step, outcome.failure)
        elif outcome.failure:
            self.failed(tally, step, outcome.failure)
        elif outcome.status == "passed" and outcome.trial:
            tally.checked += 1
            self.peak = max(self.peak, outcome.trial.peak)
            self.coverage.add(step.case)
        else:
            count(tally.declined if outcome.status == "declined" else tally.unchecked, outcome.reason)

    def steer(self, step: Step) -> Step | str:
        steered: Step | str = step
        for triage in self.triages:
            steered = steered if isinstance(steered, str) else triage.steer(steered)
        return steered

    def was_accepted(self, outcome: Outcome) -> bool:
        return outcome.status != "declined" and not (outcome.failure and not outcome.failure.claim)

    def attempt(self, step: Step) -> Outcome:
        # Tracing is slow, so it gets ever rarer.
        return self.subject.attempt(step, trace=self.steps >= 16 and self.steps.bit_count() == 1)

    def failed(self, tally: Tally, step: Step, failure: Failure) -> None:
        seen_at = self.elapsed
        verdict = self.triage.settle(step, failure)
        if isinstance(verdict, Fault):
            tally.failed += 1
            if not verdict.seconds_to_find:
                verdict.seconds_to_find = seen_at
                self._announce(verdict)
        else:
            tally.known += 1
            if control := self.triage.passed_control:
                tally.checked += control.property is step.property
                self.features.record(control.case, Outcome("passed"))

    def _announce(self, fault: Fault) -> None:
        started = time.monotonic()
        if self.on_fault:
            self.on_fault(fault)
        self.uncounted += time.monotonic() - started

    def _note(self, tally: Tally, step: Step, failure: Failure) -> None:
        """A note's call may meet a fault like any other. Only its own claim, or a refusal of its odd input, is open."""
        remarks = remarks_on(failure)
        if not remarks:
            self.failed(tally, step, failure)
            return
        plain = reference.adapt(step.case, self.subject.spec) if failure.symptom == "error" else None
        if plain:
            outcome = self.take(Step(reference.renamed(step.property.name), plain))
            if outcome is None or not outcome.ran_cleanly:
                return
        tally.checked += 1
        tally.remark = tally.remark or "; ".join(remarks)

    def _check_witnesses(self) -> None:
        for entry in self.entries:
            chosen = by_name(self.properties, entry.property)
            case = chosen.adapt(entry.witness, self.subject.spec) if chosen and entry.witness else None
            if not (chosen and case) or not fires(entry.when, case):
                continue
            outcome = self.subject.attempt(Step(chosen, case))
            if outcome.failure:
                self.triage.settle(Step(chosen, case), outcome.failure)
            elif outcome.status == "passed":
                self.stale.add(entry.id)
            if entry.avoid:
                self.subject.restart()

    def problem(self) -> str | None:
        """Why too little was checked for a pass, though some cases passed."""
        if self.subject.unfinished:
            return (
                f"a large case ran past the timeout, and may have hung: {self.subject.unfinished[0]}. "
                "Raise the timeout, or declare the backend's largest sizes with @attncheck.backend."
            )
        self.features.explain(self._known_triggers())
        return self.features.problem()

    def summary(self) -> Run:
        subject, hits = self.subject, self.triage.hits
        return Run(
            backend=subject.target.name,
            versions=subject.description.versions,
            device=subject.description.device,
            hardware=subject.description.hardware,
            kernels=subject.kernel_names(),
            shards=[self.settings.shard],
            seconds=round(self.elapsed, 2),
            peak=round(self.peak, 4),
            properties=self.tallies,
            known=[
                Known(id=entry.id, summary=entry.summary, hits=hits[entry.id], stale=entry.id in self.stale)
                for entry in one_for_each_id(self.entries)
                if hits[entry.id] or entry.id in self.stale
            ],
            coverage=self.coverage.summary(),
            remarks=[KILLED.format(subject.killed)] if subject.killed else [],
        )


def remarks_on(failure: Failure) -> tuple[str, ...]:
    """What a note's failure says of open behaviour. It is empty if the failure is a fault."""
    if failure.symptom == "error":
        return (f"its input raises {failure.place.exception}",)
    return failure.place.claims


def count(reasons: dict[str, int], reason: str) -> None:
    reason = reason if reason in reasons or len(reasons) < MOST_REASONS else "other reasons"
    reasons[reason] = reasons.get(reason, 0) + 1
