"""The sequence of steps that a seed fixes: which property is next, on which case."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import NamedTuple

from attncheck.harness.data.spec import BaseSpec
from attncheck.harness.data.trigger import Trigger, fires
from attncheck.harness.data.workload import Workload
from attncheck.harness.sweep import Sweep
from attncheck.harness.trial import Property, Step

HYPOTHESIS_EVERY = 32  # steps; its draws cost several times the sweep's, and spread less
HYPOTHESIS_FROM = 1000  # steps; importing it costs as much as a hundred
FIRST_CHEAP = 60  # steps, in which every property meets a small case
SMALL = 1500  # a cost
DRAWS = 60  # for one step, before its property is passed over this time


class Turn(NamedTuple):
    step: Step
    explores_known_faults: bool
    may_take_long: bool
    follows_accepted: bool
    teaches: bool = True


class Schedule:
    def __init__(
        self, properties: Sequence[Property], spec: BaseSpec, seed: str, workload: Workload | None = None
    ) -> None:
        self.spec, self.workload, self.sweep = spec, workload, Sweep(seed, spec.kind.usual_choices)
        self.queue = [(0.0, index, each) for index, each in enumerate(properties)]
        self.drawn_cases = self._batches(lambda seed: self._from_hypothesis(seed))
        self.drawn_lives = self._batches(_lives)
        self.taken = 0

    def small_turn(self, chosen: Property, needs: Trigger | None = None) -> Turn | None:
        return self.next(chosen, needs)

    def next(self, only: Property | None = None, needs: Trigger | None = None) -> Turn | None:
        """Properties take turns in proportion to their weights. `only` asks for a small case for one."""
        self.taken += 1
        chosen, kind, needs = only or self._next_property(), self.spec.kind, needs or {}
        small = only or self.taken <= FIRST_CHEAP
        for draw in range(DRAWS):
            self.sweep.begin()
            largest = SMALL if small and not self.sweep.parent else 1e9  # a picky backend may take no small case
            if draw == 0 and not only and self.taken > HYPOTHESIS_FROM and self.taken % HYPOTHESIS_EVERY == 0:
                case = next(self.drawn_cases)
            else:
                choices = [name for name in chosen.any_of if name not in self.spec.missing]
                wanted = (*chosen.uses, *([self.sweep.rng.choice(choices)] if choices else []))
                wanted += tuple(name for name in needs if name in kind.feature_of)
                case = kind.draw_case(self.sweep, self.spec, wanted, largest)
            case = case.edit(**{name: each[0] for name, each in needs.items() if isinstance(each, list)})
            if self.workload and not small:
                case = kind.focus(self.workload, case, self.sweep)
            if "steps" in chosen.uses:
                case = case.edit(steps=next(self.drawn_lives))
            adapted = chosen.adapt(case, self.spec)
            if adapted and fires(needs, adapted):
                return Turn(Step(chosen, adapted), not case.seed % 4, not case.seed % 32, bool(self.sweep.parent))
        return None

    def learn(self, turn: Turn, accepted: bool) -> None:
        """Whether the backend took the latest step's case."""
        self.sweep.end(accepted)

    def _next_property(self) -> Property:
        due, index, chosen = self.queue[0]
        heapq.heapreplace(self.queue, (due + 1 / chosen.weight, index, chosen))
        return chosen

    def _from_hypothesis(self, seed: int) -> list:
        from attncheck.kernels.generation.strategies import cases, sample

        return sample(cases(self.spec), 24, seed)[1:]  # the first is always the same, plainest one

    def _batches(self, draw: Callable[[int], list]) -> Iterator:  # type: ignore[type-arg]
        base = self.sweep.rng.getrandbits(48)
        return (item for batch in count() for item in draw(base + batch))


def _lives(seed: int) -> list[tuple[tuple[str, int, int], ...]]:
    from attncheck.kernels.generation.engine_life import lives

    return lives(12, seed)[1:]
