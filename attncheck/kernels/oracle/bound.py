"""What rounding can do to each element of the reference. docs/bound.md derives every term."""

import math
from typing import NamedTuple

from attncheck.harness.data.dtypes import FORMATS, Array
from attncheck.kernels.contract import Spec
from attncheck.kernels.oracle.problem import Problem
from attncheck.kernels.oracle.reference import Backward, Forward, library_of, row_sum, transposed

LARGEST_EXPONENT = 60.0  # past it a weight is simply unknown
BLOCK = 2**16  # elements of V, which a processor's cache holds


class Arithmetic(NamedTuple):
    u: float  # unit roundoff of inputs, weights and outputs
    score_u: float  # of scores
    e: float  # of accumulators
    eta: float  # absolute error of an underflow
    tanh: float
    merges: int

    def weight_eta(self, largest_weight: Array) -> Array:
        """A weight may underflow after the division by the row's sum, and before it, when the largest one is 1.

        A vector exp flushes on its rounded exponent, which is up to twice the smallest normal number.
        """
        return (self.eta * (1 + largest_weight)).clip(2.0**-125, None)

    @staticmethod
    def of(dtype: str, spec: Spec) -> "Arithmetic":
        # In float64 the reference itself rounds as much as the kernel does.
        e = 2.0**-51 if dtype == "float64" else 2.0**-24
        tf32 = spec.tf32 and dtype == "float32"
        u = 2.0**-10 if tf32 else max(e, FORMATS[dtype].roundoff)
        score_u = e if spec.float32_scores and not tf32 else u
        return Arithmetic(u, score_u, e, FORMATS[dtype].underflow, 2.0**-11 * spec.approx_tanh, spec.half_merges)


class ForwardBound(NamedTuple):
    product_size: Array  # sum of |q||k|, unscaled
    score: Array
    weight: Array
    out: Array
    lse: Array
    value_size: Array  # sum of weight * |v|: what the output's error is small against


def forward_bound(p: Problem, f: Forward, a: Arithmetic) -> ForwardBound:
    xp = library_of(p.q)
    product_size = p.q_size @ transposed(p.k_size)
    delta = _score_error(p, f, a, product_size)
    sink_delta = _sink_error(p, a, f.lse)
    # By Jensen's inequality the perturbed normaliser is at least exp(-mean_delta) of the true one.
    mean_delta = row_sum(f.weights * delta) + f.sink_weight * sink_delta
    w = _moved(f.log_weights, delta, mean_delta) * p.visible
    w_sink = 0.0 if p.sinks is None else _moved(p.sinks - f.lse, sink_delta, mean_delta)
    w_total = row_sum(w) + w_sink

    # Centring V keeps the expanded variance from cancelling.
    high, low = xp.amax(p.v, axis=-2, keepdims=True), xp.amin(p.v, axis=-2, keepdims=True)
    centre = (high + low) / 2
    moved, moved_square, moved_size, value_size, seen = _sums_over_keys(p, f, w, centre)
    out = f.out - centre
    square = moved_square + row_sum(w) * out * out
    variance = (square - 2 * out * moved).clip(0, None) + square * 2.0**-45 + w_sink * f.out * f.out
    shift = xp.minimum(xp.sqrt(w_total * variance), moved_size + w_total * abs(f.out))
    if p.sinks is not None:
        high, low = high.clip(0, None), low.clip(None, 0)
    shift = xp.minimum(shift, xp.maximum(abs(high - f.out), abs(f.out - low)))

    n = p.k.shape[-2]
    relative = _summing_error(p, a, f.lse)
    size = xp.minimum(value_size + moved_size, xp.maximum(abs(high), abs(low)))
    out_error = shift + relative * size + a.weight_eta(_largest_weight(f)) * seen + 2 * a.eta * (seen > 0)
    if p.v_scale is not None:
        # A kernel may round weight * v_scale, so that a weight underflows at eta / v_scale. One eta is counted above.
        extra_underflow = a.eta * (1 / p.v_scale - 1).clip(0, None)
        out_error += xp.minimum(f.weights + w, extra_underflow) @ abs(p.v)

    lse_error = xp.maximum(mean_delta, xp.log1p(w_total)) + 3 * a.u + (8 + 2 * n + 4 * abs(f.lse)) * a.e
    # Where a weight was cut off as unknown, only the largest score error still bounds the LSE.
    lse_error = xp.where(w_total > 1e20, xp.amax(delta, axis=-1, keepdims=True) + lse_error, lse_error)
    return ForwardBound(product_size, delta, w, out_error, lse_error, value_size)


