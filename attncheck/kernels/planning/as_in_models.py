"""Cases with the sizes and options that models and serving engines have."""

from __future__ import annotations

from typing import NamedTuple

from attncheck.harness.choices import Draw, chance, one_of, weighted
from attncheck.harness.data.feature import Weights
from attncheck.harness.planner import Row
from attncheck.kernels.case import Case
from attncheck.kernels.contract import Spec
from attncheck.kernels.features.definition import KernelFeature
from attncheck.kernels.generation.limits import fit
from attncheck.kernels.planning.options import Options

HEAD_DIMS = {64: 6, 128: 4.5, 256: 1, 80: 0.8, 96: 0.8, 192: 0.6, 32: 0.6}
DTYPES = {"float16": 3, "bfloat16": 3, "float32": 1.2}
V_DIMS = {192: 128, 96: 64, 256: 128, 128: 64, 80: 64, 64: 128}  # as in latent attention
SHARES = (1.0, 0.55, 0.9, 0.03, 0.75, 0.98, 0.3, 0.62, 0.0, 0.85, 0.45)  # of the longest, for each sequence in turn
PAST_AN_EDGE = {0: 6, 1: 1.5, -1: 0.7, 16: 0.5, 37: 1.5}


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
    if draw(chance("heads inside", 0.25)):  # as a projection leaves them
        layout = draw(weighted("projected", {"transposed": 3, "packed": 1, "longer_buffer": 1}))
        case = case.edit(q_layout=layout, k_layout=layout, v_layout=layout, dout_layout="transposed")
    if case.grads and draw(chance("all gradients", 0.9)):
        case = case.edit(grads=("q", "k", "v"))
    if case.has("scale") and draw(chance("usual scale", 0.95)):
        case = case.edit(scale=draw(one_of("usual scale", (0.125, 0.3, 0.0625, 1.0))))
    details = {name: draw(chance(name, 0.4)) for name in ("shared_prefix", "nan_slots", "rotary_partial")}
    return case.edit(**details, empty_rows=case.q_len > case.kv_len), features


def with_narrower_heads(case: Case, most_elements: int, most_scores: int) -> Case:
    """Only if it is past either limit."""
    for dim in (128, 64, 32, 16):
        if case.elements > most_elements or case.scores > most_scores:
            case = case.edit(head_dim=min(dim, case.head_dim), v_dim=None)
    return case


def with_long_sequences(draw: Draw, case: Case, features: list[KernelFeature], spec: Spec) -> Case:
    """The features whose values depend on the sizes. The free draws of those keep sequences short and few."""
    start = draw(one_of("first share", range(1, len(SHARES))))
    shares = [1.0, *(SHARES[(start + row) % len(SHARES)] for row in range(min(case.batch, 2048) - 1))]
    shares = shares[::-1] if draw(chance("longest last", 0.5)) else shares
    on = {feature.field for feature in features}
    if "sequences" in on:
        lengths = [(max(1, int(case.q_len * share)), max(1, int(case.kv_len * share))) for share in shares]
        case = case.edit(sequences=tuple(lengths))
    if "kv_lens" in on:
        short = draw(weighted("cache to spare", {0: 3, 1: 1, 5: 2}))
        case = case.edit(kv_lens=tuple(max(1, int(case.kv_len * share) - short) for share in shares))
    if "q_lens" in on:  # a few prefills among many decodes
        counts = [
            max(1, int(case.q_len * share)) if share == 1 or row % 8 == 2 else 1 for row, share in enumerate(shares)
        ]
        case = case.edit(q_lens=tuple(count if share else 0 for count, share in zip(counts, shares, strict=True)))
    if "page_size" in on:
        usual = [size for size in spec.page_sizes if 16 <= size < case.kv_len or size == 1] or spec.page_sizes
        case = case.edit(page_size=draw(weighted("usual page", {size: 3 if size == 16 else 1 for size in usual})))
    for feature in features:
        draw_of_it = feature.draw_to_matter or feature.draw
        if draw_of_it and feature.field not in ("sequences", "kv_lens", "q_lens", "page_size"):
            case = case.edit(**draw_of_it(draw, case, spec))
    return fit(case, spec)
