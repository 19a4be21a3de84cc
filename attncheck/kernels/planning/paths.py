"""Deep paths. Kernels dispatch on dtype, head dim, length class, group and options together.

So the open search covers those three and four at a time, at the values that models use. A fault that needs five
conditions shows on one such case in hundreds, so each case is no larger than its classes need.
"""

from __future__ import annotations

import itertools
import random
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from attncheck.harness.choices import Draw, chance, weighted
from attncheck.harness.data.feature import Weights
from attncheck.harness.planner import Region, Row
from attncheck.kernels.case import Case
from attncheck.kernels.features import FEATURE_OF
from attncheck.kernels.generation.cost import cost
from attncheck.kernels.planning.as_in_models import (
    RARER_HEAD_DIMS,
    Sizes,
    draw_sized,
    factors_of,
    with_long_sequences,
    with_narrower_heads,
)
from attncheck.kernels.planning.layouts import with_layouts
from attncheck.kernels.planning.numbers import telling, with_any_values, with_equal_weights
from attncheck.kernels.planning.options import Options, pick

CANDIDATES = 5
ONE_NARROWING = 0.7  # the share of cases
AXES = ("dtype", "head_dim", "lengths", "group size", "grads", "causal")
GROUPS = {1: 3, 2: 2, 4: 2, 8: 1, 3: 0.5, 5: 0.3, 6: 0.5, 7: 0.4, 16: 0.4}
OPTION_DENSITIES = {0.15: 1, 0.4: 2, 0.55: 3}
ALLOWANCES = {50_000: 7, 250_000: 2.5, 1_500_000: 0.3}  # of cost, beyond which batch rows and heads are cut
MOST_ELEMENTS, MOST_SCORES = 2**19, 2**21


class Lengths(NamedTuple):
    weight: float
    queries: Weights | None  # None: as many as keys
    keys: Weights
    backward: float = 0.45  # its share of the cases: nobody trains through a decoding step, and large ones are costly
    causal: float = 0.5


CLASSES = {
    "decode": Lengths(1.2, {1: 1}, {64: 2, 128: 3, 256: 2, 384: 0.5}, backward=0),
    "long decode": Lengths(0.8, {1: 1}, {512: 4, 1024: 3, 2048: 1, 4096: 0.4}, backward=0),
    "speculation": Lengths(1, dict.fromkeys((2, 3, 4, 5, 8, 16), 1), {128: 3, 256: 2, 512: 2, 1024: 0.5}, backward=0),
    "short prefill": Lengths(1.5, None, {16: 0.5, 32: 1, 64: 5, 96: 1}),
    "prefill": Lengths(1.4, None, {128: 6, 192: 1, 256: 1.5, 320: 0.3}),
    "long prefill": Lengths(0.15, None, {384: 1, 512: 3, 640: 1, 1024: 0.5}),
    "chunked prefill": Lengths(1.8, {32: 1, 64: 3, 80: 1.5, 128: 2}, {128: 3, 192: 2, 256: 3, 512: 1, 1024: 0.4}),
    "cross attention": Lengths(0.5, {96: 1, 128: 2, 192: 0.5, 256: 0.5}, {16: 1, 64: 2, 77: 1}, causal=0.2),
}


