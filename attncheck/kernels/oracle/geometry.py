"""Where each query sits, and which keys its position lets it see."""

from typing import NamedTuple

import numpy as np

from attncheck.harness.data.dtypes import Array
from attncheck.kernels.call import Call
from attncheck.kernels.contract import Spec


class Geometry(NamedTuple):
    """Each broadcasts to [B,H,rows,keys]."""

    position: Array
    end: Array
    owned: Array  # the keys of the query's own sequence
    visible: Array

    @property
    def nearest(self) -> Array:
        """The key at the query's position, or the closest to it."""
        return np.maximum(0, np.minimum(self.position, self.end - 1))


def locate(call: Call, spec: Spec, rows: Array, kv_len: int) -> Geometry:
    q_len = call["q"].shape[2]
    index, keys = rows.reshape(1, 1, -1, 1), np.arange(kv_len)
    first: Array = 0
    if "cu_seqlens" in call:
        q_starts = call["cu_seqlens"]
        kv_starts = call.get("cu_seqlens_k", q_starts)
        sequence = np.searchsorted(q_starts, index, side="right") - 1
        first, end = kv_starts[sequence], kv_starts[sequence + 1]
        q_len = q_starts[sequence + 1] - q_starts[sequence]
        index = index - q_starts[sequence]
    else:
        end = call.get("kv_lens", np.array(kv_len)).reshape(-1, 1, 1, 1)
        if "k_new" in call:
            end = end + call["k_new"].shape[2]
        if "kv_starts" in call:
            first = call["kv_starts"].reshape(-1, 1, 1, 1)
    position = index + (first if spec.causal == "top_left" else end - q_len)

    owned = visible = (keys >= first) & (keys < end)
    left, right = call.options.get("window", (None, None))
    if call.options.get("causal"):
        right = 0
    if left is not None:
        visible = visible & (keys >= position - left)
    if right is not None:
        visible = visible & (keys <= position + right)
    return Geometry(position, end, owned, visible)


def has_empty_rows(call: Call, spec: Spec) -> bool:
    """Whether some query has no visible key."""
    visible = locate(call, spec, np.arange(call["q"].shape[2]), call.case.kv_len).visible
    if "mask" in call:
        visible = visible & call["mask"]
    if "bias" in call:
        visible = visible & (call["bias"] != -np.inf)
    if "key_mask" in call:
        visible = visible & call["key_mask"][:, None, None, :]
    return not visible.any(-1).all()
