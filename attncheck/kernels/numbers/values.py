"""Value recipes. Each is sharp for some kind of fault; together they replace a tight tolerance."""

import math

import numpy as np
from numpy.random import Generator

from attncheck.harness.data.dtypes import FORMATS, Array
from attncheck.kernels.case import Case

JUNK = 100.0
PAST_FLOAT16 = {"tiny": 2.0**-26, "huge": 2.0**20}
FAINT = 2.0**-11  # of V, under its usual scale: most of its codes are then subnormal in float8_e4m3fn
PERIOD = 32_749  # larger tensors repeat, to be quick to make; it is prime, so no stride is a multiple of it
TILES = (8, 16, 32, 64, 128, 256, 512, 1024)


def normal(rng: Generator, *shape: int) -> Array:
    if math.prod(shape) > PERIOD:
        return np.resize(normal(rng, PERIOD), shape)
    return rng.standard_normal(shape, dtype=np.float32)


def eighths(rng: Generator, *shape: int) -> Array:
    """Normal values that every dtype holds and a script prints shortly."""
    return np.rint(normal(rng, *shape) * 8) / 8 + 0.0


def with_zeros(rng: Generator, array: Array) -> Array:
    """Code that tests a number's truth takes 0 for "absent"."""
    return np.where(rng.random(array.shape) < 1 / 8, 0.0, array)


def edge(rng: Generator, length: int) -> int:
    """An index below `length` where tiled kernels go wrong: an end, or either side of a tile's edge."""
    edges = [length - 1, length - 1, 0, int(rng.integers(length))]
    for tile in TILES:
        if tile < length:
            last = (length - 1) // tile * tile
            edges += [tile, tile - 1, last]
    return edges[rng.integers(len(edges))]


def queries_and_keys(case: Case, rng: Generator, overflow: bool) -> tuple[Array, Array]:
    """`overflow` allows q.k past the range of the input dtype."""
    q_shape = (*case.q_rows, case.head_dim)
    k_shape = (case.batch, case.kv_heads, case.kv_len, case.head_dim)
    if case.logits == "integers":
        q, k = (np.rint(normal(rng, *shape)) + 0.0 for shape in (q_shape, k_shape))
    else:
        q, k = normal(rng, *q_shape), normal(rng, *k_shape)
    scale = case.scale or case.head_dim**-0.5
    # Scores spread alike under every scale, or large scales would leave nothing sharp to check.
    gain = 2.0 ** round(-math.log2(abs(scale) * case.head_dim**0.5))
    spread = {"normal": 1, "integers": 1, "sparse": 2, "peaked": 4, "sharp": 32, "needle": 0.25}.get(case.logits, 0)
    if case.logits == "sparse":
        q = _two_channels_each(q, rng)
    if case.logits == "sparse" and case.softcap:  # so that every other row reaches a large cap too
        q[_every_other_row(q)] *= max(1.0, case.softcap / 8)
    q = q * np.float32(spread * min(gain, 4)) + 0.0
    if (profile := _profile(case, rng)) is not None:
        q[..., -1], k[..., -1] = math.copysign(4, scale), profile / (4 * abs(scale))
    if case.offset:
        product = abs(case.offset / scale)
        if not overflow:
            product = min(product, FORMATS[case.dtype].largest / 3 / max(1, abs(scale)))
        root = 2.0 ** (math.log2(product) // 2)
        q[..., 0], k[..., 0] = math.copysign(root, case.offset * scale), product / root
        if case.offset_alternates:
            q[..., 0] *= _every_other_row(q)
    return q, k


def _every_other_row(q: Array) -> Array:
    return sum(np.indices(q.shape[:3], sparse=True)) % 2 == 0


def _two_channels_each(q: Array, rng: Generator) -> Array:
    """A score's bound grows with its number of terms, so these stay sharp at any head dim in half precision."""
    channels = rng.integers(q.shape[3], size=(*q.shape[:3], 2))
    sparse = np.zeros_like(q)
    np.put_along_axis(sparse, channels, np.take_along_axis(q, channels, 3) * (q.shape[3] / 2) ** 0.5, 3)
    return sparse


def _profile(case: Case, rng: Generator) -> Array | None:
    """A score for each key, the same for every query."""
    n = case.kv_len
    if case.logits in ("rising", "falling"):
        ramp = np.arange(n) / n * (4, 24, 200)[rng.integers(3)]
        return ramp if case.logits == "rising" else ramp[::-1]
    if case.logits == "last_wins":
        return (np.arange(n) == n - 1) * math.log(n)
    if case.logits in ("spike", "needle"):
        profile = np.zeros((case.batch, case.kv_heads, n))
        for head in profile.reshape(-1, n)[:8]:
            head[0 if case.logits == "spike" else edge(rng, n)] = math.log(n) + rng.integers(3)
        return profile
    return None


def values(case: Case, rng: Generator) -> Array:
    v = _by_recipe(case, rng)
    return v * FAINT if case.v_codes == "subnormal" else v


def _by_recipe(case: Case, rng: Generator) -> Array:
    shape = (case.batch, case.kv_heads, case.kv_len, case.out_dim)
    if case.values == "one_hot":
        start = max(0, case.kv_len - case.out_dim)
        return one_hot(shape, min(start, edge(rng, case.kv_len)) if case.one_hot_at_edge else start)
    if case.values == "bands":
        return _bands(shape)
    if case.values == "index":
        count = np.arange(math.prod(shape[:3])).reshape(*shape[:3], 1)
        return ((count + np.arange(case.out_dim)) % 61 + 1).astype(np.float32)
    if case.values == "ones":
        return np.ones(shape, np.float32)
    v = normal(rng, *shape)
    if case.values == "shifted":
        return v + 16
    return v * ({"tiny": 2.0**-12, "huge": 16} if case.dtype == "float16" else PAST_FLOAT16).get(case.values, 1)


def one_hot(shape: tuple[int, ...], start: int) -> Array:
    """With this V, column c of the output is the weight of key `start + c`."""
    return np.broadcast_to(np.eye(shape[2], shape[3], -start, dtype=np.float32), shape).copy()


def _bands(shape: tuple[int, ...]) -> Array:
    """Each column of the output is the weight of one run of keys, and another run in each head and batch row.

    A mean of thousands of random values is lost in its bound, and this is not. The last column is a long constant sum.
    """
    row, head, key = np.indices(shape[:3], sparse=True)
    width = max(1, shape[3] - 1)
    column = (key * width // max(shape[2], width) + 3 * head + 5 * row) % width
    v = np.zeros(shape, np.float32)
    v[..., width:] = 16
    v[row, head, key, column] = 1 + key % 4 / 4
    return v


def upstream(case: Case, rng: Generator) -> Array:
    shape = (case.batch, case.q_heads, case.q_len, case.out_dim)
    if case.upstream == "ones":
        return np.ones(shape, np.float32)
    dout = normal(rng, *shape)
    if case.upstream == "one_column":
        return dout * (np.arange(case.out_dim) == edge(rng, case.out_dim))
    if case.upstream == "one_row":
        return dout * (np.arange(case.q_len) == edge(rng, case.q_len))[:, None]
    return dout if case.dtype == "float16" else dout * PAST_FLOAT16.get(case.upstream, 1)


def junk(rng: Generator, *shape: int) -> Array:
    return np.rint((rng.random(shape, dtype=np.float32) * 2 - 1) * JUNK)
