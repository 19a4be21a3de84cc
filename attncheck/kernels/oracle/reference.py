"""Attention in float64, written to be read. Runs on numpy arrays, or on torch tensors on a device."""

import importlib
import math
from types import ModuleType
from typing import NamedTuple

from attncheck.harness.data.dtypes import Array
from attncheck.kernels.oracle.problem import Problem

LOWEST = -1e300  # stands in for log(0) where -inf would turn a product into NaN


def library_of(array: Array) -> ModuleType:
    return importlib.import_module(type(array).__module__.partition(".")[0])


def row_sum(x: Array) -> Array:
    return x.sum(axis=-1, keepdims=True)


def transposed(x: Array) -> Array:
    return x.swapaxes(-1, -2)


class Forward(NamedTuple):
    capped: Array  # scale * q.k, after any soft cap
    scores: Array  # with bias and ALiBi, hidden keys included
    log_weights: Array
    weights: Array
    sink_weight: Array | float
    out: Array
    lse: Array  # [B,H,rows,1]; 0 on a row with no visible key and no sink
    has_keys: Array


class Backward(NamedTuple):
    """dk and dv are per query head; `dscores` is dbias before any broadcast axis is summed."""

    dweights: Array
    row_term: Array
    dscores: Array
    cap_slope: Array | float
    dq: Array
    dk: Array
    dv: Array


def forward(p: Problem) -> Forward:
    xp = library_of(p.q)
    capped = (p.q * p.scale) @ transposed(p.k)
    if p.softcap:
        capped = p.softcap * xp.tanh(capped / p.softcap)
    scores = capped
    for term in (p.bias, p.alibi):
        if term is not None:
            scores = scores + term
    logits = xp.where(p.visible, scores, LOWEST)
    peak = xp.amax(logits, axis=-1, keepdims=True)
    has_keys = peak > LOWEST
    peak = xp.where(has_keys, peak, 0.0) if p.sinks is None else xp.maximum(peak, p.sinks)
    logits = logits - peak
    weights = xp.exp(logits.clip(-300, None)) * p.visible  # exp is slow where it underflows
    sink = 0.0 if p.sinks is None else xp.exp(p.sinks - peak)
    total = row_sum(weights) + sink
    total = xp.where(total > 0, total, 1.0)
    weights, log_total = weights / total, xp.log(total)
    return Forward(capped, scores, logits - log_total, weights, sink / total, weights @ p.v, peak + log_total, has_keys)


def backward(p: Problem, f: Forward) -> Backward:
    dweights = p.dout @ transposed(p.v)
    row_term = row_sum(p.dout * f.out)
    dscores = f.weights * (dweights - row_term)
    cap_slope = 1 - (f.capped / p.softcap) ** 2 if p.softcap else 1.0
    dproducts = dscores * (cap_slope * p.scale)
    dq, dk = dproducts @ p.k, transposed(dproducts) @ p.q
    return Backward(dweights, row_term, dscores, cap_slope, dq, dk, transposed(f.weights) @ p.dout)


def log_sum_exp(p: Problem, f: Forward) -> Array:
    lse = f.lse if p.sinks is not None else library_of(p.q).where(f.has_keys, f.lse, -math.inf)
    return lse[..., 0]
