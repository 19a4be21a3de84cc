"""Named memory layouts, as strides into a buffer. Whatever a tensor leaves unused holds NaN."""

from math import prod
from typing import NamedTuple

import numpy as np

from attncheck.harness.data.dtypes import Array

BROADCAST_AXES = {
    "broadcast_batch": (-4,),
    "broadcast_heads": (-3,),
    "broadcast_length": (-2,),
    "broadcast_all": (-4, -3, -2, -1),
}
ALIASED = (*BROADCAST_AXES, "overlapping")
UNIT_STRIDE_ALIGNED = (
    "contiguous",
    "guarded",
    "transposed",
    "heads_first",
    "packed",
    "longer_buffer",
    "wider_buffer",
    "more_heads",
    "broadcast_batch",
    "broadcast_heads",
    "broadcast_length",
    "huge_stride",
)
UNIT_STRIDE = (*UNIT_STRIDE_ALIGNED, "odd_rows", "misaligned", "overlapping")
MARGIN = 256  # elements; keeps the alignment of a fresh allocation


class Placement(NamedTuple):
    strides: tuple[int, ...]
    offset: int
    size: int


def conform(values: Array, layout: str) -> Array:
    """The nearest values that a layout whose elements share memory can hold."""
    if layout == "overlapping" and values.ndim > 1:
        rows, columns = values.shape[-2:]
        line = np.concatenate([values[..., 0, :], values[..., 1:, -1]], -1)
        return line[..., np.arange(rows)[:, None] + np.arange(columns)]
    for axis in BROADCAST_AXES.get(layout, ()):
        if values.ndim >= -axis:
            values = np.take(values, [0], axis).repeat(values.shape[axis], axis)
    return values


def place(shape: tuple[int, ...], layout: str, heads_inside: bool = False) -> Placement:
    """Where a [B,H,L,D] tensor, or its last axes, lies. `heads_inside` makes [B,L,H,D] the plain order."""
    full = [1] * (4 - len(shape)) + list(shape)
    order = [0, 2, 1, 3] if heads_inside != (layout == "transposed") else [0, 1, 2, 3]
    order = {"heads_first": [2, 1, 0, 3], "column_major": [0, 1, 3, 2], "packed": [0, 2, 1, 3]}.get(layout, order)
    room = list(full)
    padding = {"longer_buffer": (2, 7), "wider_buffer": (3, 8), "odd_rows": (3, 1), "more_heads": (1, 1)}
    if layout in padding:
        axis, extra = padding[layout]
        room[axis] += extra
    elif layout == "packed":
        room[1] *= 3
    elif layout == "overlapping":
        order, room[2], room[3] = [0, 1, 2, 3], full[2] + full[3] - 1, 1
    for axis in BROADCAST_AXES.get(layout, ()):
        room[axis] = 1

    strides, step = [0] * 4, 2 if layout == "every_other" else 1
    for axis in reversed(order):
        strides[axis], step = step, step * room[axis]
    for axis in BROADCAST_AXES.get(layout, ()):
        strides[axis] = 0
    if layout == "huge_stride" and prod(full[:3]) > 1:
        axis = next(axis for axis in order if full[axis] > 1)
        strides[axis] = max(strides[axis], -(-(2**31) // ((full[axis] - 1) * MARGIN)) * MARGIN)
        step = strides[axis] * (full[axis] - 1) + prod(full) // full[axis]

    offset = {"contiguous": 0, "huge_stride": 0, "misaligned": MARGIN + 1}.get(layout, MARGIN)
    # A kernel that overruns does so by up to a tile of rows.
    tail = min(64 * max(strides[2], full[3]), 2**14) if offset else 0
    return Placement(tuple(strides[4 - len(shape) :]), offset, offset + step + tail)
