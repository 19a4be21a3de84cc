"""The sequence of steps: which property is next, on which case.

Each turn has a random generator of its own, and what is learnt comes only from turns that are never skipped for
time. So the sequence follows from the seed and the backend's answers, however slow the machine is.
"""

from __future__ import annotations

import heapq
import random
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from hypothesis import strategies as st

from attncheck.harness.choices import Draw, chance, one_of, weighted
from attncheck.harness.data.call import Branch
from attncheck.harness.data.case import BaseCase
from attncheck.harness.data.spec import BaseSpec
from attncheck.harness.data.trigger import Trigger, fires
from attncheck.harness.data.workload import Workload
from attncheck.harness.planner import Planner
from attncheck.harness.search.covering import drawn
from attncheck.harness.search.deep_paths import DeepPaths
from attncheck.harness.sweep import Choices, draw_from
from attncheck.harness.trial import Property, Step, reference
from attncheck.harness.worker.pace import growth, work_of, work_up_to_twice

FIRST_SMALL = 60  # turns, in which every property meets a small case
PATH_EVERY = 2  # turns, one is for a deep path
SMALL, ANY_COST = 1500, 1e9
LONG, VERY_LONG = 1 / 20, 1 / 4  # shares of the time
DRAWS = 30  # for one turn, before its property is passed over this time
PICKY = 0.6  # a backend that refuses more than this share gets cases like those that it took
KEPT_CHOICES = 0.85  # the share that a case takes over from an accepted one


class Turn(NamedTuple):
    step: Step
    explores_known_findings: bool = False  # another fault may lie behind a known finding
    share_of_time: float = 0.0  # of the whole search, that it may take on a slow backend
    choices: Choices | None = None
    follows_accepted: bool = False  # its case is a small change to one that the backend took, or is likely to take
    teaches: bool = False  # it is small enough to run on any machine, so later turns may depend on how it went
    is_deep_path: bool = False


def cases_for(
    draw: Draw, chosen: Property, spec: BaseSpec, needs: Trigger, largest: float, workload: Workload | None
) -> BaseCase | None:
    """A case for a property, on which `needs` holds; or None if this draw gave none."""
    kind = spec.kind
    wanted = [*chosen.uses, *(name for name in needs if name in kind.feature_of)]
    if available := [name for name in chosen.any_of if name not in spec.missing]:
        wanted.append(draw(one_of(f"{chosen.name} on", available)))
    fixed = chosen.fixes | {name: values[0] for name, values in needs.items() if isinstance(values, list)}
    for name in chosen.varies:
        fixed[name] = draw(weighted(name, {kind.case_type.plain()[name]: 1, **kind.feature_of[name].values}))
    case: BaseCase = kind.draw_case(draw, spec, wanted, fixed, largest)
    if workload:
        case = kind.focus(draw, workload, case)
    adapted = chosen.adapt(case, spec)
    return adapted if adapted and fires(needs, adapted) else None


@st.composite
def _turns(draw: Draw, *arguments: Any) -> tuple[BaseCase | None, bool, bool]:
    return cases_for(draw, *arguments), draw(chance("explores", 1 / 4)), draw(chance("takes long", 1 / 32))


