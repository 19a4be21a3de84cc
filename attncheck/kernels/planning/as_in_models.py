"""Cases with the sizes and options that models and serving engines have."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from attncheck.harness.choices import Draw, chance, one_of, weighted
from attncheck.harness.data.feature import Weights
from attncheck.harness.planner import Row
from attncheck.kernels.case import CACHE_FIELDS, Case
from attncheck.kernels.contract import Spec
from attncheck.kernels.features.definition import KernelFeature
from attncheck.kernels.generation.limits import fit
from attncheck.kernels.planning.options import Options

HEAD_DIMS = {64: 6, 128: 4.5, 256: 1, 80: 0.8, 96: 0.8, 192: 0.6, 32: 0.6}
RARER_HEAD_DIMS = (72, 40, 88, 104, 112, 120, 160, 48)  # vision and diffusion models have these
DTYPES = {"float16": 3, "bfloat16": 3, "float32": 1.2}
V_DIMS = {192: 128, 96: 64, 256: 128, 128: 64, 80: 64, 64: 128}  # as in latent attention
SHARES = (1.0, 0.55, 0.9, 0.03, 0.75, 0.98, 0.3, 0.62, 0.0, 0.85, 0.45)  # of the longest, for each sequence in turn
PAST_AN_EDGE = {0: 6, 1: 1.5, -1: 0.7, 16: 0.5, 37: 1.5}
ORIGINS = {"tensors of their own": 7, "a projection": 2.3, "a rotary embedding": 0.8, "expand": 0.9}
DETAILS = dict.fromkeys(("shared_prefix", "last_row_apart", "nan_slots", "rotary_partial"), 0.4)
DETAILS["empty_rows"] = 0.5  # a batch that is padded on the left has such rows
HOLES = {None: 4, "prefix": 1.5, "documents": 1.5, "blocks": 1, "triangle": 1}  # a bias is often a mask as well


class Sizes(NamedTuple):
    batch: int
    q_heads: int
    q_len: int
    kv_len: int


def factors_of(spec: Spec) -> dict[str, Weights]:
    dims = {dim: weight for dim, weight in HEAD_DIMS.items() if not spec.head_dims or dim in spec.head_dims}
    dtypes = {name: weight for name, weight in DTYPES.items() if name in spec.dtypes}
    return {
        "dtype": dtypes or {spec.dtypes[0]: 1.0},
        "variant": dict.fromkeys(spec.variants or [None], 1),
        "head_dim": dims or {max(spec.head_dims or ()): 1.0},
    }


def draw_sized(draw: Draw, options: Options, row: Row, sizes: Sizes, group: int) -> tuple[Case, list[KernelFeature]]:
    """A case that is not yet fitted, with its lengths on or a little off those given."""
    case, features = options.draw(draw, row, density=0.0)
    past = draw(weighted("past an edge", PAST_AN_EDGE))
    is_alike = sizes.q_len == sizes.kv_len or draw(chance("both past an edge", 0.5))
    q_past = past if is_alike else draw(weighted("queries past an edge", PAST_AN_EDGE))
    dim = row["head_dim"]
    is_latent = draw(chance(f"latent {dim}", 0.1 if dim == 64 else 0.22))
    case = case.edit(
        batch=sizes.batch,
        kv_heads=max(1, -(-sizes.q_heads // group)),
        group=group,
        q_len=sizes.q_len + (q_past if sizes.q_len >= 32 else 0),
        kv_len=sizes.kv_len + past,
        head_dim=dim,
        v_dim=V_DIMS.get(dim) if is_latent else None,
    )
    case = case.edit(**_draw_layouts(draw, case, features))
    if case.storage:
        case = case.edit(v_codes=draw(weighted("v_codes", {"middle": 1, "whole": 2, "subnormal": 1})))
    if case.bias:
        bias_layout = "column_major" if draw(chance("bias from a lookup", 0.2)) else "contiguous"
        case = case.edit(bias_holes=draw(weighted("holes in the bias", HOLES)), bias_layout=bias_layout)
    if case.grads and draw(chance("all gradients", 0.9)):
        case = case.edit(grads=("q", "k", "v"))
    if case.has("scale") and draw(chance("usual scale", 0.95)):
        case = case.edit(scale=draw(one_of("usual scale", (0.125, 0.3, 0.0625, 1.0))))
    details = {name: draw(chance(name, share)) for name, share in DETAILS.items()}
    return case.edit(**details).edit(empty_rows=details["empty_rows"] or case.q_len > case.kv_len), features


def _draw_layouts(draw: Draw, case: Case, features: list[KernelFeature]) -> dict[str, str]:
    if any(each.field in CACHE_FIELDS for each in features) and draw(chance("tokens before heads", 0.3)):
        return {"k_layout": "transposed", "v_layout": "transposed"}
    origin = draw(weighted("tensors come from", ORIGINS))
    if origin == "a projection":
        layout = draw(weighted("projected", {"transposed": 3, "packed": 1, "longer_buffer": 1}))
        return {"q_layout": layout, "k_layout": layout, "v_layout": layout, "dout_layout": "transposed"}
    if origin == "a rotary embedding":  # it makes q and k anew
        return {"v_layout": "transposed"}
    if origin == "expand" and case.scores < 2**20:  # for a group of heads, or for beams
        layout = draw(weighted("expanded", {"broadcast_heads": 3, "broadcast_batch": 2}))
        return {"k_layout": layout, "v_layout": layout}
    return {}


def with_narrower_heads(case: Case, most_elements: int, most_scores: int) -> Case:
    """Only if it is past either limit."""
    for dim in (128, 64, 32, 16):
        if case.elements > most_elements or case.scores > most_scores:
            case = case.edit(head_dim=min(dim, case.head_dim), v_dim=None)
    return case


def _draw_shares(draw: Draw, count: int) -> list[float]:
    start = draw(one_of("first share", range(1, len(SHARES))))
    others = [SHARES[(start + row) % len(SHARES)] for row in range(count - 1)]
    if draw(chance("one long among short", 0.5 if count > 32 else 0.15)):
        others = [share / 4 for share in others]
    return [*others, 1.0] if draw(chance("longest last", 0.5)) else [1.0, *others]


def _on_page_edges(case: Case) -> tuple[int, ...]:
    """All but the longest, which has an edge of its own."""
    assert case.kv_lens and case.page_size
    size, longest = case.page_size, max(case.kv_lens)
    edges = zip(case.kv_lens, itertools.cycle((1, 0, -1)))
    return tuple(keys if keys == longest else max(1, keys // size) * size + past for keys, past in edges)


def with_long_sequences(draw: Draw, case: Case, features: list[KernelFeature], spec: Spec) -> Case:
    """The features whose values depend on the sizes. The free draws of those keep sequences short and few."""
    shares = _draw_shares(draw, min(case.batch, 2048))
    on = {feature.field for feature in features}
    if case.shared_prefix and "page_size" in on:  # every sequence has room for it
        shares = [(1 + share) / 2 for share in shares]
    if "sequences" in on:
        lengths = [(max(1, int(case.q_len * share)), max(1, int(case.kv_len * share))) for share in shares]
        case = case.edit(sequences=tuple(lengths))
    if "kv_lens" in on:
        short = draw(weighted("cache to spare", {0: 3, 1: 1, 5: 2}))
        case = case.edit(kv_lens=tuple(max(0, int(case.kv_len * share) - short) for share in shares))
    if "q_lens" in on:  # a few prefills among many decodes
        counts = [
            max(1, int(case.q_len * share)) if share == 1 or row % 8 == 2 else 1 for row, share in enumerate(shares)
        ]
        case = case.edit(q_lens=tuple(count if share else 0 for count, share in zip(counts, shares, strict=True)))
    if "page_size" in on:
        usual = [size for size in spec.page_sizes if 16 <= size < case.kv_len or size == 1] or spec.page_sizes
        case = case.edit(page_size=draw(weighted("usual page", {size: 3 if size == 16 else 1 for size in usual})))
        if draw(chance("on the edges of pages", 0.4)):
            case = case.edit(kv_lens=_on_page_edges(case))
    if case.kv_lens and case.batch > 1 and case.empty_rows and draw(chance("padded batch", 0.3)):  # for a CUDA graph
        shortest = case.kv_lens.index(min(case.kv_lens))
        case = case.edit(kv_lens=tuple(keys * (row != shortest) for row, keys in enumerate(case.kv_lens)))
    for feature in features:
        draw_of_it = feature.draw_to_matter or feature.draw
        if draw_of_it and feature.field not in ("sequences", "kv_lens", "q_lens", "page_size"):
            case = case.edit(**draw_of_it(draw, case, spec))
    return fit(case, spec)
