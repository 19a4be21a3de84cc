"""The sweep: our Hypothesis backend. Each choice follows its weights, or repeats that of an earlier case.

Hypothesis's own engine keeps close to the cases that it has tried, which here would leave most shapes unmet.
"""

from __future__ import annotations

import random
from collections import Counter
from typing import Any

from hypothesis.internal.conjecture.data import ConjectureData
from hypothesis.internal.conjecture.providers import HypothesisProvider
from hypothesis.strategies import SearchStrategy

Choices = dict[int, int | bool]  # what came of each choice, by its label
Dealt = Counter[tuple[int, int]]  # how often each option of each choice has come


class Sweep(HypothesisProvider):
    """What no case is made of, such as a user's floats, is drawn as Hypothesis would."""

    def __init__(self, conjecturedata: Any, /, like: Choices | None = None, dealt: Dealt | None = None) -> None:
        """With `dealt`, options come like cards from a deck, so that a few dozen cases meet them all."""
        super().__init__(conjecturedata)
        self.rng: random.Random = conjecturedata._random
        self.like = like or {}
        self.dealt = dealt
        self.made: Choices = {}
        self._label = 0

    def span_start(self, label: int, /) -> None:
        self._label = label

    def draw_boolean(self, p: float = 0.5) -> bool:
        choice = self.rng.random() < p
        if 0 < p < 1:
            choice = choice if self.dealt is None else bool(self._deal({0: 1 - p, 1: p}, self.dealt))
            choice = bool(self.like.get(self._label, choice))
        self.made[self._label] = choice
        return choice

    def draw_integer(
        self,
        min_value: int | None = None,
        max_value: int | None = None,
        *,
        weights: dict[int, float] | None = None,
        shrink_towards: int = 0,
    ) -> int:
        if min_value is None or max_value is None:
            return super().draw_integer(min_value, max_value, shrink_towards=shrink_towards)
        if weights is None or len(weights) <= max_value - min_value:  # not one of our tables
            return self.rng.randint(min_value, max_value)
        choice = self.like.get(self._label, -1)
        if choice not in weights and self.dealt is not None:
            choice = self._deal(weights, self.dealt)
        elif choice not in weights:
            choice = self.rng.choices(list(weights), list(weights.values()))[0]
        self.made[self._label] = choice
        return choice

    def _deal(self, weights: dict[int, float], dealt: Dealt) -> int:
        """The option that is furthest behind its share."""
        choice = min(weights, key=lambda option: (dealt[self._label, option] + self.rng.random()) / weights[option])
        dealt[self._label, choice] += 1
        return choice


def draw_from[Drawn](
    strategy: SearchStrategy[Drawn], rng: random.Random, like: Choices | None = None, dealt: Dealt | None = None
) -> tuple[Drawn, Choices]:
    """One example, and the choices that made it. Those in `like` are made the same way again."""
    data = ConjectureData(random=rng, provider=Sweep, provider_kw={"like": like, "dealt": dealt})
    assert isinstance(data.provider, Sweep)
    return data.draw(strategy), data.provider.made
