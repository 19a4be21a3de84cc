"""The right answer to a call, in the shapes that the backend returns, with what each element may be off by."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from attncheck.harness.data.dtypes import FORMATS, Array
from attncheck.harness.data.evidence import ANY_FINITE
from attncheck.kernels.call import Call
from attncheck.kernels.contract import Spec
from attncheck.kernels.measures import summed_to
from attncheck.kernels.oracle import reference
from attncheck.kernels.oracle.bound import Arithmetic, backward_bound, forward_bound
from attncheck.kernels.oracle.problem import Problem, appended_slots, cache_after, unfold

ANYTHING = math.inf
SENTINEL = -1e4
ON_DEVICE_FROM = 2**18  # scores; below it the transfers cost more than the GPU saves


class Range(NamedTuple):
    value: Array
    allowed: Array


@dataclass(frozen=True)
class Answer:
    ranges: dict[str, Range]
    sharp: bool  # the bound is narrow enough somewhere to show a fault
    overflows: bool  # q.k leaves the input dtype, which the contract leaves open
    empty_rows: bool


@dataclass(frozen=True)
class Expected(Answer):
    """With the working, which is too much to keep for a large call."""

    problem: Problem
    weights: Array


def expect(
    call: Call, spec: Spec, problem: Problem | None = None, grads: bool = True, device: str | None = None
) -> Expected:
    """`problem` replaces the call's own meaning, to see what a rival explanation predicts."""
    p = problem or unfold(call, spec)
    a = Arithmetic.of(call.case.dtype, spec)
    largest = FORMATS[call.case.dtype].largest
    got = _solved(p, a, call.case.group, grads, device)

    undefined = _sentinel_rows(p) & got["has_keys"]
    if spec.empty_rows == "undefined":
        undefined = undefined | ~got["has_keys"]
    ranges = {"out": Range(got["out"], got["out_error"])}
    if call.options.get("return_lse"):
        leaves_sinks_out = p.sinks is not None and spec.lse_sinks == "excluded"
        source = _solved(replace(p, sinks=None), a, call.case.group, False, device) if leaves_sinks_out else got
        lse = Range(source["lse"], source["lse_error"])
        if spec.lse_alibi == "shifted" and p.alibi is not None:
            lse = _shifted_by_alibi(lse, p, call, a)
        ranges["lse"] = _declared_lse(*lse, spec)
    if undefined.any():
        for name, (value, allowed) in ranges.items():
            ranges[name] = Range(value, np.where(undefined if name == "out" else undefined[..., 0], ANYTHING, allowed))
    sharp = bool((ranges["out"].allowed <= 0.5 * got["value_size"] + 4 * a.eta * p.k.shape[2]).any())
    # Where rounding alone could overflow a recomputed weight, inf * 0 may put NaN in any gradient.
    if "dq" in got and not undefined.any() and got["weight_error"] < 1e4:
        for name in call.case.grads:
            shape = got["dq"].shape if name == "q" else call[name].shape
            value, allowed = (summed_to(shape, got[key]) for key in (f"d{name}", f"d{name}_error"))
            if name == "bias":  # it is stored in the bias's own dtype
                stored = FORMATS[call.tensors["bias"].dtype]
                allowed = allowed + stored.roundoff * abs(value) + stored.underflow * (allowed > 0)
            # A gradient near the end of the dtype's range may overflow on the way.
            ranges[f"d{name}"] = Range(value, np.where(abs(value) + allowed < largest / 4, allowed, ANYTHING))
    if call.rows is not None:
        ranges = {name: _on_all_rows(name, judged, call) for name, judged in ranges.items()}
    if "k_new" in call:
        ranges |= cache_ranges(call, spec)
    product = max(float(got["largest_product"]), float(p.q_size.max())) * max(1.0, abs(p.scale))
    overflows = not spec.float32_scores and product > largest / 2
    return Expected(ranges, sharp, overflows, not got["has_keys"].all(), p, got["weights"])


def whichever_are_dropped(expected: Answer) -> dict[str, Range]:
    """What dropout leaves certain: the LSE, a finite output, and 0 where no visible value is anything else."""
    value, allowed = expected.ranges["out"]
    loose = Range(np.zeros_like(value), np.where(allowed > 0, np.maximum(allowed, ANY_FINITE), 0.0))
    return {name: judged for name, judged in expected.ranges.items() if name == "lse"} | {"out": loose}


