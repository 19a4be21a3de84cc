"""Where q is 0, every visible key has the same weight. So every row of even a huge call has a cheap answer."""

from dataclasses import replace

import numpy as np

from attncheck.harness.data.dtypes import Array
from attncheck.kernels.call import Call
from attncheck.kernels.contract import Spec
from attncheck.kernels.oracle.bound import Arithmetic, equal_weights_bound
from attncheck.kernels.oracle.expected import ANYTHING, Range
from attncheck.kernels.oracle.problem import unfold

BLOCK = 2**22  # pairs of a query and a key, at a time
# A mask may differ from head to head, and a quantised cache needs more terms in the bound.
NOT_WITH = ("bias", "alibi_slopes", "mask", "k_scale")


def has_equal_weights(call: Call) -> bool:
    return not any(name in call for name in NOT_WITH) and not call["q"].any()


def mean_of_visible(call: Call, spec: Spec) -> Range:
    """The output, on every row."""
    queries = call["q"].shape[2]
    blocks = np.array_split(np.arange(queries), min(queries, 1 + call.case.scores // call.case.q_heads // BLOCK))
    values, errors = zip(*(_on_rows(call, spec, rows) for rows in blocks), strict=True)
    shape = (*call["q"].shape[:3], call.case.out_dim)
    return Range(*(np.broadcast_to(np.concatenate(each, 2), shape) for each in (values, errors)))


def _on_rows(call: Call, spec: Spec, rows: Array) -> Range:
    p = unfold(replace(call, rows=rows), spec)
    visible = p.visible[:, :1].astype(np.float64)
    count = visible.sum(-1, keepdims=True)
    total = np.maximum(count, 1) if p.sinks is None else count + np.exp(p.sinks)
    sums = visible @ p.v
    sizes = sums if p.v.min() >= 0 else visible @ abs(p.v)
    allowed = equal_weights_bound(p, Arithmetic.of(call.case.dtype, spec), total, sizes)
    if spec.empty_rows == "undefined":
        allowed = np.where(count > 0, allowed, ANYTHING)
    return Range(sums / total, allowed)
