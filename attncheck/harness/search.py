"""One search for one backend: all the selected properties, interleaved under one budget."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence

from attncheck.harness.case import Case
from attncheck.harness.evidence import Failure
from attncheck.harness.faults.investigation import Fault
from attncheck.harness.faults.ledger import Entry
from attncheck.harness.faults.triage import MOST_FAULTS, Triage
from attncheck.harness.faults.trigger import fires
from attncheck.harness.findings import Known, Run, Tally
from attncheck.harness.generation.coverage import Coverage
from attncheck.harness.generation.schedule import Schedule
from attncheck.harness.settings import Settings
from attncheck.harness.subject import Outcome, Step, Subject
from attncheck.harness.trial import Property, by_name

CATCH_UP_TRIES = 40  # for a property that has no checked case when time is up
MOST_REASONS = 12
SHED_EVERY = 500  # steps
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
        self.stale: set[str] = set()
        self.peak, self.steps = 0.0, 0
        self.started = time.monotonic()
        self.uncounted = 0.0  # seconds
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
        # However slow the backend, every property gets a case. Those of weight 0 may harm it, and come last.
        self.catching_up = True
        for each in sorted(self.properties, key=lambda each: not each.weight):
            tally = self.tallies[each.name]
            for _ in range(CATCH_UP_TRIES):
                if not (tally.checked or tally.failed or tally.known > 4 or self.done):
                    yield self.schedule.next(each)
            if not (self.done or tally.model_dump(include=COUNTS, exclude_defaults=True)):
                tally.unsupported = "no case inside the backend's limits fits it"

    def take(self, step: Step) -> Outcome | None:
        tally = self.tallies.setdefault(step.property.name, Tally())
        steered = self.steer(step)
        if isinstance(steered, str) or not self._affordable(steered.case):
            _count(tally.unchecked, steered if isinstance(steered, str) else "too large for this backend's pace")
            return None
        self.steps += 1
        outcome = self.attempt(steered)
        self._record(tally, steered, outcome)
        self.triage.history.append(steered)
        if self.steps % SHED_EVERY == 0:
            for triage in self.triages:
                triage.subject.runner.shed_memory()
        return outcome

    def _affordable(self, case: Case) -> bool:
        """A slow backend gets mostly small cases, and now and then as large a one as the budget bears."""
        seconds = 0.25 if case.seed % 32 else max(0.25, self.settings.search_seconds / 20)
        seconds = min(seconds, self.settings.timeout / 8)
        return self.catching_up or self.subject.spec.compiles or self.subject.pace.affordable(case, seconds)

    def _record(self, tally: Tally, step: Step, outcome: Outcome) -> None:
        if outcome.failure and outcome.failure.symptom == "hang" and not self.triage.faults:
            self.uncounted += self.subject.timeout  # or one hang would use up the whole search
        if outcome.failure and step.property.note:
            self._note(tally, step, outcome.failure)
        elif outcome.failure:
            self.failed(tally, step, outcome.failure)
        elif outcome.status == "passed" and outcome.trial:
            tally.checked += 1
            self.peak = max(self.peak, outcome.trial.peak)
            self.coverage.add(step.case)
        else:
            _count(tally.declined if outcome.status == "declined" else tally.unchecked, outcome.reason)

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
            tally.checked += self.triage.last_control_passed is step.property

    def _announce(self, fault: Fault) -> None:
        started = time.monotonic()
        if self.on_fault:
            self.on_fault(fault)
        self.uncounted += time.monotonic() - started

    def _note(self, tally: Tally, step: Step, failure: Failure) -> None:
        if is_remark(step, failure):
            tally.checked += 1
            tally.remark = tally.remark or failure.message.partition(": ")[0]
        else:
            _count(tally.unchecked, "the case breaks another property")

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
                for entry in self.entries
                if hits[entry.id] or entry.id in self.stale
            ],
            coverage=self.coverage.summary(),
        )


def is_remark(step: Step, failure: Failure) -> bool:
    """Whether a note's failure is the note's own, and not some fault that its case happened to meet."""
    return bool(failure.claim and failure.claim.says) or (not step.property.weight and len(failure.calls) > 1)


def _count(reasons: dict[str, int], reason: str) -> None:
    reason = reason if reason in reasons or len(reasons) < MOST_REASONS else "other reasons"
    reasons[reason] = reasons.get(reason, 0) + 1
