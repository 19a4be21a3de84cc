"""Small random calls for each correct kernel."""

from math import inf

import torch

from .calls import BF16, F16, F32, FP8, cache_call, dense_call, ints, noise, packed_call, slopes


def some(rng, **options):
    return {name: value for name, value in options.items() if rng.random() < 0.4}


def common(rng):
    """A dtype, a pair of head counts, and the options that all three kernels take."""
    window = rng.choice([None, 0, 2, 5]), rng.choice([None, 0, 3])
    options = some(rng, causal=True, window=window, scale=rng.choice([0.0, -0.4, 0.7]), softcap=2.0)
    return rng.choice([F32, F16, BF16]), rng.choice([(1, 1), (2, 2), (4, 2), (3, 1)]), options


def head_options(rng, heads):
    return some(rng, alibi_slopes=slopes(heads), sinks=noise(heads), return_lse=True)


def dense(rng):
    dtype, heads, options = common(rng)
    q_len, kv_len = rng.randint(1, 5), rng.randint(1, 8)
    bias = noise(heads[0], q_len, kv_len, seed=rng.getrandbits(16))
    options |= head_options(rng, heads[0]) | some(
        rng,
        mask=noise(2, 1, q_len, kv_len, seed=rng.getrandbits(16)) > -0.7,
        bias=bias.masked_fill(bias < -1, -inf).to(dtype),
        kv_lens=ints(rng.randint(0, kv_len) for _ in range(2)),
        key_mask=noise(2, kv_len, seed=rng.getrandbits(16)) > -0.7,
        chunk=rng.randint(2, 5),
    )
    return dense_call(dtype, heads, (q_len, kv_len), 8, batch=2, value_dim=6, backward=True, **options)


def packed(rng):
    dtype, heads, options = common(rng)
    q_lens, k_lens = ([rng.randint(0, 5) for _ in range(3)] for _ in range(2))
    return packed_call(dtype, heads, q_lens, rng.choice([None, k_lens]), 8, backward=True, **options)


def cache(rng):
    dtype, heads, options = common(rng)
    options |= head_options(rng, heads[0]) | some(rng, storage=rng.choice([torch.int8, FP8]))
    kv_lens, page_size = [rng.randint(0, 9) for _ in range(3)], rng.choice([None, 1, 4])
    if page_size and rng.random() < 0.4:
        q_lens = [rng.randint(0, min(n, 4)) for n in kv_lens]
    else:
        q_lens = rng.randint(1, 3)
        options["append"] = "storage" not in options and rng.random() < 0.5
    return cache_call(dtype, heads, q_lens, kv_lens, 8, page_size=page_size, **options)
