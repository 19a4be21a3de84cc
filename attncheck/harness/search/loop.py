"""One search for one backend: its plan, and then an open search over all the selected properties."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

from attncheck.harness.data.evidence import Failure
from attncheck.harness.data.findings import Known, Reach, Run, Strength, Tally
from attncheck.harness.data.settings import Settings
from attncheck.harness.data.trigger import Trigger, fires
from attncheck.harness.faults.investigation import Fault
from attncheck.harness.faults.ledger import Entry, one_for_each_id
from attncheck.harness.faults.triage import MOST_FAULTS, Triage
from attncheck.harness.search.budget import Budget
from attncheck.harness.search.catching_up import turns_for_features, turns_for_property
from attncheck.harness.search.named_features import NamedFeatures
from attncheck.harness.search.plan import Plan
from attncheck.harness.search.schedule import Schedule, Turn
from attncheck.harness.search.steering import NoWayRound, Steering
from attncheck.harness.subject import Subject
from attncheck.harness.trial import BaseTrial, Property, Step, reference

MOST_TO_FIND_A_WAY = 3000  # turns, for a backend that declines every planned case
MOST_REASONS = 12
SHED_EVERY = 500  # steps
KILLED = "calls that met a SIGKILL, and did not when made again: {:,}. The machine may be short of memory"


class Search:
    follows_plan = True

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
        goes_far = settings.profile == "deep" or subject.device_type != "cpu"
        planner = subject.kind.planner(subject.spec, settings.workload, goes_far)
        self.plan = Plan(planner, regular, settings.seed, settings.shard, self.take)
        self.schedule = Schedule(regular, subject.spec, f"{settings.seed} {settings.shard}", settings.workload, planner)
        self.budget = Budget(settings)
        self.end = math.inf  # of the open search
        self.seconds_in_large_calls = 0.0
        self.has_every_property = all(each in properties for each in subject.kind.properties if not each.note)
        self.use_triages(Triage(subject, entries, settings.shrink_seconds))
        self.reached: set[tuple[str, str]] = set()  # parts of the space
        self.features = NamedFeatures(subject.spec, self.properties)
        self.without_backward: deque[Step] = deque(maxlen=30)  # they wanted gradients before any call had given some
        self.stale: set[str] = set()
        self.unwitnessed = list(entries)
        self.next_progress = 10.0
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
        """Search time. Start-up and saved cases are on top of it, and so is shrinking, up to a limit."""
        shrinking = min(sum(triage.seconds for triage in self.triages), 2.5 * self.settings.shrink_seconds)
        return time.monotonic() - self.started - shrinking - self.uncounted

    @property
    def out_of_time(self) -> bool:
        return self.elapsed >= self.end

    @property
    def done(self) -> bool:
        return len(self.triage.faults) >= (1 if self.stop_at_first else MOST_FAULTS)

    def run(self, first: Sequence[Step] = ()) -> None:
        for saved in first:
            if not self.done:
                self.take(saved)
        self.uncounted += self.elapsed
        self._work(map(self._check_witness, self.entries), self.budget.end_of_witnesses)
        if self.follows_plan:
            self._follow_plan()
        self.plan.obligations.is_searching = True
        self.schedule.reusable = self.plan.reusable if self.subject.spec.compiles else []
        self.end = self.budget.end_of_search(self.elapsed, self.seconds_in_large_calls)
        if self.follows_plan:
            self._catch_up(self._first_turns_of(self.properties), self.budget.end_of_core)
        self._work(map(self._take_turn, self._open_turns()), math.inf)
        # A fault that fails every case would keep each property trying.
        end = self.elapsed + self.settings.shrink_seconds if self.triage.faults else math.inf
        self._catch_up(self._last_turns(), min(end, self.budget.end_of_catching_up))

    def _follow_plan(self) -> None:
        core, budget = self.plan.core(), self.budget
        self._work(core, budget.pause_in_core)
        if not self.plan.core_is_done:
            self._catch_up(self._first_turns_of(self.properties), budget.end_of_core)
            self._work(core, budget.end_of_core)
        if reference in self.properties and not self.triage.faults:
            self._work(map(self._take_turn, self._turns_until_one_passes()), budget.end_of_core)
            self._work(self.plan.repair(), budget.end_of_core)
        end = budget.end_of_scale(self.elapsed)
        at_scale = self.plan.scale(lambda case: budget.is_in_reach(self.subject, case, end - self.elapsed))
        before = self.subject.seconds_in_calls
        self._work(at_scale, budget.limit)
        self.seconds_in_large_calls = self.subject.seconds_in_calls - before

    def _work(self, steps: Iterable[object], until: float) -> None:
        """Each item that is taken from `steps` has made one."""
        steps, ended = iter(steps), object()
        while not self.done and self.elapsed < until and next(steps, ended) is not ended:
            while self.without_backward and self.subject.differentiable and not self.done:
                self.take(self.without_backward.popleft())
            if self.progress and self.elapsed > self.next_progress:
                self.next_progress = self.elapsed + max(10.0, self.settings.search_seconds / 20)
                self.progress(f"{self.elapsed:.0f} s, {self.steps:,} cases, {len(self.triage.faults)} findings")

    def _catch_up(self, turns: Iterator[Turn | None], until: float) -> None:
        self.catching_up = True
        self._work(map(self._take_turn, turns), until)
        self.catching_up = False

    def _open_turns(self) -> Iterator[Turn | None]:
        while self.schedule.queue and not self.out_of_time:
            yield self.schedule.next()

    def _turns_until_one_passes(self) -> Iterator[Turn | None]:
        """The open search learns what a picky backend takes, and the plan then starts from that."""
        while self.plan.own and not self.plan.obligations.passed and self.schedule.taken < MOST_TO_FIND_A_WAY:
            yield self.schedule.next()

    def _first_turns_of(self, properties: Iterable[Property], harmful: bool = False) -> Iterator[Turn | None]:
        for each in properties:
            if harmful == (not each.weight):
                yield from turns_for_property(each, self.tallies[each.name], self.schedule)

    def _last_turns(self) -> Iterator[Turn | None]:
        """A property of weight 0 may harm the backend, so it comes after all else that there is time for."""
        self.features.explain(self._triggers_so_far())
        features = turns_for_features(self.features, self.schedule, lambda: bool(self.triage.faults))
        for turn in itertools.chain(features, self._first_turns_of(self.properties)):
            if self.elapsed >= self.budget.limit:
                break
            yield turn
        yield from self._first_turns_of(self.properties, harmful=True)

    def _triggers_so_far(self) -> Iterator[Trigger]:
        for triage in self.triages:
            yield from (entry.when for entry in triage.entries if entry.avoid or triage.hits[entry.id])
            yield from (trigger for fault in triage.faults for trigger in fault.triggers)

    def _take_turn(self, turn: Turn | None) -> None:
        if turn is None:
            return
        self.turn, returned = turn, self.subject.returned
        trial = self.take(turn.step, turn)
        self.turn = None
        self.schedule.learn_branches(turn, trial.results[0].branches if trial and trial.results else ())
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
            self.schedule.skip_for_time(turn)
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
        seconds = max(0.25, self.settings.search_seconds * turn.share_of_time)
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
            self.plan.obligations.record_pass(step, any(each.has_gradients for each in trial.results))
        else:
            count(tally.declined if trial.status == "declined" else tally.unchecked, trial.reason)

    def attempt(self, step: Step) -> BaseTrial:
        # Tracing is slow, so it gets ever rarer.
        trace = self.steps >= 16 and self.steps.bit_count() == 1
        return self.subject.attempt(step, trace=trace, records_branches=self.wants_branches)

    @property
    def wants_branches(self) -> bool:
        paths = self.schedule.paths
        return bool(self.turn and self.turn.is_deep_path and paths and paths.leads)

    def failed(self, tally: Tally, step: Step, failure: Failure) -> None:
        seen_at = self.elapsed
        for entry in [entry for entry in self.unwitnessed if entry.suspects(step, failure)]:
            self._check_witness(entry)
        verdict = self.triage.settle(step, failure)
        if isinstance(verdict.culprit, Fault):
            tally.failed += 1
            if control := verdict.passed_control:
                self.plan.obligations.record_pass(control, self.subject.differentiable)
            if not verdict.culprit.seconds_to_find:
                verdict.culprit.seconds_to_find = seen_at
                self._announce(verdict.culprit)
            return
        tally.known += 1
        if control := verdict.passed_control:
            tally.checked += control.property is step.property
            self.features.record_pass(control.case)
            self.plan.obligations.record_pass(control, self.subject.differentiable)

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

    def _check_witness(self, entry: Entry) -> None:
        self.unwitnessed = [each for each in self.unwitnessed if each is not entry]
        step = entry.witness_step(self.properties, self.subject.spec)
        if step is None or not fires(entry.when, step.case):
            return
        trial = self.subject.attempt(step)
        if trial.failure:
            self.triage.settle(step, trial.failure)
        elif trial.status == "passed":
            self.stale.add(entry.id)
            self.triage.retire_if_only_read(entry)
        if entry.avoid:
            self.subject.restart()

    def _strength(self) -> Strength:
        limit = self.settings.time_limit or (None if self.has_every_property else "a choice of properties")
        return self.plan.obligations.strength(self.plan.is_repaired, limit)

    def problem(self) -> str | None:
        """Why too little was checked for a pass, though some cases passed."""
        if self.subject.unfinished:
            return (
                f"a large case ran past the timeout, and may have hung: {self.subject.unfinished[0]}. "
                "Raise the timeout, or declare the backend's largest sizes with @attncheck.backend."
            )
        self.features.explain(self._triggers_so_far())
        problem = self.features.problem(was_cut_short=self.elapsed >= self.budget.limit)
        if problem or not self.follows_plan:
            return problem
        return self.plan.obligations.declined_too_much() or (
            self._strength().shortfall() if self.plan.shard_count == 1 else None
        )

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
                Known(
                    id=entry.id,
                    summary=entry.summary,
                    hits=hits[entry.id],
                    stale=entry.id in self.stale,
                    from_source=entry.from_source,
                )
                for entry in one_for_each_id(self.entries)
                if hits[entry.id] or entry.id in self.stale
            ],
            coverage=self._coverage(),
            strength=self._strength(),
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