def _largest_weight(f: Forward) -> Array:
    """Of each row, the sink included."""
    return library_of(f.weights).amax(f.weights, axis=-1, keepdims=True).clip(f.sink_weight, None)


def _sums_over_keys(p: Problem, f: Forward, w: Array, centre: Array) -> list[Array]:
    """Block by block, since each pass over a long cache would otherwise wait for memory."""
    xp, keys = library_of(p.v), p.v.shape[-2]
    step = max(512, BLOCK // math.prod(centre.shape))
    sums: list[Array] = [0.0] * 5
    for block in (slice(start, start + step) for start in range(0, keys, step)):
        v, size, moved = p.v[..., block, :] - centre, abs(p.v[..., block, :]), w[..., block]
        seen = xp.asarray(p.visible[..., block], dtype=v.dtype) @ (size + (size > 0))
        terms = (moved @ v, moved @ (v * v), moved @ size, f.weights[..., block] @ size, seen)
        sums = [total + term for total, term in zip(sums, terms, strict=True)]
    return sums


def equal_weights_bound(p: Problem, a: Arithmetic, total: Array, sum_of_sizes: Array) -> Array:
    """`forward_bound` of the output where q is 0, with each key's error raised to the largest.

    `total` is the softmax's denominator, and `sum_of_sizes` that of |v| over the visible keys.
    """
    xp = library_of(total)
    lse = xp.log(total)
    largest_key = xp.amax(row_sum(p.k_size), axis=-2, keepdims=True)
    delta = a.eta * max(1.0, abs(p.scale)) * (largest_key + 1) + 4 * a.e + a.score_u * (1 + abs(lse))
    delta = xp.maximum(delta + (4 * a.e + a.eta) * (p.softcap or 0), _sink_error(p, a, lse))
    moved = delta * xp.exp(2 * delta)  # of each weight, relative to it
    relative = 2 * moved + _summing_error(p, a, lse) * (1 + moved)
    largest_weight = (1 if p.sinks is None else xp.exp(p.sinks).clip(1, None)) / total
    underflow = a.weight_eta(largest_weight) * (sum_of_sizes + p.k.shape[-2]) + 2 * a.eta
    return relative * sum_of_sizes / total + underflow * (sum_of_sizes > 0)


def _sink_error(p: Problem, a: Arithmetic, lse: Array) -> Array:
    return 0.0 if p.sinks is None else (a.score_u + 4 * a.e) * (1 + abs(p.sinks) + abs(lse))


def _summing_error(p: Problem, a: Arithmetic, lse: Array) -> Array:
    """Relative to the sum of weight * |v|."""
    roundings = 3 + a.merges + 2 * (p.sinks is not None) + min(p.input_roundings, 2)
    return roundings * a.u + (8 + 2 * p.k.shape[-2] + abs(lse)) * a.e


def _score_error(p: Problem, f: Forward, a: Arithmetic, product_size: Array) -> Array:
    u, e, dim = a.score_u, a.e, p.q.shape[-1]
    delta = product_size * ((3 * u + p.input_roundings * a.u + dim * e) * abs(p.scale))
    underflow = a.eta * max(1.0, abs(p.scale))
    delta += underflow * (transposed(row_sum(p.k_size)) + 1) + underflow * row_sum(p.q_size) + (u + 4 * e)
    if p.softcap:
        delta += (3 * u + a.tanh) * abs(f.capped) + (4 * e + a.eta) * p.softcap
    if p.bias is not None:
        delta += a.u * abs(p.bias)
    if p.alibi is not None:
        delta += 4 * u * abs(p.alibi) + 2 * e * p.alibi_reach
    additions = (p.bias is not None) + (p.alibi is not None)
    # The second term is the rounding of score - max, which matters only where the weight is small.
    delta += (additions * u + 4 * e) * abs(f.scores) + u * abs(f.scores - f.lse)
    return delta * p.visible


def _moved(log_weight: Array, own_error: Array, normaliser_error: Array) -> Array:
    """At least weight * expm1(own_error) * exp(normaliser_error), in logs so that 0 * inf cannot arise."""
    exponent = (log_weight + own_error + normaliser_error).clip(-300, LARGEST_EXPONENT)
    return library_of(exponent).exp(exponent) * own_error.clip(None, 1)


def backward_bound(
    p: Problem, f: Forward, fb: ForwardBound, b: Backward, a: Arithmetic, group: int
) -> dict[str, Array]:
    xp = library_of(p.q)
    rows, n, dim = p.q.shape[-2], p.k.shape[-2], p.v.shape[-1]
    dout = abs(p.dout)
    # Backward may recompute each weight from a score and an LSE that are off in opposite directions.
    drift = fb.score + fb.lse
    weight_error = (_moved(f.log_weights, drift, 0.0) + a.weight_eta(_largest_weight(f))) * p.visible
    weight_error += (2 + a.merges) * a.u * f.weights
    weight = f.weights + weight_error

    dweight_size = dout @ transposed(abs(p.v))
    dweight_error = (a.u + dim * a.e) * dweight_size + a.eta * (dweight_size > 0)
    row_size = row_sum(weight * dweight_size)
    row_error = xp.maximum(row_sum(dout * fb.out), row_sum(weight_error * abs(b.dweights)))
    row_error = row_error + (3 * a.u + (2 * dim + n) * a.e) * row_size + a.eta * dim * (row_size > 0)
    terms = abs(b.dweights) + abs(b.row_term)
    dscore_error = weight_error * abs(b.dweights - b.row_term)
    dscore_error += weight * (dweight_error + row_error + 3 * a.u * terms)
    # Autograd through `scores - max` sends the rounding of a whole row's sum to the row's largest key.
    top = xp.amax(f.log_weights - fb.score, axis=-1, keepdims=True)
    residue = row_sum(weight * terms)
    dscore_error += (f.log_weights + fb.score >= top) * p.visible * (4 * a.u * residue)
    dscore_error += (n * f.weights).clip(None, 1) * ((8 + n**0.5) * a.e * residue)
    # Autograd through a merge of splits adds and takes away a split's own row term, which may be far larger.
    split_term = xp.minimum(weight * xp.amax(dweight_size * p.visible, axis=-1, keepdims=True), row_size)
    dscore_error += (2 * a.u + (8 + dim + n**0.5) * a.e) * split_term
    dscore_error += a.eta * (dscore_error > 0)

    dscore_size = abs(b.dscores) + dscore_error
    product_error = dscore_error
    if p.softcap:
        slope_error = (2 * fb.score / p.softcap + 3 * a.u).clip(None, 1)
        product_error = dscore_error * b.cap_slope + dscore_size * slope_error

    def summed(error: Array, size: Array, factor: Array, count: int, roundings: int) -> Array:
        """The error of a matrix product of `count` terms whose left factor is off by `error`."""
        total = (error + (roundings * a.u + 2 * count * a.e) * size) @ factor
        total += a.eta * (count + 2) * (total > 0)
        return total

    scale = abs(p.scale)
    product_error = product_error * scale + a.eta * (product_error > 0)
    product_size = dscore_size * scale
    if p.softcap and p.softcap > 1:
        # A kernel may round this over the cap, so that it underflows at eta * cap. One eta is counted above.
        product_error += product_size.clip(None, a.eta * (p.softcap - 1))
    q_size, k_size = p.q_size + a.eta / (scale or 1.0), p.k_size + a.eta / (scale or 1.0)
    return {
        "dq": summed(product_error, product_size, k_size, n, 4),
        "dk": summed(transposed(product_error), transposed(product_size), q_size, rows * group, 3 + group),
        "dv": summed(transposed(weight_error), transposed(weight), dout, rows * group, 1 + group),
        "weight": weight_error.max(),
        "dbias": dscore_error + (3 * a.u + rows * p.q.shape[0] * p.q.shape[1] * a.e) * dscore_size,
    }
