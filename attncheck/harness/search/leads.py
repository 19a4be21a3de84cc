"""Follows what the backend did: a branch of its code that few cases take gets more cases like those.

A special path lies behind several conditions. Each one that a case meets shows as a rare branch, so the search can
meet them one after the other, and need not wait for all at once.
"""

from __future__ import annotations

import random
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from attncheck.harness.data.call import Branch
from attncheck.harness.planner import Recipe, Region

RARE = 0.1  # the share of cases, below which a branch is followed
MISSES_FOR_EACH_HIT = 4
KEPT_EXAMPLES = 8
KEEP_IF_COMMON, KEEP_IF_VARIED = 0.88, 0.5
OTHER_REGION = 0.15


@dataclass
class Lead:
    """What is known of one branch."""

    examples: deque[Recipe] = field(default_factory=lambda: deque(maxlen=KEPT_EXAMPLES))
    taken: int = 0
    hits: int = 0  # of the cases that were drawn for it
    misses: int = 0

    @property
    def is_luck(self) -> bool:
        """No case brings it about: an import, a cache that fills, a collection of garbage."""
        return self.misses >= MISSES_FOR_EACH_HIT * (self.hits + 1)


class Leads:
    def __init__(self, regions: Sequence[Region], rng: random.Random) -> None:
        self.regions, self.rng = regions, rng
        self._leads: dict[Branch, Lead] = defaultdict(Lead)
        self._cases = 0
        self._followed: Lead | None = None

    def next(self) -> Recipe | None:
        """A variation on a case that took the rarest branch. None if no branch is rare."""
        most = RARE * self._cases
        rare = [lead for lead in self._leads.values() if lead.taken < most and not lead.is_luck]
        if not rare:
            return None
        self._followed = min(rare, key=lambda lead: lead.taken)
        examples = self._followed.examples
        parent = self.rng.choice(examples)
        region = self.rng.choice(self.regions) if self.rng.random() < OTHER_REGION else parent.region
        kept = self._kept(parent.row, [each.row for each in examples])
        row = {name: kept.get(name, value) for name, value in next(iter(region.rows(self.rng, {}))).items()}
        return Recipe(region, row, self._kept(parent.choices, [each.choices for each in examples]))

    def learn(self, recipe: Recipe, branches: Iterable[Branch]) -> None:
        """Of each case in turn. One that came from `next` is learnt before the next is asked for."""
        taken = dict.fromkeys(branches)
        self._cases += 1
        if self._followed:
            self._score(self._followed, taken)
            self._followed = None
        for branch in taken:
            self._leads[branch].taken += 1
            self._leads[branch].examples.append(recipe)

    def _score(self, followed: Lead, taken: Mapping[Branch, None]) -> None:
        """An import brings thousands of branches at once, and they have to be given up at once too."""
        for branch, lead in self._leads.items():
            if lead.examples == followed.examples:
                lead.hits += branch in taken
                lead.misses += branch not in taken

    def _kept[Name](self, parent: Mapping[Name, Any], examples: Sequence[Mapping[Name, Any]]) -> dict[Name, Any]:
        """What all the examples have in common may be why they took the branch."""
        kept = {}
        for name, value in parent.items():
            is_common = all(each.get(name, value) == value for each in examples)
            if self.rng.random() < (KEEP_IF_COMMON if is_common else KEEP_IF_VARIED):
                kept[name] = value
        return kept
