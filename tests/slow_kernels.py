"""Kernels that are slow, that compile, or that take only small inputs."""

import time

import torch
from torch.nn.functional import scaled_dot_product_attention

import attncheck
from zoo import plain


def slow_by_size(q, k, v, *, causal=False):
    """As on an interpreter: a second for a million scores."""
    time.sleep(q[..., 0].numel() * k.shape[2] * 1e-6)
    return plain(q, k, v, causal=causal)


def declines_past_16_keys(q, k, v):
    if k.shape[2] > 16:
        raise NotImplementedError("one tile only")
    return plain(q, k, v)


declares_16_keys = attncheck.backend(declines_past_16_keys, max_kv_len=16)


def declines_much(q, k, v, *, causal=False, window=None, softcap=None):
    if q.requires_grad or k.requires_grad or v.requires_grad or not k.is_contiguous() or q.shape[3] not in (32, 64):
        raise NotImplementedError("not that")
    if window and softcap:
        raise NotImplementedError("not both")
    return plain(q, k, v, causal=causal, window=window, softcap=softcap)


@attncheck.backend(compiles=True)
def compiles(q, k, v, *, causal=False, mask=None, window=None, softcap=None):
    return plain(q, k, v, causal=causal, mask=mask, window=window, softcap=softcap)


@attncheck.backend(compiles=True)
def compiles_and_drops_the_cap(q, k, v, *, causal=False, mask=None, window=None, softcap=None, sinks=None):
    return plain(q, k, v, causal=causal, mask=mask, window=window, sinks=sinks)


@attncheck.backend(dtypes=["bfloat16"], head_dims=[64], backward=False)
def nan_past_32768_tokens(q, k, v):
    """As xformers#719. It is fused, so that it needs no memory for the scores."""
    out = scaled_dot_product_attention(q, k, v, enable_gqa=True)
    return out.masked_fill(torch.arange(q.shape[2])[:, None] >= 32768, torch.nan) if k.shape[2] > 32768 else out


def compiled_by_dynamo(q, k, v, *, causal=False):
    def attend(q, k, v, causal):
        scores = q @ k.mT * q.shape[3] ** -0.5
        if causal:
            scores = scores + torch.full_like(scores, -torch.inf).triu(1 + k.shape[2] - q.shape[2])
        return scores.softmax(-1) @ v

    return torch.compile(attend, backend="eager", fullgraph=True)(q, k, v, causal)
