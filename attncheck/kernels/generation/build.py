"""From a Case to its Call. The case's seed fixes every value."""

from dataclasses import replace

import numpy as np
from numpy.random import Generator

from attncheck.harness.data.call import Tensor
from attncheck.harness.data.case import Layout
from attncheck.harness.data.dtypes import Array, rounded
from attncheck.harness.data.layouts import conform
from attncheck.kernels.call import Call
from attncheck.kernels.case import Case
from attncheck.kernels.contract import Spec
from attncheck.kernels.features import FEATURES
from attncheck.kernels.features.caches import filler, used_slots
from attncheck.kernels.features.definition import Pattern, Tensors
from attncheck.kernels.numbers import patterns, values
from attncheck.kernels.oracle.geometry import locate

ALL_ROWS_UP_TO = 2**16  # scores; past it the reference judges a sample of the queries
MOST_SAMPLED = 2**20  # scores


def build(case: Case, spec: Spec, overflow: bool = False) -> Call:
    """`overflow` allows q.k past the range of the input dtype."""
    rng = np.random.default_rng(case.seed)
    return stored(unstored(case, spec, rng, overflow), rng)


def unstored(case: Case, spec: Spec, rng: Generator, overflow: bool = False) -> Call:
    """The call with k and v as plain [B,H,L,D] tensors that hold every key, even if the case has a cache."""
    features = [feature for feature in FEATURES if case.has(feature.field)]
    q, k = values.queries_and_keys(case, rng, overflow or spec.float32_scores)
    tensors = {
        "q": _laid_out(q, case, case.q_layout),
        "k": _laid_out(k, case, case.k_layout),
        "v": _laid_out(values.values(case, rng), case, case.v_layout),
    }
    options = {each.field: getattr(case, each.field) for each in features if each.field in each.options}
    call = Call(case, tensors, options)
    for feature in features:
        if feature.build:
            tensors |= feature.build(call, spec, rng)
    rows = _sampled_rows(case, rng)
    if case.grads:
        dout = values.upstream(case, rng)
        if rows is not None:
            dout = dout * np.isin(np.arange(case.q_len), rows)[:, None]
        tensors["dout"] = _laid_out(dout + 0.0, case, case.dout_layout)
    tensors |= _masks(call, spec, [feature.pattern for feature in features if feature.pattern], rng)
    return replace(call, rows=rows)


def stored(dense: Call, rng: Generator) -> Call:
    """Puts k and v into the cache that the call's case has, if it has one."""
    case = dense.case
    if not case.is_stored:
        return dense
    used, tensors = used_slots(dense), dict(dense.tensors)
    for name in "kv":
        tensors[name] = tensors[name]._replace(values=np.where(used, dense[name], filler(case, case.dtype)))
    call = replace(dense, tensors=tensors)
    for feature in FEATURES:
        if feature.store and case.has(feature.field):
            call = feature.store(call, dense, rng)
    return call


def _laid_out(array: Array, case: Case, layout: Layout) -> Tensor:
    return Tensor(conform(rounded(array, case.dtype), layout), case.dtype, layout)


def _sampled_rows(case: Case, rng: Generator) -> Array | None:
    """One in each run of queries, which up to production sizes is no longer than a tile; and some edges."""
    queries = case.q_rows[2]
    scores = case.scores if case.scores <= 4 * MOST_SAMPLED else max(ALL_ROWS_UP_TO, case.own_scores)
    judged_scores = min(max(ALL_ROWS_UP_TO // 2, scores // 64), MOST_SAMPLED)
    count = max(8, judged_scores * queries // scores)
    rows_share_memory = case.dout_layout in ("broadcast_length", "broadcast_all", "overlapping")
    if 2 * count > queries or "bias" in case.grads or case.dropout_p or rows_share_memory:
        return None
    runs = np.linspace(0, queries, count + 1).astype(int)
    edges = [0, queries - 1, *(values.edge(rng, queries) for _ in range(4))]
    if case.sequences or case.q_lens:
        ends = np.cumsum([length for length, _ in case.lengths])
        edges += [*(ends - 1).clip(0), *ends.clip(None, queries - 1)]
    return np.unique([*edges, *rng.integers(runs[:-1], runs[1:])])


def _masks(call: Call, spec: Spec, makers: list[Pattern], rng: Generator) -> Tensors:
    case = call.case
    kept = [maker.draw(case, rng) for maker in makers]
    # A row hidden only by a sentinel is outside the contract, so those rows always get a key.
    if kept and (not case.empty_rows or case.bias == "sentinel"):
        _reveal_empty_rows(call, spec, kept)
    tensors: Tensors = {}
    for maker, part in zip(makers, kept, strict=True):
        tensors |= maker.finish(part, case, rng)
    return tensors


def _reveal_empty_rows(call: Call, spec: Spec, kept: list[Array]) -> None:
    case = call.case
    where = locate(call, spec, np.arange(case.q_len), case.kv_len)
    visible = where.visible
    for part in kept:
        visible = visible & part
    shape = (case.batch, case.q_heads, case.q_len)
    rows = np.nonzero(np.broadcast_to(~visible.any(-1), shape))
    nearest = np.broadcast_to(where.nearest[..., 0], shape)[rows]
    for part in kept:
        patterns.reveal(part, rows, nearest)
