"""The plan: few calls on fewer shapes, that meet the obligations. The clock has no say in what they are.

Each public generator yields after every step, so that the search can stop it in between.
"""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple

from attncheck.harness.choices import Draw
from attncheck.harness.data.case import BaseCase
from attncheck.harness.data.findings import Outcome
from attncheck.harness.planner import Obligation, Planner
from attncheck.harness.search.covering import Covering, Shape, drawn, meets
from attncheck.harness.search.declines import GIVEN_UP, GIVEN_UP_AT_SCALE, Declines
from attncheck.harness.search.obligations import CHEAP, Obligations
from attncheck.harness.sweep import Dealt
from attncheck.harness.trial import BaseTrial, Property, Step, reference

DRAWS = 30  # for the calls on one shape
REPAIR_TRIES = 10  # for an obligation that its planned case did not meet
MOST_KNOWN = 2  # of those that may meet a known finding


class FirstCall(NamedTuple):
    case: BaseCase | None  # to go on with; it lacks what was declined, or is known to fail
    calls: int
    outcome: Outcome  # of the obligations that it was made for, if it left them unmet


class Plan:
    def __init__(
        self,
        planner: Planner,
        properties: Sequence[Property],
        seed: int,
        shard: str,
        take: Callable[[Step], BaseTrial | None],
    ) -> None:
        self.planner, self.spec, self.properties, self.seed, self.take = planner, planner.spec, properties, seed, take
        self.shard_index, self.shard_count = map(int, shard.split("/"))
        self.obligations = Obligations(planner)
        self.own: list[Obligation] = []  # the core ones that fall to this shard
        self.reusable: list[BaseCase] = []  # cheap cases that the backend has taken, one for each shape
        self.core_is_done = self.is_repaired = False
        self._declines = Declines(planner)
        self._uses: Counter[Property] = Counter()
        self._dealt: Dealt = Counter()

    def core(self) -> Iterator[None]:
        if any(each.keeps_shape for each in self.properties):
            for shape in self._own_shapes(Covering(self.planner, self.planner.core, f"{self.seed} core").shapes()):
                self.own += shape.meets
                yield from self._calls_on(shape)
        yield from self._steps_of_their_own()
        self.core_is_done = True

    def _own_shapes(self, shapes: Iterator[Shape]) -> Iterator[Shape]:
        for shape in shapes:
            if shape.case is None:
                self.obligations[shape.meets[0]] = shape.meets[0].if_no_case
            elif self._is_own(shape.number):
                yield shape

    def _is_own(self, number: int) -> bool:
        return number % self.shard_count == self.shard_index - 1

    def _calls_on(self, shape: Shape) -> Iterator[None]:
        rng = random.Random(f"{self.seed} shape {shape.number}")
        case, calls, _ = yield from self._first_call(shape, GIVEN_UP)
        if case is None:
            return
        self.reusable += [case] if case.kind.cost(case) <= CHEAP else []
        for _ in range(DRAWS):
            if calls >= self.planner.core.calls:
                return
            if step := drawn(self._draw_step_on, case, rng=rng, dealt=self._dealt):
                trial = self.take(step)
                calls += max(1, len(trial.calls) if trial else 0)
                yield

    def _draw_step_on(self, draw: Draw, used: BaseCase) -> Step | None:
        return self._step_on(self.planner.draw_values(draw, used), used)

    def _first_call(self, shape: Shape, given_up: Sequence[int]) -> Generator[None, None, FirstCall]:
        assert shape.case
        outcome: Outcome | None = None
        for case in self._declines.lighter(shape.case, given_up):
            step, passes = self._first_step(case), self.obligations.passes
            if step is None:
                continue
            trial = self.take(step)
            yield
            outcome = outcome or (_outcome_of(step, trial) if case == shape.case else "declined")
            if trial is None or outcome == "out of reach":
                break
            has_a_result = any(each.status == "ok" for each in trial.results)  # if only without gradients
            was_taken = trial.status != "declined" or has_a_result
            self._declines.learn(case, was_taken)
            if self.obligations.passes > passes:
                return FirstCall(self.obligations.passed[-1], len(trial.calls), outcome)
            if was_taken:
                return FirstCall(None if trial.failure else trial.case, len(trial.calls), outcome)
        return FirstCall(None, 0, outcome or "open")

    def _first_step(self, case: BaseCase) -> Step | None:
        """The case as it was drawn, if a selected property takes it so."""
        if reference in self.properties and reference.adapt(case, self.spec) == case:
            return Step(reference, case)
        return self._step_on(case, case, must_judge=True)

    def _step_on(self, case: BaseCase, like: BaseCase, must_judge: bool = False) -> Step | None:
        """Under the least used property that leaves it the shape of `like`."""
        shape = like.kind.compiled_for(like)
        for chosen in sorted(
            self.properties, key=lambda each: (self._uses[each] + 1) / each.weight if each.weight else 0
        ):
            if not chosen.keeps_shape or not chosen.may_take(case) or (must_judge and not chosen.judges_its_case(case)):
                continue
            adapted = chosen.adapt(_varied(case, chosen, self._uses[chosen]), self.spec)
            if adapted and adapted.kind.compiled_for(adapted) == shape:
                self._uses[chosen] += 1
                return Step(chosen, adapted)
        return None

    def _steps_of_their_own(self) -> Iterator[None]:
        """For the properties that choose their own sizes."""
        wanted = [(chosen, count) for chosen in self.properties for count in range(chosen.planned)]
        for number, (chosen, count) in enumerate(wanted):
            rng = random.Random(f"{self.seed} {chosen.name}")  # so that its steps share shapes where they can
            for attempt in range(REPAIR_TRIES if self._is_own(number) else 0):
                like = rng.choice(self.reusable) if self.reusable and attempt % 2 else None
                step = drawn(self._draw_own_step, chosen, count, like, rng=rng)
                trial = self.take(step) if step else None
                yield
                if trial and trial.status != "declined" and trial.results:
                    break

    def _draw_own_step(self, draw: Draw, chosen: Property, count: int, like: BaseCase | None) -> Step | None:
        wanted = list(chosen.uses)
        if available := [name for name in chosen.any_of if name not in self.spec.missing]:
            wanted.append(available[count % len(available)])
        case = self.planner.draw_plainly(draw, dict.fromkeys(wanted, True), like)
        adapted = chosen.adapt(_in_turn(case, chosen, count), self.spec)
        return Step(chosen, adapted) if adapted else None

    def repair(self) -> Iterator[None]:
        """Gives each obligation that is still open some cases of its own, which meet it or show why none does."""
        for obligation in sorted(self.own, key=lambda each: len(each.needs)):
            if self.obligations[obligation] != "open":
                continue
            if excuse := self.obligations.excuse_for(obligation):
                self.obligations[obligation] = excuse
                continue
            outcomes: Counter[Outcome] = Counter()
            for step in self._steps_for(obligation):
                outcomes[_outcome_of(step, self.take(step))] += 1
                yield
                if self.obligations[obligation] != "open" or outcomes["known"] == MOST_KNOWN:
                    break
            if outcomes["known"] or outcomes["declined"] > outcomes["open"]:
                self.obligations[obligation] = "known" if outcomes["known"] else "declined"
        self.is_repaired = self.core_is_done

    def _steps_for(self, obligation: Obligation) -> Iterator[Step]:
        """By turns plain cases, and ones like those that have passed."""
        rng, count = random.Random(f"{self.seed} {obligation.name}"), 0
        cheap = [case for case in self.obligations.passed if case.kind.cost(case) <= CHEAP]
        for attempt in range(4 * REPAIR_TRIES):
            like = rng.choice(cheap) if cheap and attempt % 2 else None
            case = drawn(self.planner.draw_plainly, dict(obligation.needs), like, rng=rng)
            step = self._first_step(case) if case else None
            if step and meets(self.planner, step.case, [obligation]):
                yield step
                count += 1
            if count == REPAIR_TRIES:
                return

    def scale(self, is_in_reach: Callable[[BaseCase], bool]) -> Iterator[None]:
        """From the smallest up, so that the backend's pace at one size tells whether the next is in reach."""
        region = self.planner.scale
        if region is None or reference not in self.properties:
            return
        shapes = list(self._own_shapes(Covering(self.planner, region, f"{self.seed} scale").shapes()))
        for shape in sorted(shapes, key=lambda shape: self.spec.kind.effort(shape.case)):
            assert shape.case
            first = FirstCall(None, 0, "out of reach")
            if is_in_reach(shape.case):
                first = yield from self._first_call(shape, GIVEN_UP_AT_SCALE)
            for each in shape.meets:
                self.obligations[each] = first.outcome
            rng = random.Random(f"{self.seed} scale {shape.number}")
            if second := first.case and drawn(self.planner.draw_values_at_scale, first.case, rng=rng):
                self.take(Step(reference, second))
                yield


def _varied(case: BaseCase, chosen: Property, count: int) -> BaseCase:
    """The fields that only this property reads take their values in turn."""
    for name in chosen.varies:
        values = [*case.kind.feature_of[name].values, case.plain()[name]]
        case = case.edit(**{name: values[count % len(values)]})
    return case


def _in_turn(case: BaseCase, chosen: Property, count: int) -> BaseCase:
    """So do the options that only such a property switches on, from the last, which is the most unusual."""
    for feature in case.kind.features:
        if feature.on_request and feature.keywords and feature.field in chosen.uses:
            case = case.edit(**{feature.field: list(feature.values)[-1 - count % len(feature.values)]})
    return _varied(case, chosen, count)


def _outcome_of(step: Step, trial: BaseTrial | None) -> Outcome:
    """If the step has not met what it was made for."""
    if trial is None or trial.case != step.case or trial.failure:  # it was steered round a known finding, or met one
        return "known"
    if any(each.lacked_memory or each.status == "unfinished" for each in trial.results):
        return "out of reach"
    return "declined" if trial.status == "declined" else "open"