class Schedule:
    def __init__(
        self,
        properties: Sequence[Property],
        spec: BaseSpec,
        seed: str,
        workload: Workload | None = None,
        planner: Planner | None = None,
    ) -> None:
        self.spec, self.seed, self.workload, self.planner = spec, seed, workload, planner
        self.reusable: Sequence[BaseCase] = ()  # if there are any, the turns keep to their shapes
        self.paths = DeepPaths(planner, seed) if planner and planner.paths and reference in properties else None
        self.queue = [(0.0, index, each) for index, each in enumerate(properties)]
        self.taken = 0
        self._fruitless: Counter[Property] = Counter()  # turns in a row that gave no case
        self._small_taken: Counter[str] = Counter()
        self._strategies: dict[Any, st.SearchStrategy[Any]] = {}

        self._accepted: deque[Choices] = deque(maxlen=64)
        self._refusal_rate = 0.0
        ordinary = spec.kind.fit(spec.kind.ordinary_case(), spec)
        self._teaching_work = work_up_to_twice(ordinary)

    def next(self) -> Turn | None:
        """Properties take turns in proportion to their weights."""
        self.taken += 1
        if self.paths and not self.reusable and self.taken > FIRST_SMALL and self.taken % PATH_EVERY == 0:
            return self._deep_path(self.paths)
        due, index, chosen = heapq.heappop(self.queue)
        if self.reusable:
            turn = self._on_a_used_shape(str(self.taken), chosen)
        else:
            turn = self._turn(str(self.taken), chosen, {}, is_small=self.taken <= FIRST_SMALL)
        self._fruitless[chosen] = 0 if turn else self._fruitless[chosen] + 1
        # One that the limits leave no case costs many draws each time, so it comes ever more seldom.
        heapq.heappush(self.queue, (due + 2.0 ** min(self._fruitless[chosen], 30) / chosen.weight, index, chosen))
        return turn

    def small_turn(self, chosen: Property, needs: Trigger | None = None) -> Turn | None:
        """One out of order, for a property or a feature that has had no case."""
        purpose = f"{chosen.name} {needs}"
        self._small_taken[purpose] += 1
        return self._turn(f"{purpose} {self._small_taken[purpose]}", chosen, needs or {}, is_small=True)

    def learn(self, turn: Turn, accepted: bool) -> None:
        """Whether the backend took the case of a turn that teaches."""
        if not turn.follows_accepted:
            self._refusal_rate += 0.1 * ((not accepted) - self._refusal_rate)
        if accepted and self._refusal_rate > PICKY and not self._accepted:  # it may take nothing smaller
            self._teaching_work = tuple(map(max, self._teaching_work, work_of(turn.step.case)))
        if accepted and turn.choices:
            self._accepted.append(turn.choices)

    def learn_branches(self, turn: Turn, branches: Sequence[Branch]) -> None:
        if self.paths and turn.is_deep_path:
            self.paths.learn(branches)

    def skip_for_time(self, turn: Turn) -> None:
        if self.paths and turn.is_deep_path:
            self.paths.skip_for_time()

    def _deep_path(self, paths: DeepPaths) -> Turn | None:
        """To skip one would end the following of leads, so while that lasts it may take long."""
        case = paths.next()
        return (
            Turn(Step(reference, case), share_of_time=VERY_LONG * bool(paths.leads), is_deep_path=True)
            if case
            else None
        )

    def _turn(self, name: str, chosen: Property, needs: Trigger, is_small: bool) -> Turn | None:
        rng = random.Random(f"{self.seed} {name}")
        for _ in range(DRAWS):
            like = self._choices_to_follow(rng)
            strategy = self._strategy(chosen, needs, is_small and not like)  # a picky backend may take no small case
            (case, explores, is_long), choices = draw_from(strategy, rng, like)
            if case:
                return Turn(Step(chosen, case), explores, LONG * is_long, choices, bool(like), self._teaches(case))
        return None

    def _on_a_used_shape(self, name: str, chosen: Property) -> Turn | None:
        rng, compiled_for = random.Random(f"{self.seed} {name}"), self.spec.kind.compiled_for
        takers = [case for case in self.reusable if chosen.may_take(case)] if chosen.keeps_shape else []
        for used in rng.sample(takers, len(takers)):
            case = drawn(self._draw_other_values, chosen, used, rng=rng)
            if case and compiled_for(case) == compiled_for(used):
                return Turn(Step(chosen, case))
        return None

    def _draw_other_values(self, draw: Draw, chosen: Property, used: BaseCase) -> BaseCase | None:
        assert self.planner
        return chosen.adapt(self.planner.draw_values(draw, used), self.spec)

    def _strategy(self, chosen: Property, needs: Trigger, is_small: bool) -> st.SearchStrategy[Any]:
        key = (chosen, repr(needs), is_small)
        if key not in self._strategies:
            largest, workload = (SMALL, None) if is_small else (ANY_COST, self.workload)
            self._strategies[key] = _turns(chosen, self.spec, needs, largest, workload)
        return self._strategies[key]

    def _choices_to_follow(self, rng: random.Random) -> Choices:
        """None, unless the backend refuses most cases."""
        if rng.random() >= min(0.9, 2.5 * (self._refusal_rate - PICKY)):
            return {}
        if not self._accepted:
            return {label: rng.choice(indices) for label, indices in self.spec.kind.usual_choices(self.spec).items()}
        return {label: choice for label, choice in rng.choice(self._accepted).items() if rng.random() < KEPT_CHOICES}

    def _teaches(self, case: BaseCase) -> bool:
        return not self._accepted or growth(self._teaching_work, work_of(case)) == 1
