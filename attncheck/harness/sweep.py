"""A Chooser that favours pairs of choices which have not yet met, and moves towards accepted cases."""

import random
from collections import deque
from typing import Any

import numpy as np

from attncheck.harness.chooser import Weights

MOST_CHOICES = 1024


class Sweep:
    def __init__(self, seed: str, usual: Any) -> None:
        self.usual = usual
        self.rng = random.Random(seed)
        self.ids: dict[tuple[str, Any], int] = {}
        self.unmet = np.ones((MOST_CHOICES, MOST_CHOICES), np.int8)
        self.accepted: deque[dict[Any, Any]] = deque(maxlen=64)
        self.refusal_rate = 0.0
        self.begin()

    def begin(self) -> None:
        """Starts a case. Where many are refused, it is a small change to one that was not."""
        self.chosen: list[int] = []
        self.made: dict[Any, Any] = {}
        self.novelty = np.zeros(MOST_CHOICES, np.int8)
        mutate = self.rng.random() < min(0.9, 2 * self.refusal_rate - 0.3)
        self.parent = self._parent() if mutate else {}

    def end(self, accepted: bool) -> None:
        self.unmet[np.ix_(self.chosen, self.chosen)] = 0
        if not self.parent:
            self.refusal_rate += 0.1 * ((not accepted) - self.refusal_rate)
        if accepted:
            self.accepted.append(self.made)

    def pick(self, name: str, options: Weights) -> Any:
        if self._inherits(("pick", name)) and self.parent["pick", name] in options:
            option = self.parent["pick", name]
        else:
            # Of two weighted draws, the one that meets more new partners: rare options stay rare.
            drawn = self.rng.choices(list(options), list(options.values()), k=2)
            option = max(drawn, key=lambda option: self.novelty[self._id(name, option)] > 1)
        self.made["pick", name] = option
        self.chosen.append(self._id(name, option))
        self.novelty += self.unmet[self.chosen[-1]]
        return option

    def chance(self, name: str, probability: float) -> bool:
        key = ("chance", name)
        self.made[key] = self.parent[key] if self._inherits(key) else self.rng.random() < probability
        return bool(self.made[key])

    def below(self, name: str, limit: int) -> int:
        return self.rng.randrange(limit)

    def _parent(self) -> dict[Any, Any]:
        if self.accepted:
            return self.rng.choice(self.accepted)
        return {("pick", name): self.rng.choice(options) for name, options in self.usual.items()}

    def _inherits(self, key: tuple[str, str]) -> bool:
        return key in self.parent and (not self.accepted or self.rng.random() < 0.85)

    def _id(self, name: str, option: Any) -> int:
        if len(self.ids) < MOST_CHOICES:
            return self.ids.setdefault((name, option), len(self.ids))
        return self.ids.get((name, option), 0)
