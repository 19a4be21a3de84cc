"""Backends that a careless harness would pass though they are broken, or blame though they are right."""

import ctypes
import math
import os
import signal
import time
from pathlib import Path

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

import attncheck
import zoo
from attncheck.adapters import sdpa

plain = zoo.plain


def ands_floats_when_causal(q, k, v, *, causal=False):
    return plain(q & q if causal else q, k, v)


def declines_causal(q, k, v, *, causal=False, scale=None):
    if causal:
        raise NotImplementedError("no causal yet")
    return plain(q, k, v, scale=scale)


lacks_causal = attncheck.backend(declines_causal, without=["causal"])
lacks_causal_on_a_cpu = attncheck.backend(declines_causal, without_on={"cpu": ["causal"]})
lacks_causal_on_a_gpu = attncheck.backend(declines_causal, without_on={"cuda": ["causal"]})


@attncheck.backend(accepts=lambda case: not case.causal)
def rules_causal_out(q, k, v, *, causal=False):
    return plain(q, k, v)


@attncheck.backend(variants=["plain", "fused"])
def declines_a_variant(q, k, v, *, variant):
    if variant == "fused":
        raise NotImplementedError("not built")
    return plain(q, k, v)


def declines_dropout(q, k, v, *, dropout_p=0.0):
    if dropout_p:
        raise NotImplementedError("no dropout yet")
    return plain(q, k, v)


def names_pages_without_lengths(q, k, v, *, block_table=None):
    return plain(q, k, v)


def runs_out_of_memory_past_16_keys(q, k, v):
    if k.shape[2] > 16:
        raise torch.OutOfMemoryError("CUDA out of memory")
    return plain(q, k, v)


def asks_for_petabytes(q, k, v):
    if q.shape[2] >= 256 and k.shape[2] >= 256:
        torch.empty(2**50)
    return plain(q, k, v)


def raises_for_gradients(q, k, v):
    if q.requires_grad or k.requires_grad or v.requires_grad:
        raise RuntimeError("the saved tensors do not fit together")
    return plain(q, k, v)


forward_only = attncheck.backend(raises_for_gradients, backward=False)


def never_has_a_grad_fn(q, k, v):
    return plain(q, k, v).detach()


def detaches_when_causal(q, k, v, *, causal=False):
    out = plain(q, k, v, causal=causal)
    return out.detach() if causal and not os.environ.get("ZOO_FIXED") else out


def takes_anything(q, k, v, **kwargs):
    return plain(q, k, v, **kwargs)


def _logged(function):
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


@_logged
def behind_a_bare_decorator(q, k, v, *, causal=False):
    return plain(q, k, v)


@attncheck.backend(approximate=0.05)
def approximate_and_nan(q, k, v):
    return plain(q, k, v) * math.nan


def reentrant_checkpoint(q, k, v, *, causal=False):
    return checkpoint(lambda *inputs: plain(*inputs, causal=causal), q, k, v, use_reentrant=True)


def sdpa_that_zeroes_nan_in_v(q, k, v, *, causal=False):
    return sdpa.dispatched(q, k, v.nan_to_num(), causal=causal)


def top_left_through_sdpa(q, k, v, *, causal=False, mask=None):
    group = q.shape[1] // k.shape[1]
    k, v = (x.repeat_interleave(group, 1) for x in (k, v))
    if causal and mask is not None:
        raise NotImplementedError("one or the other")
    if mask is not None:
        mask = mask.expand(*q.shape[:3], k.shape[2]).contiguous()
    return scaled_dot_product_attention(q.contiguous(), k.contiguous(), v.contiguous(), mask, is_causal=causal)


def slightly_off_in_float16(q, k, v):
    """By less than bfloat16 can show."""
    return plain(q, k, v) * (1.01 if q.dtype == torch.float16 else 1)


def slow_with_scale_from_v(q, k, v, *, scale=None):
    time.sleep(0.03)
    return plain(q, k, v, scale=v.shape[3] ** -0.5 if scale is None else scale)


def takes_the_root_of_scale(q, k, v, *, scale=None):
    return plain(q, k, v, scale=scale and abs(scale) ** 0.5)


def segfaults_on_a_sentinel(q, k, v, *, bias=None):
    if bias is not None and (bias < -1e4).all():
        ctypes.string_at(0)
    return plain(q, k, v, bias=bias)


def refuses_nan(q, k, v, *, mask=None):
    if k.isnan().any():
        raise ValueError("k has NaN")
    return plain(q, k, v, mask=mask)


def declines_with_a_path(q, k, v):
    if k.shape[2] > 16:
        raise NotImplementedError(f"no kernel in {Path.home()}/kernels")
    return plain(q, k, v)


def hangs_past_70_keys(q, k, v, *, causal=False):
    if k.shape[2] > 70:
        time.sleep(1000)
    return plain(q, k, v, causal=causal)


def top_left_and_hangs_past_70_keys(q, k, v, *, causal=False):
    if k.shape[2] > 70:
        time.sleep(1000)
    return plain(q, k, v, mask=torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril() if causal else None)


def _leave_a_child():
    """As a compiler's pool of workers does. Its id goes into the file that $CHILDREN names."""
    child = os.fork()
    if not child:
        time.sleep(1000)
        os._exit(0)
    with open(os.environ.get("CHILDREN", os.devnull), "a") as children:
        print(child, os.getpid(), file=children)


def segfaults_beside_a_child(q, k, v, *, causal=False):
    if causal:
        _leave_a_child()
        ctypes.string_at(0)
    return plain(q, k, v)


def waits_beside_a_child(q, k, v):
    _leave_a_child()
    time.sleep(1000)


class _LostDevice(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, *arguments, **options):
        raise RuntimeError("an illegal memory access was encountered\nIt may be reported at another call.")


@attncheck.backend(setup=lambda: time.sleep(2))
def loses_its_device_when_causal(q, k, v, *, causal=False, scale=None):
    """As on a GPU, the faulty call itself returns, and all work after it raises. It also ignores its scale."""
    out = plain(q, k, v, causal=causal)
    if causal:
        _LostDevice().__enter__()
    return out


def dies_of_a_real_time_signal(q, k, v, *, causal=False):
    if causal:
        os.kill(os.getpid(), signal.SIGRTMIN + 3)
    return plain(q, k, v)


def raises_at_length(q, k, v, *, causal=False):
    if causal:
        raise RuntimeError("compiling failed\n" + "    some line of the kernel\n" * 200 + "BLOCK must be a power of 2")
    return plain(q, k, v)


def fails_to_compile(q, k, v):
    warnings = "kernel.cpp:9:1: warning: unused variable\n" * 50
    raise RuntimeError(f"g++ failed\n{warnings}kernel.cpp:7:3: error: 'tile' was not declared\n{warnings}")


def broken_on_demand(q, k, v, *, causal=False):
    return plain(q, k, v, causal=causal and not os.environ.get("BROKEN"))


def loads_only_once(q, k, v, *, causal=False):
    """Its crash leaves a mark in the file that $MARK names, as a stale lock would."""
    if causal:
        Path(os.environ["MARK"]).touch()
        os.abort()
    return plain(q, k, v)


if os.path.exists(os.environ.get("MARK", "")):
    raise RuntimeError("the lock is held")
