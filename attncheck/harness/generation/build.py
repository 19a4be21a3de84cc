"""From a Case to its Call. The case's seed fixes every value."""

from typing import Any

import numpy as np
from numpy.random import Generator

from attncheck.harness.call import Call, Tensor
from attncheck.harness.case import Case, Layout
from attncheck.harness.contract import Spec
from attncheck.harness.dtypes import FORMATS, Array, rounded
from attncheck.harness.generation import caches, masks, values
from attncheck.harness.generation.layouts import conform
from attncheck.harness.oracle.geometry import locate

ALL_ROWS_UP_TO = 2**16  # scores; past it the reference judges a sample of the queries


def build(case: Case, spec: Spec, overflow: bool = False) -> Call:
    rng = np.random.default_rng(case.seed)
    q, k = values.queries_and_keys(case, rng, overflow or spec.float32_scores)
    v = values.values(case, rng)
    tensors: dict[str, Tensor] = {}

    def add(name: str, array: Array, dtype: str, layout: Layout = "contiguous") -> None:
        tensors[name] = Tensor(conform(rounded(array, dtype), layout), dtype, layout)

    vector: Layout = "guarded" if case.sliced_vectors else "contiguous"
    if case.kv_lens:
        add("kv_lens", np.array(case.kv_lens), "int32", vector)
        if not case.uses_cache:
            _fill_tails(case, spec, rng, k, v)
    add("q", q, case.dtype, case.q_layout)
    add("k", k, case.dtype, case.k_layout)
    add("v", v, case.dtype, case.v_layout)
    if case.sequences:
        q_starts, kv_starts = np.cumsum([(0, 0), *case.sequences], axis=0).T
        add("cu_seqlens", q_starts, "int32")
        if (q_starts != kv_starts).any():
            add("cu_seqlens_k", kv_starts, "int32")
    if case.alibi:
        slopes = 2.0 ** -((rng.permutation(case.q_heads) + rng.integers(8)) % 16 / 2)
        add("alibi_slopes", values.with_zeros(rng, slopes), "float32", vector)
    if case.sinks:
        centre = {"normal": 0, "high": 96 if case.seed % 2 else 8, "low": -96}[case.sinks]
        add("sinks", values.with_zeros(rng, values.normal(rng, case.q_heads)) + centre, "float32", vector)
    rows = _sampled_rows(case, rng)
    if case.grads:
        dout = values.upstream(case, rng)
        if rows is not None:
            dout = dout * np.isin(np.arange(case.q_len), rows)[:, None]
        add("dout", dout + 0.0, case.dtype, case.dout_layout)

    options: dict[str, Any] = {
        name: getattr(case, name)
        for name in ("causal", "scale", "window", "softcap", "dropout_p", "return_lse")
        if case.has(name)
    }
    call = Call(case, tensors, options, rows)
    if case.mask or case.bias or case.key_mask:
        tensors.update(_masks(call, spec, rng))
    return caches.stored(call, rng) if case.uses_cache else call


def _fill_tails(case: Case, spec: Spec, rng: Generator, k: Array, v: Array) -> None:
    unused = (np.arange(case.kv_len) >= np.array(case.kv_lens)[:, None])[:, None, :, None]
    # Junk times a large q would overflow float16, and would move a scale shared in quantising.
    mild = spec.approximate or (case.dtype == "float16" and (case.offset or case.logits == "sharp"))
    for array in (k, v):
        if case.nan_slots:
            np.copyto(array, np.nan, where=unused)
        elif not mild or (array is v and not spec.approximate):
            np.copyto(array, values.junk(rng, *array.shape), where=unused)


def _sampled_rows(case: Case, rng: Generator) -> Array | None:
    count = max(8, ALL_ROWS_UP_TO * case.q_len // case.scores)
    aliased = case.dout_layout in ("broadcast_length", "broadcast_all", "overlapping")
    if 2 * count > case.q_len or "bias" in case.grads or case.dropout_p or aliased:
        return None
    edges = [values.edge(rng, case.q_len) for _ in range(4)]
    return np.unique([0, case.q_len - 1, *edges, *rng.integers(case.q_len, size=count - 6)])


def _masks(call: Call, spec: Spec, rng: Generator) -> dict[str, Tensor]:
    case = call.case
    kept: dict[str, Array] = {}
    if case.mask:
        kept["mask"] = masks.pattern(case.mask, masks.shape_of(case, case.mask_shape), rng)
        kept["mask"] = conform(kept["mask"], case.mask_layout)
    if case.bias:
        holes = case.bias_holes or ("random" if case.bias == "sentinel" else "all")
        kept["bias"] = masks.pattern(holes, masks.shape_of(case, case.bias_shape), rng)
        kept["bias"] = conform(kept["bias"], case.bias_layout)
    if case.key_mask:
        kept["key_mask"] = masks.key_mask(case, rng)[:, None, None, :]
    # A row hidden only by a sentinel is outside the contract, so those rows always get a key.
    if not case.empty_rows or case.bias == "sentinel":
        _reveal_empty_rows(call, spec, kept)

    tensors = {}
    if case.mask:
        tensors["mask"] = Tensor(kept["mask"], "bool", case.mask_layout)
    if case.key_mask:
        tensors["key_mask"] = Tensor(kept["key_mask"][:, 0, 0], "bool", case.mask_layout)
    if case.bias:
        shape, size = kept["bias"].shape, {"normal": 1, "shifted": 1, "large": 8}.get(case.bias, 0)
        finite = values.normal(rng, *shape) if case.bias == "fine" else values.eighths(rng, *shape) * size + 0.0
        if case.bias == "shifted":
            finite += rng.choice([-128, -16, 16, 128], size=(*shape[:-1], 1))
        finite = conform(finite, case.bias_layout)
        lowest = -min(FORMATS[case.dtype].largest, FORMATS["float32"].largest)
        bias = np.where(kept["bias"], finite, lowest if case.bias == "sentinel" else -np.inf)
        dtype = "float32" if case.bias_float32 else case.dtype
        tensors["bias"] = Tensor(rounded(bias, dtype), dtype, case.bias_layout)
    return tensors


def _reveal_empty_rows(call: Call, spec: Spec, kept: dict[str, Array]) -> None:
    case = call.case
    where = locate(call, spec, np.arange(case.q_len), case.kv_len)
    visible = where.visible
    for part in kept.values():
        visible = visible & part
    shape = (case.batch, case.q_heads, case.q_len)
    rows = np.nonzero(np.broadcast_to(~visible.any(-1), shape))
    if not len(rows[0]):
        return
    nearest = np.broadcast_to(np.maximum(0, np.minimum(where.position, where.end - 1))[..., 0], shape)[rows]
    for name, part in kept.items():
        masks.reveal(part, rows, nearest)
        if name == "key_mask":  # padding lies at the sides only
            from_left = np.logical_or.accumulate(part, -1)
            part[:] = from_left & np.logical_or.accumulate(part[..., ::-1], -1)[..., ::-1]
