"""What a kind says of its plan: the obligations, and how to draw a case for them. `search/plan.py` does the rest.

A level is one fact about a case, such as ("dtype", "float16"). A row is the levels that a case is to be drawn with.
"""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from attncheck.harness.choices import Draw, below
from attncheck.harness.data.case import BaseCase
from attncheck.harness.data.findings import Outcome
from attncheck.harness.data.spec import BaseSpec
from attncheck.harness.sweep import Choices

Level = tuple[str, Any]
Row = dict[str, Any]


class Obligation(NamedTuple):
    name: str
    needs: frozenset[Level]
    sensitive_to: tuple[str, ...] = ()  # features whose usual mistakes must show on the case
    may_be_declined: bool = True
    if_no_case: Outcome = "ruled out"  # when the backend's limits leave none


def pairs_in(row: Row) -> Iterable[Hashable]:
    return itertools.combinations(sorted(row.items()), 2)


class Region(NamedTuple):
    """A part of the space, to be covered by few cases."""

    rows: Callable[[random.Random, Row], Iterable[Row]]  # some to choose from, each with the given levels
    draw: Callable[[Draw, Row], Any]  # a fitted case, or None
    obligations: Sequence[Obligation] = ()
    shapes: int = 0  # at least so many, if the obligations need fewer
    calls: int = 1  # on each shape
    combinations: Callable[[Row], Iterable[Hashable]] = pairs_in  # a row is better the more of these are new


class Recipe(NamedTuple):
    """All that one case is drawn from."""

    region: Region
    row: Row
    choices: Choices


class Planner:
    """This one suits any kind: each feature, dtype and variant once. A subclass knows sizes and sensitivity."""

    refusable: tuple[str, ...] = ("dtype", "variant")  # beside features, the fields that a decline may be about

    def __init__(self, spec: BaseSpec) -> None:
        self.spec: Any = spec
        self.core = self.core_region()
        self.scale: Region | None = None  # production sizes
        # What the open search covers, beside its free draws; each with its number of cases in a round.
        self.paths: Sequence[tuple[Region, int]] = ()

    def core_region(self) -> Region:
        obligations = [Obligation(name, frozenset([("dtype", name)])) for name in self.spec.dtypes]
        obligations += [Obligation(name, frozenset([("variant", name)])) for name in self.spec.variants]
        for feature in self.spec.kind.features:
            if feature.keywords and feature.field not in self.spec.missing:
                obligations.append(Obligation(feature.keywords[0], frozenset([(feature.field, True)])))
        return Region(lambda rng, given: [given], self.draw_plainly, obligations, calls=2)

    def draw_plainly(self, draw: Draw, row: Row, like: Any = None) -> Any:
        """A case with these levels and little else; or one as near as can be to `like`, which the backend took."""
        wanted = [name for name, value in row.items() if value is True]
        fixed = {name: value for name, value in row.items() if value is not True}
        return self.spec.kind.draw_case(draw, self.spec, wanted, fixed, 1500)

    def levels(self, case: Any) -> set[Level]:
        features = {(feature.field, case.has(feature.field)) for feature in case.kind.features}
        return {("dtype", case.dtype), ("variant", case.variant), *features}

    def is_sensitive(self, case: Any, feature: str) -> bool:
        return True

    def draw_values(self, draw: Draw, case: Any) -> BaseCase:
        """The same shape with other numbers."""
        return case.edit(seed=draw(below("seed", 2**16)))  # type: ignore[no-any-return]

    def draw_values_at_scale(self, draw: Draw, case: Any) -> BaseCase | None:
        """None if a second call would add too little for its price."""
        return self.draw_values(draw, case)

    def sizes_of(self, case: Any) -> dict[str, int]:
        """For the verdict, which gives the largest of each: "keys" and their number, for example."""
        return {size.name: getattr(case, size.name) for size in case.kind.sizes}
