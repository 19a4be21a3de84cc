"""Masks with structure: independent random bits never hide a whole tile or a whole row."""

import numpy as np
from numpy.random import Generator

from attncheck.harness.data.dtypes import Array
from attncheck.kernels.case import Case
from attncheck.kernels.numbers.values import TILES, edge


def shape_of(case: Case, axes: str) -> tuple[int, ...]:
    sizes = {"b": case.batch, "h": case.q_heads, "q": case.q_len, "k": case.kv_len, "1": 1}
    return tuple(sizes[axis] for axis in axes)


def pattern(name: str, shape: tuple[int, ...], rng: Generator) -> Array:
    """True where a key may be attended."""
    full = (1,) * (4 - len(shape)) + shape
    rows, keys = np.arange(full[2])[:, None], np.arange(full[3])
    if name in ("random", "sparse"):
        kept = rng.random(full, dtype=np.float32) < (0.6 if name == "random" else min(0.5, 2 / full[3]))
    elif name == "pinholes":
        kept = rng.random(full, dtype=np.float32) >= min(0.25, 2 / min(full[2], 64) / min(full[3], 64))
    elif name == "documents":
        starts = np.sort([edge(rng, full[3]) for _ in range(3)])
        kept = starts.searchsorted(keys, "right") == starts.searchsorted(rows + full[3] - full[2], "right")
    elif name in ("prefix", "suffix"):
        cuts = np.array([edge(rng, full[3]) for _ in range(3)])[rng.integers(3, size=(*full[:3], 1))]
        kept = keys >= cuts if name == "prefix" else keys <= cuts
    elif name == "blocks":
        side = int(rng.choice([tile for tile in TILES if tile < full[3]] or [1, 2]))
        blocks = rng.random((*full[:2], full[2] // side + 1, full[3] // side + 1)) < 0.5
        kept = blocks[:, :, rows // side, keys // side]
    elif name == "rows":
        kept = rng.random((*full[:3], 1)) < 0.6
    elif name == "triangle":
        kept = keys <= rows + full[3] - full[2]
    else:
        last = keys == full[3] - 1
        kept = {"last_only": last, "ends": last | (keys == 0), "all": keys >= 0, "none": keys < 0}[name]
    if name in ("pinholes", "documents", "blocks") and full[2] > 1 and rng.random() < 0.4:
        diagonal = rows + full[3] - full[2]  # nearly a causal mask, for code that looks for one
        kept = (kept & (keys <= diagonal)) | (keys == diagonal)
    return np.broadcast_to(kept, full).reshape(shape).copy()


def key_mask(case: Case, rng: Generator) -> Array:
    keys = np.arange(case.kv_len)
    if case.key_mask == "slight":  # as in a batch of prompts that are sorted by length
        real = keys < case.kv_len - np.ceil(rng.uniform(0.03, 0.2, (case.batch, 1)) * (case.kv_len - 1))
        return real if rng.random() < 0.6 else real[:, ::-1].copy()
    cuts = np.sort([[edge(rng, case.kv_len) for _ in range(2)] for _ in range(min(case.batch, 5))])
    first, last = np.resize(cuts, (case.batch, 2)).T[:, :, None]
    if case.key_mask == "left":
        return keys >= last
    if case.key_mask == "both":
        return (keys >= first) & (keys <= last)
    real = keys <= first
    if case.key_mask == "empty_row":
        real[rng.integers(case.batch)] = False
    return real


def reveal(kept: Array, rows: tuple[Array, ...], keys: Array) -> None:
    """Let each of the (batch, head, query) rows attend to one key, through any broadcast axis."""
    index = (*rows, keys)[4 - kept.ndim :]
    kept[tuple(axis if size > 1 else axis * 0 for axis, size in zip(index, kept.shape, strict=True))] = True
