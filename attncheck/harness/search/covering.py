"""Picks the cases of a region one by one, each so that it brings as much as it can that is new."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from hypothesis import strategies as st

from attncheck.harness.choices import Draw
from attncheck.harness.data.case import BaseCase
from attncheck.harness.planner import Obligation, Planner, Recipe, Region, Row
from attncheck.harness.sweep import Dealt, draw_from

DRAWS = 24  # for one obligation, before the backend's limits are taken to leave it no case
WORTH = 30  # of an open obligation, against one new combination


class Shape(NamedTuple):
    """A planned case, whose sizes and options are used for several calls."""

    number: int
    case: BaseCase | None  # None if there is no case for `meets`
    meets: list[Obligation]  # that no earlier shape does


@st.composite
def _strategy(draw: Draw, body: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    return body(draw, *arguments)


def drawn(body: Callable[..., Any], *arguments: Any, rng: random.Random, dealt: Dealt | None = None) -> Any:
    """One example of the Hypothesis strategy that has this body."""
    return draw_from(_strategy(body, arguments), rng, dealt=dealt)[0]


def drawn_from(recipe: Recipe, rng: random.Random, dealt: Dealt | None = None) -> tuple[BaseCase | None, Recipe]:
    """A case, and its recipe with the choices that were left open."""
    case, choices = draw_from(_strategy(recipe.region.draw, (recipe.row,)), rng, recipe.choices, dealt)
    return case, recipe._replace(choices=choices)


def meets(planner: Planner, case: BaseCase, obligations: list[Obligation]) -> list[Obligation]:
    levels = planner.levels(case)
    holding = [each for each in obligations if each.needs <= levels]
    return [each for each in holding if all(planner.is_sensitive(case, name) for name in each.sensitive_to)]


class Covering:
    """It follows from the declarations and the seed alone."""

    def __init__(self, planner: Planner, region: Region, seed: str) -> None:
        self.planner, self.region, self.rng = planner, region, random.Random(seed)
        self.open = list(region.obligations)
        self.seen: set[Hashable] = set()
        self.dealt: Dealt = Counter()

    def shapes(self) -> Iterator[Shape]:
        number = 0
        while self.open:
            aim = self.open[0]
            case, met = self._case_for(aim)
            self.open = [each for each in self.open if each not in met]
            yield Shape(number, case, met)
            number += case is not None
        for filler in range(number, self.region.shapes):
            case, _ = self.next_case()
            if case:
                yield Shape(filler, case, [])

    def next_case(self) -> tuple[BaseCase | None, Recipe]:
        row = self._best_row({})
        self.seen.update(self.region.combinations(row))
        return drawn_from(Recipe(self.region, row, {}), self.rng, self.dealt)

    def _case_for(self, aim: Obligation) -> tuple[BaseCase | None, list[Obligation]]:
        for attempt in range(DRAWS):
            dealt, row = self.dealt.copy(), self._best_row(dict(aim.needs))
            if attempt < DRAWS // 4:
                case = drawn(self.region.draw, row, rng=self.rng, dealt=dealt)
            elif aim.sensitive_to:  # one feature can mask another, so the later tries have little but what is needed
                row = dict(aim.needs)
                case = drawn(self.planner.draw_plainly, row, rng=self.rng)
            else:  # a choice whose turn it is would come again each time
                case = drawn(self.region.draw, row, rng=self.rng)
            if case and meets(self.planner, case, [aim]):
                self.dealt = dealt
                self.seen.update(self.region.combinations(row))
                return case, meets(self.planner, case, self.open)
        return None, [aim]

    def _best_row(self, given: Row) -> Row:
        def gain(row: Row) -> int:
            levels = set(row.items())
            new = len(set(self.region.combinations(row)) - self.seen)
            return new + WORTH * sum(each.needs <= levels for each in self.open)

        return max(self.region.rows(self.rng, given), key=gain)
