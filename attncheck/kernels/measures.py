"""What a kernel's claims read from the results of their calls. `harness/data/measures.py` has the rules."""

from collections.abc import Callable
from typing import Any

from attncheck.harness.data.measures import Results, change, output


def last_minus_both_before(results: Results, name: str) -> Any:
    return results[-1][name] - results[-2][name] - results[-3][name]


def distance(results: Results, name: str, right: Any) -> Any:
    return ((results[-1][name] - right) ** 2).sum(keepdims=True) ** 0.5


def is_nan(results: Results, name: str) -> Any:
    return (results[-1][name] != results[-1][name]) * 1.0


def is_zero_row(results: Results, name: str) -> Any:
    return (results[-1][name] == 0).all(-1, keepdims=True) * 1.0


def is_nan_or_in_zero_row(results: Results, name: str) -> Any:
    got = results[-1][name]
    return ((got != got) | (got == 0).all(-1, keepdims=True)) * 1.0


def kept_weights(results: Results, name: str, if_kept: Any) -> Any:
    return results[-1][name] + (results[-1][name] == 0) * if_kept


def dropped_share(results: Results, name: str, counted: Any) -> Any:
    return ((results[-1][name] == 0) * counted).sum(keepdims=True) / counted.sum()


def same_fate_share(results: Results, name: str, first: Any, second: Any, back: Any) -> Any:
    fates = (results[-1][name] == 0).ravel()[first], (results[-1 - int(back)][name] == 0).ravel()[second]
    return (fates[0] == fates[1]).mean(keepdims=True)


def summed_to(shape: tuple[int, ...], per_head: Any) -> Any:
    """Sums a gradient over the query heads of a group, and over broadcast axes."""
    if shape == per_head.shape:
        return per_head
    full = (1,) * (4 - len(shape)) + shape
    grouped = per_head.reshape(len(per_head), full[1], -1, *per_head.shape[2:]).sum(2)
    return grouped.sum(tuple(axis for axis in range(4) if full[axis] == 1), keepdims=True).reshape(shape)


def dv_against_forward_mask(results: Results, name: str, v: Any, dout: Any) -> Any:
    got = v.swapaxes(-1, -2) @ results[-1][name]
    return got - summed_to(got.shape, results[-1]["out"].swapaxes(-1, -2) @ dout)


def dscores_against_forward_mask(
    results: Results, name: str, q: Any, k: Any, v: Any, dout: Any, weights: Any, slope: Any
) -> Any:
    """`slope` is that of a score against q.k."""
    got, weighted = results[-1][name], results[-1]["out"] * dout
    dscores = weighted @ v.swapaxes(-1, -2) - weights * weighted.sum(-1, keepdims=True)
    if name == "dbias":
        return got - summed_to(got.shape, dscores)
    dproducts = dscores * slope
    return got - summed_to(got.shape, dproducts @ k if name == "dq" else dproducts.swapaxes(-1, -2) @ q)


MEASURES: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        output,
        change,
        last_minus_both_before,
        distance,
        is_nan,
        is_zero_row,
        is_nan_or_in_zero_row,
        kept_weights,
        dropped_share,
        same_fate_share,
        dv_against_forward_mask,
        dscores_against_forward_mask,
    )
}
# These read only what became of a NaN, so their claims hold under any declared arithmetic.
NAN_MEASURES = {function.__name__ for function in (is_nan, is_zero_row, is_nan_or_in_zero_row)}
