"""Dropout. A one-hot V shows which weights were dropped, so no knowledge of the generator is needed."""

import math
from dataclasses import replace

import numpy as np

from attncheck.harness.data.dtypes import FORMATS, Array
from attncheck.kernels.call import Call
from attncheck.kernels.generation.build import build
from attncheck.kernels.generation.limits import fit
from attncheck.kernels.measures import summed_to
from attncheck.kernels.oracle.bound import Arithmetic
from attncheck.kernels.oracle.expected import Range
from attncheck.kernels.oracle.reference import backward, forward
from attncheck.kernels.trial import Trial, invariant

READOUT = {"values": "one_hot", "v_layout": "contiguous"}
NOT_NOW = ["offset", "nan_slots"]
FALSE_ALARM_ODDS = 1e-12  # for each statistical test
ROUNDED_RATE = 1 / 128  # kernels compare 8 random bits with a threshold
FEWEST_PAIRS = 500
ROLES = ("batch rows", "heads", "queries", "keys")
# Batch rows, queries and keys, for each `dropout_room`.
SIZES = {"even": (2, 32, 64), "keys": (1, 16, 256), "queries": (1, 256, 32), "batch": (32, 4, 16)}


@invariant(supported=lambda s: "dropout_p" in s.keywords, weight=0.2)
def dropout_off(t: Trial) -> None:
    """With p = 0 nothing is dropped or scaled."""
    t.run(t.call.changed(dropout_p=0.0))


def _if_kept(t: Trial, call: Call) -> Range:
    expected = t.expected(call, grads=False)
    if expected.overflows:
        t.skip("q.k overflows the dtype, which the contract leaves open")
    value, allowed = expected.ranges["out"]
    u = Arithmetic.of(t.case.dtype, t.spec).u
    return Range(value / (1 - t.case.dropout_p), (allowed + 2 * u * value) / (1 - t.case.dropout_p))


@invariant(uses=["dropout_p"], fixes=READOUT, without=[*NOT_NOW, "grads"], same_shapes=True)
def dropout_scaling(t: Trial) -> None:
    """Each weight is 0 or its value over 1 - p, and the same seed drops the same ones."""
    value, allowed = _if_kept(t, t.call)
    t.run()
    t.claim("a kept weight is not scaled by 1 / (1 - p)", value, allowed, measure="kept_weights", if_kept=value)
    t.run()
    t.claim("the same seed drops other weights", 0.0, 2 * allowed, measure="change")


def _plausible(low: float, high: float, count: float, tests: int) -> Range:
    """Chernoff's bound: where the worst of `tests` shares may lie, if the chance is from `low` to `high`."""
    shares = np.linspace(1e-9, 1 - 1e-9, 2001)
    chance = shares.clip(low, high)
    divergence = shares * np.log(shares / chance) + (1 - shares) * np.log((1 - shares) / (1 - chance))
    inside = shares[count * divergence <= math.log(2 * tests / FALSE_ALARM_ODDS)]
    return Range((inside[-1] + inside[0]) / 2, (inside[-1] - inside[0]) / 2 + shares[1])


def _oddest_slice(centred: Array, counted: Array, axis: int) -> Array:
    """The counted weights of the one batch row, head, query or key whose rate is the furthest off."""
    others = tuple(other for other in range(4) if other != axis)
    oddness = abs((centred * counted).sum(others, keepdims=True)) / np.sqrt(counted.sum(others, keepdims=True) + 1)
    return counted & (np.arange(oddness.size).reshape(oddness.shape) == oddness.argmax())


def _likeliest_repeat(centred: Array, counted: Array) -> tuple[int, ...]:
    """The shift, along all four axes at once, under which a mask is most like itself."""
    axes = (0, 1, 2, 3)
    likeness, pairs = (np.fft.irfftn(abs(np.fft.rfftn(x)) ** 2, x.shape, axes) for x in (centred * counted, counted))
    likeness[0, 0, 0, 0] = 0
    best = np.argmax((likeness / np.sqrt(pairs.clip(FEWEST_PAIRS))).round(6))
    return tuple(map(int, np.unravel_index(best, counted.shape)))


