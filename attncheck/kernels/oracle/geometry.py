"""Where each query sits, and which keys its position lets it see."""

from typing import NamedTuple

import numpy as np

from attncheck.harness.data.dtypes import Array
from attncheck.kernels.call import Call
from attncheck.kernels.contract import Spec


class Geometry(NamedTuple):
    """Each broadcasts to [B,H,rows,keys]. Where queries are packed, the sequences' keys lie end to end too."""

    sequence: Array  # the query's batch row, or its number in a packed batch
    position: Array
    first: Array
    end: Array
    owned: Array  # the keys of the query's own sequence
    visible: Array

    @property
    def nearest(self) -> Array:
        """The key at the query's position, or the closest to it."""
        return np.maximum(0, np.minimum(self.position, self.end - 1))


def locate(call: Call, spec: Spec, rows: Array, kv_len: int) -> Geometry:
    index, keys = rows.reshape(1, 1, -1, 1), np.arange(kv_len)
    if starts := _packed_starts(call):
        q_starts, kv_starts = starts
        sequence = np.searchsorted(q_starts, index, side="right") - 1
        origin = first = kv_starts[sequence]
        end = kv_starts[sequence + 1]
        q_len, index = q_starts[sequence + 1] - q_starts[sequence], index - q_starts[sequence]
    else:
        batch, _, q_len, _ = call["q"].shape
        sequence, origin = np.arange(batch).reshape(-1, 1, 1, 1), 0
        first = call.get("kv_starts", np.array(0)).reshape(-1, 1, 1, 1)
        end = call.get("kv_lens", np.array(kv_len)).reshape(-1, 1, 1, 1)
        if "k_new" in call:
            end = end + call["k_new"].shape[2]
    position = index + (first if spec.causal == "top_left" else end - q_len)
    owned = (keys >= first) & (keys < end)

    visible = owned & _by_position(call, sequence, position - origin, keys - origin)
    if "tree_mask" in call:
        column = keys - (end - q_len)
        visible = visible & ((column < 0) | call["tree_mask"][sequence, index, column.clip(0, q_len - 1)])
    return Geometry(sequence, position, first, end, owned, visible)


def _by_position(call: Call, sequence: Array, position: Array, j: Array) -> Array:
    """Whether a query may see key j. Both count from the start of the sequence's own row."""
    visible = np.True_
    if call.options.get("causal"):
        visible = j <= position
        if "prefix_lens" in call:
            visible = visible | (j < call["prefix_lens"][sequence])
    left, right = call.options.get("window", (None, None))
    if left is not None:
        visible = visible & (j >= position - left)
    if right is not None:
        visible = visible & (j <= position + right)
    if chunk := call.options.get("chunk"):
        visible = visible & (j // chunk == position // chunk)
    return visible


def _packed_starts(call: Call) -> tuple[Array, Array] | None:
    """Of each sequence's queries, and of its keys."""
    if "cu_seqlens" in call:
        return call["cu_seqlens"], call.get("cu_seqlens_k", call["cu_seqlens"])
    if "cu_seqlens_q" in call:
        return call["cu_seqlens_q"], np.cumsum([0, *call["kv_lens"]])
    return None


def has_empty_rows(call: Call, spec: Spec) -> bool:
    """Whether some query has no visible key."""
    keys = int(call["kv_lens"].sum()) if "cu_seqlens_q" in call else call.case.kv_len
    batch, heads, queries, _ = call["q"].shape
    for rows in np.array_split(np.arange(queries), min(queries, 1 + batch * queries * keys // 2**24)):
        visible = locate(call, spec, rows, keys).visible
        if "mask" in call:
            visible = visible & np.broadcast_to(call["mask"], (batch, heads, queries, keys))[:, :, rows]
        if "bias" in call:
            visible = visible & (np.broadcast_to(call["bias"], (batch, heads, queries, keys))[:, :, rows] != -np.inf)
        if "key_mask" in call:
            visible = visible & call["key_mask"][:, None, None, :]
        if not visible.any(-1).all():
            return True
    return False