class Paths:
    def __init__(self, options: Options) -> None:
        self.options, self.spec = options, options.spec
        self.classes = {name: each for name, each in CLASSES.items() if self._can_have(each)}
        self.factors = factors_of(self.spec) | {"group size": GROUPS if "group" in options.switches else {1: 1}}
        rarer = [dim for dim in RARER_HEAD_DIMS if not self.spec.head_dims or dim in self.spec.head_dims]
        self.factors["head_dim"] = dict.fromkeys(rarer, 0.3) | dict(self.factors["head_dim"])
        self.features = [FEATURE_OF[name] for name in options.names if not FEATURE_OF[name].on_request]
        # Fast paths take no mask, and none is chosen by the scale.
        self.dispatched = [each for each in self.features if not each.pattern and each.field != "scale"]
        # Each leaves a query few keys, and so hides what another does to the rest. A model has one at most.
        self.narrowing = [each.field for each in self.dispatched if each.positional and each.of_the_model]

    def _can_have(self, lengths: Lengths) -> bool:
        if lengths.queries is None:
            return True
        has_more_queries = min(lengths.queries) > max(lengths.keys)
        return not self.spec.equal_lengths and not (has_more_queries and self.spec.queries_within_keys)

    def region(self) -> Region:
        return Region(self._rows, self._draw, combinations=self._combinations)

    def _rows(self, rng: random.Random, given: Row) -> Iterator[Row]:
        """They share their lengths and their sizes of head, or the rarest would always win."""
        name = pick(rng, {name: each.weight for name, each in self.classes.items()})
        density = pick(rng, OPTION_DENSITIES)
        chances = {each.field: density for each in self.dispatched}
        chances |= {each.field: density / 2.5 for each in self.features if each not in self.dispatched}
        if len(self.narrowing) > 1 and rng.random() < ONE_NARROWING:
            chances |= dict.fromkeys(self.narrowing, 0.0) | {rng.choice(self.narrowing): min(1.0, 2 * density)}
        likelier = {"causal": self.classes[name].causal, "grads": self.classes[name].backward}
        chances |= {name: share for name, share in likelier.items() if name in self.options.switches}
        shared = {"lengths": name} | {name: pick(rng, self.factors[name]) for name in ("head_dim", "dtype")}
        for _ in range(CANDIDATES):
            row = {name: pick(rng, weights) for name, weights in self.factors.items()}
            yield row | shared | self.options.row(rng, {}, chances)

    def _combinations(self, row: Row) -> Iterator[Hashable]:
        axes = [(name, row.get(name)) for name in AXES]
        threes = list(itertools.combinations(axes, 3))
        yield from threes
        yield from itertools.combinations(axes, 4)
        yield from itertools.product([each.field for each in self.dispatched if row[each.field]], threes)

    def _draw(self, draw: Draw, row: Row) -> Case:
        name, lengths, group = row["lengths"], self.classes[row["lengths"]], row["group size"]
        kv_len = draw(weighted(f"keys in {name}", lengths.keys))
        q_len = draw(weighted(f"queries in {name}", lengths.queries)) if lengths.queries else kv_len
        batch = draw(weighted("path batch", {1: 2, 2: 4, 3: 1, 4: 1, 8: 0.5}))
        heads = group * draw(weighted("path kv_heads", {1: 2, 2: 4, 4: 1, 8: 1}))
        case, features = draw_sized(draw, self.options, row, Sizes(batch, heads, q_len, kv_len), group)
        case = self._cut_down(draw, case)
        if case.scores > 2**20 or draw(chance("shared masks", 0.7)):
            case = case.edit(mask_shape="b1qk", bias_shape="11qk" if case.scores > 2**20 else "1hqk")
        if draw(chance("own layouts", 0.3)) and case.scores < 2**18:
            case = with_layouts(draw, case, self.spec)
        case = with_long_sequences(draw, case, features, self.spec)
        recipe = draw(weighted("path values", {telling: 8, with_equal_weights: 0.7, with_any_values: 1.3}))
        if case.scores > 2**20:
            recipe = telling
        return recipe(draw, case, self.spec)  # type: ignore[no-any-return]

    def _cut_down(self, draw: Draw, case: Case) -> Case:
        allowance = draw(weighted("path allowance", ALLOWANCES))
        names = draw(weighted("cut first", {("batch", "kv_heads"): 1, ("kv_heads", "batch"): 2}))
        # Two batch rows or KV heads show what one cannot, so the second size is often left at that.
        cuts = list(itertools.product((2, 1), names))[: 3 if draw(chance("keeps two", 0.55)) else 4]
        for most, name in cuts:
            if cost(case) > allowance:
                case = case.edit(**{name: min(most, getattr(case, name))})
        for most, price in ((7, 500_000), (4, 1_000_000), (2, 1_500_000), (1, 3_000_000)):
            if cost(case) > max(allowance, price) and case.q_len > 16:
                case = case.edit(group=min(most, case.group))
        return with_narrower_heads(case, MOST_ELEMENTS, MOST_SCORES)
