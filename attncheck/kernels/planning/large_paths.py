"""One production size at a time, with each option in turn. The plan has room for only a few such pairs."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator

from attncheck.harness.choices import Draw, chance, one_of
from attncheck.harness.planner import Region, Row
from attncheck.kernels.case import Case
from attncheck.kernels.features import FEATURE_OF
from attncheck.kernels.planning.as_in_models import (
    Sizes,
    draw_sized,
    factors_of,
    with_long_sequences,
    with_narrower_heads,
)
from attncheck.kernels.planning.numbers import telling
from attncheck.kernels.planning.options import Options, pick
from attncheck.kernels.planning.production import TOO_WIDE_FOR_SCALE

MOST_ELEMENTS, MOST_SCORES = 2**20, 2**22
GROUPS = (1, 2, 4)
# Each is as small as it can be in all other ways. Head counts are those of models, and fill no whole group of 8.
SIZES = {
    "very long decode": [Sizes(1, 4, 2, 66000), Sizes(2, 2, 4, 40000), Sizes(1, 2, 3, 66000)],
    "prefill on a long cache": [Sizes(1, 1, 272, 5120), Sizes(1, 2, 272, 4608)],
    "very long prefill": [Sizes(1, 1, 2176, 2176)],
    "long cross attention": [Sizes(1, 2, 6272, 77), Sizes(1, 2, 3200, 128)],
    "hundreds of sequences": [Sizes(288, 1, 1, 128), Sizes(288, 2, 1, 64), Sizes(288, 1, 4, 32)],
    "dozens of sequences": [Sizes(40, 1, 128, 128), Sizes(40, 2, 4, 512), Sizes(66, 1, 128, 128)],
    "many heads": [Sizes(3, 68, 80, 80), Sizes(3, 71, 80, 80), Sizes(2, 68, 144, 64)],
}


class LargePaths:
    def __init__(self, options: Options) -> None:
        self.options, self.spec = options, options.spec
        self.factors = factors_of(self.spec)
        self.sizes = {name: fitting for name, sizes in SIZES.items() if (fitting := list(filter(self._fits, sizes)))}
        features = [FEATURE_OF[name] for name in options.names if name not in (*TOO_WIDE_FOR_SCALE, *options.always)]
        features = [each for each in features if not each.on_request and each.field != "causal"]
        # One that hides keys would hide a fault of the next, so these come one at a time and the others together.
        self.in_turn = [each.field for each in features if each.hides_keys or each.positional]
        self.together = [each.field for each in features if each.field not in self.in_turn]

    def _fits(self, sizes: Sizes) -> bool:
        if sizes.q_len > sizes.kv_len and self.spec.queries_within_keys:
            return False
        return sizes.q_len == sizes.kv_len or not self.spec.equal_lengths

    def region(self) -> Region:
        return Region(self._rows, self._draw, combinations=lambda row: [(row["size"], row["aim"])])

    def _rows(self, rng: random.Random, given: Row) -> Iterator[Row]:
        aims = [None, *self.in_turn, *(["grads"] if "grads" in self.options.switches else [])]
        pairs = list(itertools.product(self.sizes, aims))
        for size, aim in rng.sample(pairs, len(pairs)):
            chances = dict.fromkeys(self.together, 0.5)
            if "causal" in self.options.switches:
                chances["causal"] = 0.6 if aim else 1.0
            row = {name: pick(rng, weights) for name, weights in self.factors.items()}
            yield row | self.options.row(rng, {aim: True} if aim else {}, chances) | {"size": size, "aim": aim}

    def _draw(self, draw: Draw, row: Row) -> Case:
        sizes = draw(one_of(row["size"], self.sizes[row["size"]]))
        groups = [each for each in GROUPS if sizes.q_heads % each == 0 and (each == 1 or self.spec.gqa)]
        case, features = draw_sized(draw, self.options, row, sizes, draw(one_of("large group", groups)))
        case = with_narrower_heads(case, MOST_ELEMENTS, MOST_SCORES)
        if case.grads:
            case = case.edit(grads=("q", "k", "v"))
        case = with_long_sequences(draw, case, features, self.spec)
        if case.window and sizes.kv_len > 2048 and draw(chance("widest window", 0.5)):
            case = case.edit(window=(2 ** (sizes.kv_len.bit_length() - 1) - draw(one_of("own key", (0, 1))), None))
        return telling(draw, case, self.spec)
