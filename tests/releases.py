"""Releases of one kernel, for the gate. $KERNEL names the one that `attention` is."""

import ctypes
import itertools
import math
import os
import random

import torch

import zoo

plain = zoo.plain
_calls = itertools.count(1)
_outputs = []


def attention(q, k, v, *, causal=False, scale=None):
    return globals()[os.environ["KERNEL"]](q, k, v, causal=causal, scale=scale)


def raises_past_16_keys(q, k, v, **options):
    if k.shape[2] > 16:
        raise RuntimeError("too many keys")
    return plain(q, k, v, **options)


def declines_past_16_keys(q, k, v, **options):
    if k.shape[2] > 16:
        raise NotImplementedError("too many keys")
    return plain(q, k, v, **options)


def wrong_past_16_keys(q, k, v, **options):
    return plain(q, k, v, **options) * (1.5 if k.shape[2] > 16 else 1)


def wronger_past_16_keys(q, k, v, **options):
    return plain(q, k, v, **options) * (-3 if k.shape[2] > 16 else 1)


def nan_past_16_keys(q, k, v, **options):
    return plain(q, k, v, **options) * (math.nan if k.shape[2] > 16 else 1)


def segfaults_past_16_keys(q, k, v, **options):
    return ctypes.string_at(0) if k.shape[2] > 16 else plain(q, k, v, **options)


def garbage_past_16_keys(q, k, v, **options):
    return plain(q, k, v, **options) + (random.SystemRandom().uniform(1, 1000) if k.shape[2] > 16 else 0)


def wrong_past_16_keys_and_segfaults_if_causal(q, k, v, *, causal, scale):
    if causal and k.shape[2] > 16:
        ctypes.string_at(0)
    return wrong_past_16_keys(q, k, v, causal=causal, scale=scale)


def wrong_past_16_keys_and_wronger_if_causal(q, k, v, *, causal, scale):
    return (wronger_past_16_keys if causal else wrong_past_16_keys)(q, k, v, causal=causal, scale=scale)


def wrong_in_float16(q, k, v, **options):
    return plain(q, k, v, **options) * (1.5 if q.dtype == torch.float16 else 1)


def wrong_in_float16_and_raises_past_16_keys(q, k, v, **options):
    return raises_past_16_keys(q, k, v, **options) * (1.5 if q.dtype == torch.float16 else 1)


def wrong_once_in_200(q, k, v, **options):
    return plain(q, k, v, **options) + (next(_calls) % 200 == 0)


def wrong_once_in_3(q, k, v, **options):
    return plain(q, k, v, **options) + (next(_calls) % 3 == 0)


def wrong_once_in_3_and_past_16_keys(q, k, v, **options):
    return wrong_past_16_keys(q, k, v, **options) + (next(_calls) % 3 == 0)


def seldom_wrong_past_16_keys(q, k, v, **options):
    return (plain if next(_calls) % 7 else wrong_past_16_keys)(q, k, v, **options)


def wrong_just_once(q, k, v, **options):
    """Its mark is the file that $MARK names."""
    # With NaN in the inputs it would be right, and the output of a call between forward and backward is not read.
    is_judged = not any(x.isnan().any() or x.requires_grad for x in (q, k, v))
    if next(_calls) >= 100 and is_judged and not os.path.exists(os.environ["MARK"]):
        open(os.environ["MARK"], "w").close()
        return plain(q, k, v, **options) * math.nan
    return plain(q, k, v, **options)


def differs_once(q, k, v):
    """By one bit, the first time that it gets the same call twice running."""
    out = plain(q, k, v)
    is_repeat = bool(_outputs) and torch.equal(_outputs.pop(), out)
    _outputs.append(out.detach().clone())
    if is_repeat and out.any() and not out.requires_grad and next(_calls) == 1:
        return torch.nextafter(out, torch.zeros_like(out))
    return out


def hardly_runs(q, k, v, *, causal, scale):
    if q.dtype != torch.float32 or q.shape[2] > 1 or causal:
        raise TypeError("build_mask() missing 1 required positional argument")
    return plain(q, k, v, scale=scale)
