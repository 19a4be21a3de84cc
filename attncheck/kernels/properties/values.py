"""The output is a weighted mean of the visible values."""

import numpy as np

from attncheck.harness.data.evidence import ANY_FINITE
from attncheck.kernels.numbers.values import eighths
from attncheck.kernels.oracle.bound import Arithmetic
from attncheck.kernels.trial import Trial, invariant

FORWARD = ("grads", "return_lse")
LARGEST_STORED = 128  # in a quantised cache


@invariant(fixes={"values": "ones"}, without=["sinks"], weight=2, only_chooses_cases=True)
def row_sums(t: Trial) -> None:
    """Weights sum to 1 however the scores were rounded, so a constant V comes back at any logits."""
    t.run()


@invariant(fixes={"values": "one_hot"}, weight=5, only_chooses_cases=True)
def weights(t: Trial) -> None:
    """A one-hot V reads single weights out, with no sum for an error to hide in."""
    t.run()


@invariant(without=[*FORWARD, "sinks"], weight=0.5, same_shapes=True, supported=lambda s: not s.approximate)
def value_range(t: Trial) -> None:
    """Non-negative weights that sum to 1 keep the output between the least and the greatest visible value."""
    t.run()
    expected = t.expected()
    seen, v = expected.problem.visible, expected.problem.v
    if t.call.rows is not None or seen.size * v.shape[-1] > 2**18:
        return
    high = np.where(seen[..., None], v[:, :, None], -ANY_FINITE).max(3)
    low = np.where(seen[..., None], v[:, :, None], ANY_FINITE).min(3)
    judged = seen.any(-1, keepdims=True) & (expected.ranges["out"].allowed < ANY_FINITE)
    slack = _summing_error(t, np.maximum(abs(high), abs(low)))
    allowed = np.where(judged, (high - low) / 2 + slack, np.inf)
    t.claim("the output leaves the range of the visible values", (high + low) / 2, allowed)


@invariant(without=[*FORWARD, "v_layout", "nan_slots"], weight=0.5, supported=lambda s: not s.approximate)
def linearity(t: Trial) -> None:
    """V does not enter the weights, so out(a + b) is out(a) + out(b) even where the scores round badly."""
    names = [name for name in ("v", "v_new") if name in t.call]
    a, b = ({name: _exact_in_sums(t, t.call[name].shape) for name in names} for _ in range(2))
    for values in (a, b, {name: a[name] + b[name] for name in names}):
        t.run(call := t.call.changed(**values))
    # Either the weights are the same in all three calls, or each call is within its own bound.
    size = 16.0 * float(np.nanmax(call.get("v_scale", 1.0)))
    allowed = np.where(t.expected(call).ranges["out"].allowed < np.inf, _summing_error(t, size), np.inf)
    t.claim("the output is not linear in V", 0.0, allowed, measure="last_minus_both_before")


def _exact_in_sums(t: Trial, shape: tuple[int, ...]) -> np.ndarray:
    """Values of which the sum of two needs no rounding, in the dtype that V is stored in."""
    values = eighths(t.rng, *shape).clip(-4, 4)
    return np.rint(values) if t.case.storage else values


def _summing_error(t: Trial, size: np.ndarray | float) -> np.ndarray | float:
    """The part of the bound that does not come from the scores, for values no larger than `size`."""
    a, n = Arithmetic.of(t.case.dtype, t.spec), t.case.kv_len
    lse = abs(t.case.offset) + 1000
    error = ((5 + a.merges) * a.u + (8 + 2 * n + lse) * a.e + n * a.eta) * size + (n + 2) * a.eta
    if t.case.storage:  # dequantising rounds twice, and a weight times `v_scale` may underflow
        error = error + 2 * a.u * size + n * a.eta * LARGEST_STORED
    return error