@invariant(
    uses=["dropout_p"],
    fixes=READOUT | {"logits": "zero"},
    without=[*NOT_NOW, "grads", "bias", "alibi", "sinks"],
    varies=["dropout_room", "dropout_ragged"],
    weight=2,
    planned=4,
)
def dropout_rate(t: Trial) -> None:
    """Each weight is dropped with probability p, independently of other heads, rows, keys and seeds."""
    batch, q_len, kv_len = SIZES[t.case.dropout_room]
    sizes = {"batch": batch, "q_len": q_len, "kv_len": kv_len, "head_dim": kv_len}  # a column of V for each key
    large = t.case.edit(v_dim=None, **{k: max(n, min(getattr(t.case, k), 2 * n)) for k, n in sizes.items()})
    large = large.edit(kv_len=large.kv_len + 3 * t.case.dropout_ragged)
    call = build(fit(large.edit(kv_heads=min(2, large.kv_heads), group=min(2, large.group)), t.spec), t.spec)
    value, allowed = _if_kept(t, call)
    counted, p = value > 2 * allowed, t.case.dropout_p
    if counted.sum() < FEWEST_PAIRS:
        t.skip("too few visible weights for a statistical test")
    dropped = t.run(call)["out"] == 0
    chances = (max(p / 2, p - ROUNDED_RATE), p + ROUNDED_RATE)
    parts = {f" for one of the {role}": _oddest_slice(dropped - p, counted, axis) for axis, role in enumerate(ROLES)}
    for where, part in ({"": counted} | parts).items():
        if part.any():
            plausible = _plausible(*chances, part.sum(), max(counted.shape))
            t.claim(f"the share of dropped weights is not p{where}", *plausible, measure="dropped_share", counted=part)

    index = np.arange(counted.size).reshape(counted.shape)
    agreeing = [x * x + (1 - x) ** 2 for x in (*chances, p)]

    def independent(of: str, partner: Array, back: int = 0) -> None:
        both = counted & counted.ravel()[partner]
        if both.sum() >= FEWEST_PAIRS:
            pairs = {"first": index[both], "second": partner[both], "back": np.array(back)}
            # Each weight is in two pairs at most, so the pairs fall into three sets of independent ones.
            plausible = _plausible(min(agreeing), max(agreeing), both.sum() / 3, counted.size)
            t.claim(f"the dropout mask repeats across {of}", *plausible, measure="same_fate_share", **pairs)

    if any(shift := _likeliest_repeat(dropped - p, counted)):
        role = next(role for role, distance in zip(ROLES, shift, strict=True) if distance)
        independent(role, np.roll(index, shift, (0, 1, 2, 3)))
    t.run(replace(call, case=call.case.edit(seed=call.case.seed + 1)))
    independent("seeds", index, back=1)


@invariant(
    uses=["dropout_p", "grads"],
    fixes=READOUT,
    without=NOT_NOW,
    supported=lambda s: not s.approximate,
    weight=2,
    same_shapes=True,
)
def dropout_backward(t: Trial) -> None:
    """Backward drops the weights that forward dropped, so the gradients follow from the output."""
    expected = t.expected()
    t.require_gradients(t.run())
    p = expected.problem
    if expected.overflows or not all(f"d{name}" in expected.ranges for name in t.case.grads):
        t.skip("the case is outside the contract")
    # Whichever weights are dropped, no term is larger than with all kept and an upstream of one sign.
    worst = t.expected(t.call.changed(dout=abs(t.call["dout"]))).ranges
    slope = backward(p, forward(p)).cap_slope * np.array(p.scale)
    v = p.v[:, :1]  # one-hot alike in every head
    for name in t.case.grads:
        allowed = 4 * worst[f"d{name}"].allowed / (1 - t.case.dropout_p)
        if name == "bias":  # it is stored in the bias's dtype, and dropping undoes what cancels with all kept
            size = 2 * expected.weights * abs(p.dout).max(-1, keepdims=True) / (1 - t.case.dropout_p)
            allowed = allowed + FORMATS[t.call.tensors["bias"].dtype].roundoff * summed_to(allowed.shape, size)
        says = f"d{name} does not follow from the weights that forward kept"
        if name == "v":
            allowed = v.swapaxes(-1, -2) @ allowed.clip(None, 1e30)
            t.claim(says, 0.0, allowed, "dv", "dv_against_forward_mask", v=v, dout=p.dout)
        else:
            given = {"q": p.q, "k": p.k, "v": v, "dout": p.dout, "weights": expected.weights, "slope": slope}
            t.claim(says, 0.0, allowed, f"d{name}", "dscores_against_forward_mask", **given)
