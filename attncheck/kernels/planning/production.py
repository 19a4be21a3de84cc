"""The scale obligations: the sizes that production runs at."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from attncheck.harness.choices import Draw, chance, one_of
from attncheck.harness.planner import Level, Obligation, Region, Row
from attncheck.kernels.case import Case
from attncheck.kernels.features import FEATURE_OF
from attncheck.kernels.numbers.patterns import shape_of
from attncheck.kernels.planning.as_in_models import Sizes, draw_sized, factors_of, with_long_sequences
from attncheck.kernels.planning.numbers import telling
from attncheck.kernels.planning.options import Options, pick

SHAPES, CALLS, CANDIDATES = 16, 2, 12
# With a little room for lengths just past an edge.
MOST_SCORES, MOST_ELEMENTS, MOST_PACKED_SCORES = 1.1 * 2**25, 1.1 * 2**23, 2**27
GROUPS = {1: 2, 4: 2, 8: 2, 2: 0.5, 6: 0.5, 16: 0.5}
TOO_WIDE_FOR_SCALE = ("mask", "bias", "tree_mask")  # tensors as large as the scores


class Regime(NamedTuple):
    name: str
    least: Mapping[str, int]  # of `measures`
    sizes: list[tuple[int, int, int, int]]  # batch, heads, queries, keys
    uses: tuple[str, ...] = ()
    backward: bool = False
    head_dims: tuple[int, ...] = ()  # each is an obligation
    sums_in_each_dtype: bool = False  # each is an obligation, with no option that would shorten the sum
    one_kv_head: bool = False
    thin: bool = False  # it is about an index, so the head dim may be small
    is_far: bool = False  # for a GPU, or the deep profile

    @property
    def modest_sizes(self) -> list[tuple[int, int, int, int]]:
        """For backward, and for the shapes that only vary options. An unfused kernel takes a second for 2^25 scores."""
        return [sizes for sizes in self.sizes if math.prod(sizes) <= 2**23 and not self.is_far]


# Most counts of heads and of tiles are no power of two: those leave a remainder for a scheduler to get wrong.
REGIMES = [
    Regime(
        "dozens of heads",
        {"heads": 24, "each way": 200},
        [(1, 32, 256, 256), (1, 28, 512, 512), (2, 24, 256, 256), (1, 64, 256, 256), (1, 28, 528, 528)],
        backward=True,
        head_dims=(64, 128, 256),
    ),
    Regime(
        "thousands of tokens each way",
        {"each way": 2000},
        [(1, 1, 2176, 2176), (1, 1, 2688, 2688), (1, 4, 2048, 2048), (2, 1, 2560, 2560), (1, 3, 2304, 2304)],
        backward=True,
    ),
    Regime("4,096 tokens each way", {"each way": 4096}, [(1, 2, 4096, 4096), (1, 1, 5120, 5120)]),
    Regime(
        "more tiles than a GPU has multiprocessors",
        {"tiles": 256, "each way": 1000},
        [(1, 29, 1088, 1088), (1, 34, 1024, 1024), (1, 33, 1024, 1024)],
    ),
    Regime(
        "a training batch",
        {"batch rows": 4, "heads": 8, "each way": 120},
        [(8, 12, 256, 256), (4, 8, 512, 512), (16, 16, 128, 128), (32, 8, 128, 128)],
        backward=True,
    ),
    Regime(
        "prefill on a long cache",
        {"queries": 100, "keys": 4096},
        [(1, 8, 256, 4096), (1, 4, 512, 8192), (1, 4, 128, 16384), (2, 2, 1024, 4096)],
    ),
    Regime(
        "a large decode batch on long caches",
        {"batch rows": 32, "keys": 1000},
        [(48, 32, 1, 1600), (32, 32, 1, 2560), (64, 16, 1, 2560), (128, 16, 1, 1100), (32, 8, 4, 1024)],
    ),
    Regime(
        "decoding on 16,384 keys",
        {"keys": 16384, "heads": 8},
        [(1, 32, 1, 16384), (2, 8, 1, 32768), (1, 8, 4, 16384), (4, 8, 1, 16384)],
    ),
    Regime(
        "a sum over 8,192 keys",
        {"keys": 8000},
        [(1, 4, 1, 8192), (2, 2, 1, 8192), (1, 2, 1, 12288)],
        sums_in_each_dtype=True,
    ),
    Regime("over 65,536 keys", {"keys": 65537}, [(1, 2, 1, 80000), (1, 2, 3, 72000)], thin=True),
    Regime("over 65,536 queries", {"queries": 65537}, [(1, 1, 66000, 32)], thin=True),
    Regime("hundreds of heads", {"heads": 257}, [(1, 320, 32, 64)], thin=True),
    Regime("hundreds of batch rows", {"batch rows": 257}, [(320, 4, 1, 256), (512, 2, 16, 64)], thin=True),
    Regime("over 65,536 heads in all", {"all heads": 65537}, [(1030, 64, 1, 4)], one_kv_head=True, thin=True),
    Regime(
        "over 64 heads in a group",
        {"group": 65},
        [(2, 71, 1, 256), (2, 128, 1, 512)],
        uses=("group",),
        one_kv_head=True,
    ),
    Regime("a mask of over 2^24 elements", {"mask": 2**24 + 1}, [(1, 1, 4224, 4224)], uses=("mask",), thin=True),
    Regime(
        "a wide window in prefill",
        {"window": 1000, "queries": 200},
        [(1, 2, 2048, 2048), (1, 4, 256, 8100), (1, 1, 5120, 5120)],
        uses=("window",),
        backward=True,
    ),
    Regime("a wide window in decoding", {"window": 4000}, [(2, 8, 1, 9000), (1, 8, 1, 16500)], uses=("window",)),
    Regime(
        "hundreds of packed sequences",
        {"sequences": 128},
        [(288, 2, 24, 24), (144, 2, 64, 64)],
        uses=("sequences",),
        backward=True,
    ),
    Regime(
        "long packed sequences",
        {"each way": 1024, "sequences": 3},
        [(3, 2, 2048, 2048), (4, 4, 1024, 1024)],
        ("sequences",),
    ),
    Regime("hundreds of ragged sequences", {"batch rows": 128}, [(288, 4, 32, 256), (144, 8, 128, 512)], ("q_lens",)),
    Regime(
        "long ragged sequences", {"each way": 500, "keys": 4000}, [(6, 4, 512, 4096), (12, 4, 1024, 4096)], ("q_lens",)
    ),
    Regime(
        "thousands of pages", {"pages": 2048}, [(2, 8, 1, 32768), (32, 8, 1, 2048), (8, 4, 32, 8192)], ("page_size",)
    ),
    Regime("32,769 tokens each way", {"each way": 32769}, [(1, 1, 32770, 32770)], is_far=True),
    Regime("131,072 keys", {"keys": 131072, "heads": 8}, [(1, 8, 1, 131073), (1, 8, 128, 131073)], is_far=True),
]


def measures(case: Case) -> dict[str, int]:
    queries, keys = max(case.lengths, key=lambda pair: pair[0] * pair[1])
    left = case.window[0] if case.window else None
    return {
        "queries": queries,
        "keys": keys,
        "each way": min(queries, keys),
        "heads": case.q_heads,
        "batch rows": case.batch,
        "all heads": case.batch * case.q_heads,
        "group": case.group,
        "mask": math.prod(shape_of(case, case.mask_shape)) if case.mask else 0,
        "sequences": len(case.sequences or ()),
        "tiles": case.batch * case.q_heads * -(-queries // 128),
        "pages": case.batch * case.kv_len // case.page_size if case.page_size else 0,
        "window": left if left and left < keys - 64 else 0,  # or it hides next to nothing
    }


def regime_levels(case: Case) -> Iterator[Level]:
    measured = measures(case)
    for regime in REGIMES:
        if all(measured[name] >= least for name, least in regime.least.items()) and all(map(case.has, regime.uses)):
            yield "regime", regime.name


class Production:
    def __init__(self, options: Options, goes_far: bool) -> None:
        self.options, self.spec = options, options.spec
        self.factors = factors_of(self.spec) | {"group size": GROUPS if "group" in options.switches else {1: 1}}
        self.regimes = {
            regime.name: regime
            for regime in REGIMES
            if options.can_have(*regime.uses) and (goes_far or not regime.is_far)
        }

    def region(self) -> Region:
        return Region(self._rows, self._draw, list(self._obligations()), SHAPES, CALLS)

    def _obligations(self) -> Iterator[Obligation]:
        for regime in self.regimes.values():
            level = ("regime", regime.name)
            for dim in (dim for dim in regime.head_dims if dim in self.factors["head_dim"]):
                yield Obligation(f"{regime.name} of dim {dim}", frozenset([level, ("head_dim", dim)]))
            if regime.sums_in_each_dtype:
                commonest_dims = itertools.cycle(list(self.factors["head_dim"])[:2])
                for dtype, dim in zip(self.factors["dtype"], commonest_dims, strict=False):
                    needs = [level, ("dtype", dtype), ("head_dim", dim), ("alone", None)]
                    yield Obligation(f"{regime.name} in {dtype}", frozenset(needs))
            if regime.backward and self.options.can_have("grads", *regime.uses):
                yield Obligation(f"{regime.name} in backward", frozenset([level, ("grads", True)]))
            yield Obligation(regime.name, frozenset([level]))

    def _rows(self, rng: random.Random, given: Row) -> Iterator[Row]:
        usual = [regime for regime in self.regimes.values() if regime.modest_sizes and not regime.thin]
        density = pick(rng, {0.0: 1, 0.2: 1, 0.4: 1})
        for _ in range(CANDIDATES):
            regime = self.regimes[given["regime"]] if "regime" in given else rng.choice(usual)
            chances = {name: density for name in self.options.names if self._scales(name, regime)}
            if "regime" in given:  # what it is about would not show if the far keys had no weight
                chances = {name: share for name, share in chances.items() if not FEATURE_OF[name].positional}
            likelier = {"causal": 0.7, "grads": 0.35 * regime.backward, "kv_lens": 0.4, "page_size": 0.3}
            chances |= {name: share for name, share in likelier.items() if name in self.options.switches}
            if "alone" in given:
                chances = {}
            row = {name: pick(rng, weights) for name, weights in self.factors.items()}
            row |= {"regime": regime.name, "modest": "regime" not in given or "grads" in given}
            yield row | self.options.row(rng, given | dict.fromkeys(regime.uses, True), chances) | given

    def _scales(self, name: str, regime: Regime) -> bool:
        if name in ("sequences", "q_lens") or FEATURE_OF[name].on_request:  # they have regimes of their own
            return False
        return not (FEATURE_OF[name].pattern or name in TOO_WIDE_FOR_SCALE) or not (regime.is_far or regime.thin)

    def _draw(self, draw: Draw, row: Row) -> Case | None:
        regime = self.regimes[row["regime"]]
        sizes = Sizes(*draw(one_of(regime.name, (row["modest"] and regime.modest_sizes) or regime.sizes)))
        most = sizes.q_heads if regime.one_kv_head and self.spec.gqa else row["group size"]
        group = max(each for each in range(1, most + 1) if sizes.q_heads % each == 0)
        case, features = draw_sized(draw, self.options, row, sizes, group)
        if regime.thin or (sizes.q_len == 1 and draw(chance("thin", 0.25))):
            case = case.edit(head_dim=16, v_dim=None)
        if case.scores > 2**23:  # a kernel may fall back to a path that keeps every score several times over
            case = case.without("v_dim")
        case = self._within_memory(case).edit(mask_shape="11qk", bias_shape="11qk")
        if "mask" in regime.uses:
            case = case.edit(mask="random")
        elif case.q_len * case.kv_len > 2**22:
            case = case.edit(mask_shape="b11k", bias_shape="b11k", mask=case.mask and "random")
        if self._would_grow(case):
            return None
        case = with_long_sequences(draw, case.edit(grads=case.grads and ("q", "k", "v")), features, self.spec)
        if "window" in regime.uses:
            widths = [width for width in (1024, 2048, 4096, 8192) if regime.least["window"] < width < case.kv_len - 100]
            case = case.edit(window=(draw(one_of("wide", widths or [1024])) - draw(one_of("own key", (1, 0))), None))
        case = telling(draw, case, self.spec)
        return case if regime.is_far or is_affordable(case) else None

    def _would_grow(self, case: Case) -> bool:
        return self.spec.equal_lengths and case.q_len != case.kv_len

    def _within_memory(self, case: Case) -> Case:
        """Fewer KV heads for as many query heads; and if that is not enough, a smaller head dim."""
        most = MOST_ELEMENTS / 2 if case.q_len <= 16 else MOST_ELEMENTS  # moving its cache is all that decoding costs
        while case.elements > most and case.kv_heads % 2 == 0 and case.q_len < case.kv_len and self.spec.gqa:
            case = case.edit(kv_heads=case.kv_heads // 2, group=case.group * 2)
        for dim in (128, 64, 32, 16):
            if case.elements > most and (not self.spec.head_dims or dim in self.spec.head_dims):
                case = case.edit(head_dim=min(dim, case.head_dim), v_dim=None)
        return case


def is_affordable(case: Case) -> bool:
    has_wide_mask = any(case.has(name) and "h" in getattr(case, f"{name}_shape") for name in ("mask", "bias"))
    if (has_wide_mask and case.scores > 2**23) or (case.sequences and case.scores > MOST_PACKED_SCORES):
        return False
    return case.own_scores <= MOST_SCORES and case.elements <= MOST_ELEMENTS
