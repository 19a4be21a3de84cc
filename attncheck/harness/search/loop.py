"""One search for one backend: all the selected properties, interleaved under one budget."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from attncheck.harness.data.evidence import Failure
from attncheck.harness.data.findings import Known, Reach, Run, Tally
from attncheck.harness.data.settings import Settings
from attncheck.harness.data.trigger import Trigger, fires
from attncheck.harness.faults.investigation import Fault
from attncheck.harness.faults.ledger import Entry, one_for_each_id
from attncheck.harness.faults.triage import MOST_FAULTS, Triage
from attncheck.harness.search.named_features import NamedFeatures
from attncheck.harness.search.schedule import Schedule, Turn
from attncheck.harness.search.steering import NoWayRound, Steering
from attncheck.harness.subject import Subject
from attncheck.harness.trial import BaseTrial, Property, Step, reference

CATCH_UP_TRIES = 40  # for a property that has no checked case when time is up
MOST_FRUITLESS = 3  # of those in a row that draw no case for it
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
        regular = [each for each in self.properties if each.weight]
        self.schedule = Schedule(regular, subject.spec, f"{settings.seed} {settings.shard}", settings.workload)
        self.use_triages(Triage(subject, entries, settings.shrink_seconds))
        self.reached: set[tuple[str, str]] = set()  # parts of the space
        self.features = NamedFeatures(subject.spec, self.properties)
        self.without_backward: deque[Step] = deque(maxlen=30)  # they wanted gradients before any call had given some
        self.stale: set[str] = set()
        self.peak, self.steps = 0.0, 0
        self.started = time.monotonic()
        self.uncounted = 0.0  # seconds
        self.forgave_timeout = False
        self.catching_up = False
        self.turn: Turn | None = None  # the one being taken

    def use_triages(self, *triages: Triage) -> None:
        """The first one's faults are the search's own."""
        self.triage, self.triages = triages[0], triages
        self.steerings = [Steering(triage) for triage in triages]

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
        for turn in self._turns():
            if turn:
                self._take_turn(turn)
            while self.without_backward and self.subject.differentiable and not self.done:
                self.take(self.without_backward.popleft())
            if self.progress and self.elapsed > next_progress:
                next_progress = self.elapsed + max(10.0, self.settings.search_seconds / 20)
                self.progress(f"{self.elapsed:.0f} s, {self.steps:,} cases, {len(self.triage.faults)} findings")

    def _turns(self) -> Iterator[Turn | None]:
        while self.schedule.queue and not self.out_of_time and not self.done:
            yield self.schedule.next()
        self.catching_up = True
        started = self.elapsed
        for turn in self._catch_up():
            if self.done or (self.triage.faults and self.elapsed > started + self.settings.shrink_seconds):
                return
            yield turn

    def _catch_up(self) -> Iterator[Turn | None]:
        """However slow the backend, every property and feature gets a case. Weight 0 may harm it, and comes last."""
        for each in self.properties:
            if each.weight:
                yield from self._first_case_for(each)
        yield from self._first_cases_for_features()
        for each in self.properties:
            if not each.weight:
                yield from self._first_case_for(each)

    def _first_case_for(self, chosen: Property) -> Iterator[Turn | None]:
        tally, fruitless = self.tallies[chosen.name], 0
        for _ in range(CATCH_UP_TRIES):
            if tally.checked or tally.failed or tally.known > 4:
                return
            turn = self.schedule.small_turn(chosen)
            fruitless = 0 if turn else fruitless + 1
            if fruitless == MOST_FRUITLESS:
                break
            yield turn
        if not tally.model_dump(include=COUNTS, exclude_defaults=True):
            tally.unsupported = "no case inside the backend's limits fits it"

    def _first_cases_for_features(self) -> Iterator[Turn | None]:
        self.features.explain(self._triggers_so_far())
        for feature in list(self.features.unproven):
            most_calls = feature.calls_taken + FEATURE_CALLS
            for draw in range(FEATURE_DRAWS):
                if feature.passed or feature.calls_taken >= most_calls or self.triage.faults:
                    break
                chosen = feature.checked_by[draw % len(feature.checked_by)]
                turn = self.schedule.small_turn(chosen, feature.used_when)
                if turn is None and not feature.tries:
                    feature.has_no_case = True
                    break
                yield turn

    def _triggers_so_far(self) -> Iterator[Trigger]:
        for triage in self.triages:
            yield from (entry.when for entry in triage.entries if entry.avoid or triage.hits[entry.id])
            yield from (trigger for fault in triage.faults for trigger in fault.triggers)

    def _take_turn(self, turn: Turn) -> None:
        self.turn, returned = turn, self.subject.returned
        trial = self.take(turn.step, turn)
        if trial is None or not turn.teaches:
            return
        broke = trial.failure is not None and trial.failure.claim is None
        self.schedule.learn(turn, trial.status != "declined" and not broke and self.subject.returned > returned)
        for steering in self.steerings:
            steering.learn(turn.step._replace(case=trial.case), failed=trial.failure is not None)

    def take(self, step: Step, turn: Turn | None = None) -> BaseTrial | None:
        """None if the step was not run. Without a turn it is not the schedule's, and runs whatever it costs."""
        tally = self.tallies.setdefault(step.property.name, Tally())
        try:
            for steering in self.steerings:
                step = steering.steer(step, turn is None or turn.explores_known_findings)
        except NoWayRound as reason:
            count(tally.unchecked, str(reason))
            return None
        if turn and not self._affordable(step, turn):
            count(tally.unchecked, "too large for this backend's pace")
            return None
        self.steps += 1
        with self._patience():
            trial = self.attempt(step)
        if step.case.grads and trial.status != "failed" and not self.subject.differentiable:
            self.without_backward.append(step)
        self._record(tally, step, trial)
        for triage in self.triages:
            triage.history.append(step)
            if self.steps % SHED_EVERY == 0:
                triage.subject.shed_memory()
        return trial

    def _patience(self) -> contextlib.AbstractContextManager[None]:
        """Once a hang is known, no other call waits out the whole timeout."""
        if any(fault.failure.symptom == "hang" for triage in self.triages for fault in triage.faults):
            return self.triage.subject.impatient(self.subject.pace.patience)
        return contextlib.nullcontext()

    def _affordable(self, step: Step, turn: Turn) -> bool:
        """A slow backend gets mostly small cases, and now and then as large a one as the budget bears."""
        if turn.teaches or self.catching_up:
            return True
        seconds = max(0.25, self.settings.search_seconds / 20) if turn.may_take_long else 0.25
        return self.subject.pace.affordable(step.case, min(seconds, self.settings.timeout / 8))

    def _record(self, tally: Tally, step: Step, trial: BaseTrial) -> None:
        timed_out = self.subject.unfinished or (trial.failure and trial.failure.symptom == "hang")
        if timed_out and not self.forgave_timeout:
            self.forgave_timeout = True
            self.uncounted += self.subject.timeout  # or one would use up the whole search
        if not step.property.note:
            self.features.record(trial)
        if trial.failure and step.property.note:
            self._note(tally, step, trial.failure)
        elif trial.failure:
            self.failed(tally, step, trial.failure)
        elif trial.status == "passed":
            tally.checked += 1
            self.peak = max(self.peak, trial.peak)
            self.reached.update(self.subject.kind.parts_of(step.case))
        else:
            count(tally.declined if trial.status == "declined" else tally.unchecked, trial.reason)

    def attempt(self, step: Step) -> BaseTrial:
        # Tracing is slow, so it gets ever rarer.
        return self.subject.attempt(step, trace=self.steps >= 16 and self.steps.bit_count() == 1)

    def failed(self, tally: Tally, step: Step, failure: Failure) -> None:
        seen_at = self.elapsed
        verdict = self.triage.settle(step, failure)
        if isinstance(verdict.culprit, Fault):
            tally.failed += 1
            if not verdict.culprit.seconds_to_find:
                verdict.culprit.seconds_to_find = seen_at
                self._announce(verdict.culprit)
            return
        tally.known += 1
        if control := verdict.passed_control:
            tally.checked += control.property is step.property
            self.features.record_pass(control.case)

    def _announce(self, fault: Fault) -> None:
        started = time.monotonic()
        if self.on_fault:
            self.on_fault(fault)
        self.uncounted += time.monotonic() - started

    def _note(self, tally: Tally, step: Step, failure: Failure) -> None:
        """A note's call may meet a fault like any other."""
        if remarks := remarks_on(step, failure, self.subject, self.take):
            tally.checked += 1
            tally.remark = tally.remark or "; ".join(remarks)
        elif failure.symptom != "error":  # an error was met again on the plain call, and is settled
            self.failed(tally, step, failure)

    def _check_witnesses(self) -> None:
        for entry in self.entries:
            step = entry.witness_step(self.properties, self.subject.spec)
            if step is None or not fires(entry.when, step.case):
                continue
            trial = self.subject.attempt(step)
            if trial.failure:
                self.triage.settle(step, trial.failure)
            elif trial.status == "passed":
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
        self.features.explain(self._triggers_so_far())
        return self.features.problem()

    def summary(self) -> Run:
        subject, hits = self.subject, self.triage.hits
        return Run(
            backend=subject.name,
            versions=subject.versions,
            device=subject.device,
            hardware=subject.hardware,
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
            coverage=self._coverage(),
            remarks=self.features.remarks() + ([KILLED.format(subject.killed)] if subject.killed else []),
        )

    def _coverage(self) -> dict[str, Reach]:
        coverage: dict[str, Reach] = {}
        for dimension, label in self.subject.kind.possible_parts(self.subject.spec):
            reach = coverage.setdefault(dimension, Reach(reached=[], missed=[]))
            if (dimension, label) in self.reached:
                reach.reached.append(label)
            else:
                reach.missed.append(label)
        return coverage


def remarks_on(
    step: Step, failure: Failure, subject: Subject, attempt: Callable[[Step], BaseTrial | None]
) -> tuple[str, ...]:
    """What a note's failure says of open behaviour: its own claim, or a refusal of its odd input. Empty for a fault."""
    if failure.symptom != "error":
        return failure.place.claims
    if plain := reference.adapt(step.case, subject.spec):
        trial = attempt(Step(reference.renamed(step.property.name), plain))
        if trial is None or not trial.ran_cleanly:
            return ()
    return (f"its input raises {failure.place.exception}",)


def count(reasons: dict[str, int], reason: str) -> None:
    reason = reason if reason in reasons or len(reasons) < MOST_REASONS else "other reasons"
    reasons[reason] = reasons.get(reason, 0) + 1
