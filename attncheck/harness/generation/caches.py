"""Stores a dense call's keys and values the way a serving engine would. `problem.py` reads them back."""

from dataclasses import replace

import numpy as np
from numpy.random import Generator

from attncheck.harness.call import Call, Tensor
from attncheck.harness.case import Case
from attncheck.harness.dtypes import FORMATS, Array, rounded


def stored(call: Call, rng: Generator) -> Call:
    case = call.case
    tensors, options = dict(call.tensors), dict(call.options)
    cache = {name: call[name].copy() for name in "kv"}
    lengths = call["kv_lens"] - (case.q_len if case.append else 0)
    tensors["kv_lens"] = tensors["kv_lens"]._replace(values=lengths)
    starts = np.array(case.kv_starts or (0,), np.int32)
    if case.kv_starts:
        tensors["kv_starts"] = Tensor(starts, "int32")
    if case.append:
        slots = (lengths[:, None] + np.arange(case.q_len))[:, None, :, None]
        for name, dense in cache.items():
            tensors[f"{name}_new"] = Tensor(np.take_along_axis(dense, slots, 2), case.dtype, case.q_layout)
    if case.rotary:
        tensors.update(rotary_tables(case, case.kv_len + (case.page_size or 0)))
        if case.rotary == "interleaved":
            options["rotary_interleaved"] = True
    if case.storage:
        for name, dense in cache.items():
            steps = np.abs(dense).max((0, 2, 3)) / 100 * rng.uniform(1, 3, case.kv_heads) + 2.0**-12
            tensors[f"{name}_scale"] = Tensor(rounded(steps, "float32"), "float32")
            cache[name] = np.rint(dense / steps[:, None, None])

    dtype = case.storage or case.dtype
    filler = np.nan if case.nan_slots and dtype in FORMATS else 100
    slot = np.arange(case.kv_len)
    used = ((slot >= starts[:, None]) & (slot < lengths[:, None]))[:, None, :, None]
    cache = {name: np.where(used, dense, filler) for name, dense in cache.items()}
    if case.cache_rows:
        count = case.batch + int(rng.integers(3))
        rows = rng.permutation(count)[: case.batch].astype(np.int32)
        tensors["cache_rows"] = Tensor(rows, "int32")
        cache = {name: _scattered(dense, rows, count, filler) for name, dense in cache.items()}
    if case.page_size:
        table, cache = _paged(case, cache, lengths, filler, rng)
        tensors["block_table"] = Tensor(table, "int32")
    for name, array in cache.items():
        tensors[name] = Tensor(rounded(array, dtype), dtype, tensors[name].layout)
    return replace(call, tensors=tensors, options=options)


def rotary_tables(case: Case, positions: int) -> dict[str, Tensor]:
    half = max(1, case.head_dim // (4 if case.rotary_partial else 2))
    angles = np.arange(positions)[:, None] * 100.0 ** (-np.arange(half) / half)
    return {
        "rotary_cos": Tensor(rounded(np.cos(angles), case.dtype), case.dtype),
        "rotary_sin": Tensor(rounded(np.sin(angles), case.dtype), case.dtype),
    }


def _scattered(items: Array, places: Array, count: int, filler: float) -> Array:
    pool = np.full((count, *items.shape[1:]), filler, items.dtype)
    pool[places] = items
    return pool


def _paged(
    case: Case, cache: dict[str, Array], lengths: Array, filler: float, rng: Generator
) -> tuple[Array, dict[str, Array]]:
    size = case.page_size or 1
    per_row = -(-case.kv_len // size)
    count = case.batch * per_row + 1
    *order, spare = rng.permutation(count)
    table = np.array(order, np.int32).reshape(case.batch, per_row)
    pools = {}
    for name, dense in cache.items():
        padded = np.pad(dense, [(0, 0), (0, 0), (0, per_row * size - case.kv_len), (0, 0)], constant_values=filler)
        pages = padded.reshape(case.batch, case.kv_heads, per_row, size, -1).swapaxes(1, 2)
        pools[name] = _scattered(pages.reshape(-1, *pages.shape[2:]), table.ravel(), count, filler)
    if case.shared_prefix:
        shared = lengths.min() // size
        table[:, :shared] = table[0, :shared]
    table[np.arange(per_row) * size >= np.array(case.kv_lens)[:, None]] = spare
    return table, pools