def _solved(p: Problem, a: Arithmetic, group: int, grads: bool, device: str | None) -> dict[str, Array]:
    with np.errstate(all="ignore"):
        if device is None:
            return _solve(p, a, group, grads)
        return {name: array.cpu().numpy() for name, array in _solve(_moved_to(device, p), a, group, grads).items()}


def _solve(p: Problem, a: Arithmetic, group: int, grads: bool) -> dict[str, Array]:
    f = reference.forward(p)
    fb = forward_bound(p, f, a)
    solved = {
        "out": f.out,
        "out_error": fb.out,
        "lse": reference.log_sum_exp(p, f),
        "lse_error": (fb.lse + 2 * a.score_u * abs(f.lse))[..., 0],
        "weights": f.weights,
        "has_keys": f.has_keys,
        "value_size": fb.value_size,
        "largest_product": fb.product_size.max(),
    }
    if grads and p.dout is not None:
        b = reference.backward(p, f)
        solved |= {"dq": b.dq, "dk": b.dk, "dv": b.dv, "dbias": b.dscores}
        solved |= {f"{name}_error": error for name, error in backward_bound(p, f, fb, b, a, group).items()}
    return solved


def _moved_to(device: str, p: Problem) -> Problem:
    import torch

    arrays = {name: value for name, value in vars(p).items() if isinstance(value, np.ndarray)}
    return replace(p, **{name: torch.tensor(array, device=device) for name, array in arrays.items()})  # type: ignore[arg-type]


def _sentinel_rows(p: Problem) -> Array:
    """Rows whose every visible key is pushed down so far that the contract calls the result a note."""
    added = sum(term for term in (p.bias, p.alibi) if term is not None)
    if np.min(added) > SENTINEL:
        return np.False_
    return ~(p.visible & (added > SENTINEL)).any(-1, keepdims=True)


def _shifted_by_alibi(lse: Range, p: Problem, call: Call, a: Arithmetic) -> Range:
    """Where a query sees no later key and has no left edge, a kernel may add slope * key, not -slope * distance."""
    left, right = call.options.get("window", (None, None))
    sees_no_later_key = (call.options.get("causal") and "prefix_lens" not in call) or right == 0
    if not sees_no_later_key:
        return lse
    if left is None:
        return Range(lse.value + p.alibi_shift, lse.allowed + (2 * a.score_u + 4 * a.e) * abs(p.alibi_shift))
    if left >= max(keys for _, keys in call.case.lengths):  # a kernel may take an edge this far off for none
        return Range(lse.value, np.full_like(lse.allowed, ANY_FINITE))
    return lse


def _declared_lse(lse: Array, allowed: Array, spec: Spec) -> Range:
    empty = lse == -np.inf
    unit = 1.0 if spec.lse_base == "e" else math.log(2)
    value = np.where(empty, {"inf": np.inf, "zero": 0.0}.get(spec.empty_lse, -np.inf), lse / unit)
    return Range(value, np.where(empty, ANYTHING if spec.empty_lse == "undefined" else 0.0, allowed / unit))


def _on_all_rows(name: str, judged: Range, call: Call) -> Range:
    if name not in ("out", "lse", "dq"):
        return judged
    shape = (*call["q"].shape[:3], *judged.value.shape[3:])
    open_rows = name == "lse" or _may_have_sentinel_rows(call)  # an LSE may rightly be infinite
    value, allowed = np.zeros(shape), np.full(shape, ANYTHING if open_rows else ANY_FINITE)
    value[:, :, call.rows], allowed[:, :, call.rows] = judged
    return Range(value, allowed)


def _may_have_sentinel_rows(call: Call) -> bool:
    """Without unfolding the rows that are not sampled."""
    lowest = 0.0
    if "bias" in call:
        lowest += float(call["bias"].min(initial=0.0, where=call["bias"] > -np.inf))
    if "alibi_slopes" in call:
        lowest -= float(call["alibi_slopes"].max()) * (call.case.q_len + call.case.kv_len)
    return lowest <= SENTINEL


def cache_ranges(call: Call, spec: Spec) -> dict[str, Range]:
    cache, a = cache_after(call), Arithmetic.of(call.case.dtype, spec)
    k_allowed, slots = np.zeros(cache["k"].shape), appended_slots(call)
    if "rotary_cos" in call:
        k_allowed[slots] = (2 * a.u + 2 * a.e) * cache["k_size"][slots] + 3 * a.eta
    return {"k": Range(cache["k"], k_allowed), "v": Range(cache["v"], np.zeros(cache["v"].shape))}
