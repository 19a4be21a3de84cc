"""What a claim reads from the results of its calls, earliest first.

Saved findings name these functions and repro scripts embed them, so they use only array methods.
"""

from collections.abc import Callable
from typing import Any

Results = list[dict[str, Any]]


def output(results: Results, name: str) -> Any:
    return results[-1][name]


def change(results: Results, name: str) -> Any:
    return results[-1][name] - results[-2][name]


def last_minus_both_before(results: Results, name: str) -> Any:
    return results[-1][name] - results[-2][name] - results[-3][name]


def distance(results: Results, name: str, right: Any) -> Any:
    return ((results[-1][name] - right) ** 2).sum(keepdims=True) ** 0.5


def is_nan(results: Results, name: str) -> Any:
    return (results[-1][name] != results[-1][name]) * 1.0


def kept_weights(results: Results, name: str, if_kept: Any) -> Any:
    return results[-1][name] + (results[-1][name] == 0) * if_kept


def dropped_share(results: Results, name: str, counted: Any) -> Any:
    return ((results[-1][name] == 0) * counted).sum(keepdims=True) / counted.sum()


def same_fate_share(results: Results, name: str, first: Any, second: Any, back: Any) -> Any:
    fates = (results[-1][name] == 0).ravel()[first], (results[-1 - int(back)][name] == 0).ravel()[second]
    return (fates[0] == fates[1]).mean(keepdims=True)


def dv_against_forward_mask(results: Results, name: str, v: Any, dout: Any) -> Any:
    out = results[-1]["out"]
    return v.swapaxes(-1, -2) @ results[-1][name] - out.swapaxes(-1, -2) @ dout


def dq_against_forward_mask(results: Results, name: str, v: Any, dout: Any, weights: Any, scaled_k: Any) -> Any:
    weighted = results[-1]["out"] * dout
    dscores = weighted @ v.swapaxes(-1, -2) - weights * weighted.sum(-1, keepdims=True)
    return results[-1][name] - dscores @ scaled_k


def dk_against_forward_mask(results: Results, name: str, v: Any, dout: Any, weights: Any, scaled_q: Any) -> Any:
    weighted = results[-1]["out"] * dout
    dscores = weighted @ v.swapaxes(-1, -2) - weights * weighted.sum(-1, keepdims=True)
    return results[-1][name] - dscores.swapaxes(-1, -2) @ scaled_q


MEASURES: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        output,
        change,
        last_minus_both_before,
        distance,
        is_nan,
        kept_weights,
        dropped_share,
        same_fate_share,
        dv_against_forward_mask,
        dq_against_forward_mask,
        dk_against_forward_mask,
    )
}
