"""The sequence of steps that a seed fixes: which property is next, on which case."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterator, Sequence
from itertools import count

from attncheck.harness.case import Case
from attncheck.harness.contract import Spec
from attncheck.harness.generation.space import draw_case
from attncheck.harness.generation.sweep import Sweep
from attncheck.harness.named_features import Feature
from attncheck.harness.subject import Step
from attncheck.harness.trial import Property

HYPOTHESIS_EVERY = 32  # steps; its draws cost several times the sweep's, and spread less
HYPOTHESIS_FROM = 1000  # steps; importing it costs as much as a hundred
FIRST_CHEAP = 60  # steps, in which every property meets a small case
SMALL = 1500  # a cost
DRAWS = 60  # for one step, before its property is passed over this time


class Schedule:
    def __init__(
        self,
        properties: Sequence[Property],
        spec: Spec,
        seed: str,
        focus: Callable[[Case, Sweep], Case] | None = None,
    ) -> None:
        self.spec, self.focus, self.sweep = spec, focus, Sweep(seed)
        self.queue = [(0.0, index, each) for index, each in enumerate(properties)]
        self.drawn_cases = self._batches(lambda seed: self._from_hypothesis(seed))
        self.drawn_lives = self._batches(_lives)
        self.taken = 0

    def next(self, only: Property | None = None, feature: Feature | None = None) -> Step | None:
        """Properties take turns in proportion to their weights. `only` asks for a small case for one."""
        self.taken += 1
        chosen = only or self._next_property()
        small = only or self.taken <= FIRST_CHEAP
        for draw in range(DRAWS):
            self.sweep.begin()
            largest = SMALL if small and not self.sweep.parent else 1e9  # a picky backend may take no small case
            if draw == 0 and not only and self.taken > HYPOTHESIS_FROM and self.taken % HYPOTHESIS_EVERY == 0:
                case = next(self.drawn_cases)
            else:
                choices = [name for name in chosen.any_of if name not in self.spec.missing]
                wanted = (*chosen.uses, *([self.sweep.rng.choice(choices)] if choices else []))
                if feature and feature.trait != "variant":
                    wanted += (feature.trait,)
                case = draw_case(self.sweep, self.spec, wanted, largest)
            if feature and feature.value:
                case = case.edit(**{feature.trait: feature.value})
            if self.focus and not small:
                case = self.focus(case, self.sweep)
            if "steps" in chosen.uses:
                case = case.edit(steps=next(self.drawn_lives))
            adapted = chosen.adapt(case, self.spec)
            if adapted and (feature is None or feature.is_in(adapted)):
                return Step(chosen, adapted)
        return None

    @property
    def was_steered(self) -> bool:
        """Whether the latest case was made from one that the backend had taken."""
        return bool(self.sweep.parent)

    def report(self, accepted: bool) -> None:
        """Whether the backend took the latest step's case."""
        self.sweep.end(accepted)

    def _next_property(self) -> Property:
        due, index, chosen = self.queue[0]
        heapq.heapreplace(self.queue, (due + 1 / chosen.weight, index, chosen))
        return chosen

    def _from_hypothesis(self, seed: int) -> list[Case]:
        from attncheck.harness.generation.strategies import cases, sample

        return sample(cases(self.spec), 24, seed)[1:]  # the first is always the same, plainest one

    def _batches(self, draw: Callable[[int], list]) -> Iterator:  # type: ignore[type-arg]
        base = self.sweep.rng.getrandbits(48)
        return (item for batch in count() for item in draw(base + batch))


def _lives(seed: int) -> list[tuple[tuple[str, int, int], ...]]:
    from attncheck.harness.generation.engine_life import lives

    return lives(12, seed)[1:]
