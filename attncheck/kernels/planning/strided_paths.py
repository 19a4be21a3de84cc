"""What the fast paths do not take goes to a general kernel, which has paths of its own for strides, masks and tails."""

from __future__ import annotations

import itertools
import random
from collections.abc import Hashable, Iterator

from attncheck.harness.choices import Draw, chance
from attncheck.harness.planner import Region, Row
from attncheck.kernels.case import Case
from attncheck.kernels.features import FEATURE_OF
from attncheck.kernels.generation.limits import fit
from attncheck.kernels.planning import sizes
from attncheck.kernels.planning.core import Core
from attncheck.kernels.planning.numbers import with_any_values
from attncheck.kernels.planning.options import pick

CANDIDATES = 6
AXES = ("layout", "pattern", "relation", "grads")
KEYS = {sizes.ONE_TILE: 3, sizes.SOME_TILES: 2}
CHANCES = {"grads": 0.3, "window": 0.25, "group": 0.2}
OTHER_OPTIONS = 0.08
# A tail of one key shows nearly every mistake in a tail.
EDGES = {sizes.ONE_PAST: 6, sizes.ONE_SHORT: 1, sizes.RAGGED: 1, sizes.WHOLE: 2}
HEAD_DIMS = (8, 16, 32)


class StridedPaths:
    def __init__(self, core: Core) -> None:
        self.core, self.options, self.spec = core, core.options, core.spec
        layouts = [each for each in FEATURE_OF["k_layout"].values_for(self.spec) if each != "huge_stride"]
        patterns: list[str | None] = [name for name in ("mask", "bias") if name in self.options.names]
        self.factors = {name: core.factors[name] for name in ("dtype", "variant", "relation")}
        self.factors |= {
            "layout": dict.fromkeys(layouts or ["contiguous"], 1),
            "pattern": dict.fromkeys(patterns or [None], 1),
            "keys": KEYS,
            "edge": EDGES,
            "head_dim": dict.fromkeys(HEAD_DIMS, 1),
        }

    def region(self) -> Region:
        return Region(self._rows, self._draw, combinations=self._combinations)

    def _rows(self, rng: random.Random, given: Row) -> Iterator[Row]:
        chances = {name: OTHER_OPTIONS for name in self.options.names if not FEATURE_OF[name].on_request}
        chances |= {name: share for name, share in CHANCES.items() if name in self.options.switches}
        for _ in range(CANDIDATES):
            row = {name: pick(rng, weights) for name, weights in self.factors.items()}
            yield row | self.options.row(rng, {row["pattern"]: True}, chances)

    def _combinations(self, row: Row) -> Iterator[Hashable]:
        return itertools.combinations([(name, row.get(name)) for name in AXES], 3)

    def _draw(self, draw: Draw, row: Row) -> Case:
        case = self.core.draw_plainly(draw, row, None)
        names = "qkv" if draw(chance("strided queries", 0.3)) else "kv"
        case = fit(case.edit(**{f"{name}_layout": row["layout"] for name in names}), self.spec)
        return with_any_values(draw, case, self.spec) if draw(chance("strided, any values", 0.35)) else case
