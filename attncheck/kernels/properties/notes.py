"""Behaviour that the contract leaves open. It is recorded, and fails only the gate, when it gets worse."""

import numpy as np

from attncheck.harness.data.dtypes import FORMATS
from attncheck.harness.data.evidence import Declined, Failed
from attncheck.kernels.case import Case
from attncheck.kernels.generation.build import build
from attncheck.kernels.numbers.values import one_hot
from attncheck.kernels.properties.hygiene import can_hold_nan, run_with_nan
from attncheck.kernels.trial import Trial, invariant

IN_EVERY_CASE = (*Case.always_shown, "variant", "seed")
HIDING_KEYS = ["mask", "key_mask", "kv_lens"]
RARELY = 0.25


def _all_but(*kept: str) -> list[str]:
    """A note is about one thing, so its cases have little else."""
    return [name for name in Case.plain() if name not in (*IN_EVERY_CASE, *kept)]


def _lowest(t: Trial) -> float:
    return -min(FORMATS[t.case.dtype].largest, FORMATS["float32"].largest)


@invariant(
    uses=["bias"],
    fixes={"bias": "zero", "upstream": "ones"},
    without=["group"],
    avoids=_all_but("bias", "grads", "upstream", "v_dim"),
    when=lambda c: c.kv_len > 1 and c.scores < 4096,
    note=True,
    weight=RARELY,
)
def sentinel_rows(t: Trial) -> None:
    """A row hidden only by `finfo.min` is finite, and its dV agrees with the weights that forward used."""
    v = one_hot(t.call["v"].shape, 0)
    call = t.call.changed(bias=t.call["bias"] + _lowest(t), v=v)
    result = t.run(call, judge=False)
    t.claim("a row hidden only by finfo.min is not finite", 0.0, 2.0)
    if "dv" in result.arrays:
        says = "on a row hidden only by finfo.min, dV disagrees with the output"
        t.claim(says, 0.0, 0.05 * t.case.q_len, "dv", "dv_against_forward_mask", v=v, dout=call["dout"])


@invariant(
    uses=["bias", "causal"],
    fixes={"bias": "zero"},
    avoids=_all_but("bias", "causal", "v_dim"),
    when=lambda c: 1 < c.q_len == c.kv_len,
    note=True,
    weight=RARELY,
)
def sentinel_padding(t: Trial) -> None:
    """Left padding written as `finfo.min` does not let the padded rows read future keys."""
    first = np.arange(t.case.kv_len) == 0
    v = np.broadcast_to(~first[:, None], t.call["v"].shape).astype(np.float32)
    t.run(t.call.changed(bias=t.call["bias"] + first * _lowest(t), v=v), judge=False)
    allowed = np.where(first[:, None], 0.0, np.inf)
    t.claim("a row padded with finfo.min reads future keys, or is not finite", 0.0, allowed)


@invariant(
    any_of=HIDING_KEYS,
    avoids=_all_but(*HIDING_KEYS, "causal", "v_dim"),
    when=lambda c: c.scores < 4096,
    note=True,
    weight=RARELY,
)
def masked_nan(t: Trial) -> None:
    """NaN in a key and value that no query sees stays out of the output."""
    if t.case.uses_cache:
        t.run(build(t.case.edit(nan_slots=True), t.spec), judge=False)
    else:
        seen = t.expected().problem.visible.any(2).reshape(t.case.batch, t.case.kv_heads, -1, t.case.kv_len).any(2)
        if seen.all():
            t.skip("the case hides no key from every query")
        t.run(t.call.changed(**{x: np.where(seen[..., None], t.call[x], np.nan) for x in "kv"}), judge=False)
    t.claim("NaN in a hidden key or value reaches the output", 0.0, 1e6)


@invariant(
    uses=["window", "kv_lens"],
    avoids=_all_but("window", "kv_lens", "causal", "page_size", "v_dim"),
    when=lambda c: c.window[0] is not None and any(keys - queries > c.window[0] for queries, keys in c.lengths),
    supported=lambda s: not s.freed_behind_window and s.causal == "lower_right",
    note=True,
    weight=RARELY,
)
def freed_slots(t: Trial) -> None:
    """NaN in the cache slots behind every query's window, which an engine may have freed, stays out of the output."""
    t.run(build(t.case.edit(freed_slots=True), t.spec), judge=False)
    t.claim("NaN in a slot behind the window reaches the output", 0.0, 1e6)


@invariant(
    avoids=_all_but(*HIDING_KEYS, "causal", "window", "v_dim", "nan_in"),
    varies=["nan_in"],
    when=lambda c: c.scores < 4096 and c.nan_in != "v" and can_hold_nan(c),
    note=True,
    weight=RARELY,
)
def nan_scores(t: Trial) -> None:
    """NaN in a query or a visible key does not give a row of 0, as if the row were fully masked."""
    row = run_with_nan(t, t.case.nan_in)
    allowed = np.full((*t.call["q"].shape[:3], 1), np.inf)
    allowed[row] = 0
    t.claim("a row of NaN scores gives 0", 0.0, allowed, measure="is_zero_row")


@invariant(
    fixes={"dtype": "float16", "offset": 1e5},
    avoids=_all_but("offset", "causal", "v_dim"),
    supported=lambda s: "float16" in s.dtypes and not s.float32_scores and not s.approximate,
    when=lambda c: c.head_dim <= 256,
    note=True,
    weight=RARELY,
)
def score_overflow(t: Trial) -> None:
    """A q.k past the range of float16 still gives a finite output."""
    t.run(build(t.case, t.spec, overflow=True), judge=False)
    t.claim("a q.k past 65,504 in float16 gives NaN or inf", 0.0, 1e6)


@invariant(without=["empty_rows", "offset", "return_lse"], note=True, weight=RARELY)
def determinism(t: Trial) -> None:
    """The same call gives the same bits."""
    first, _ = t.run(judge=False), t.run(judge=False)
    for name, array in first.arrays.items():
        allowed = np.where(np.isfinite(array), 0.0, np.inf)
        t.claim(f"{name} differs from run to run", 0.0, allowed, name, "change")


@invariant(
    fixes={"batch": 1, "kv_heads": 2, "group": 1},
    avoids=_all_but(),
    when=lambda c: c.head_dim > 1 and c.kv_len > 1,
    note=True,
    weight=0,
)
def invalid_input(t: Trial) -> None:
    """Shapes that do not fit together are refused with an exception."""
    q, k, v = (t.call[name] for name in "qkv")
    t.run(judge=False)
    # Each is too large rather than too small, so that a kernel that takes it reads only our memory.
    invalid = {
        "v longer than k": {"v": np.concatenate([v, v], 2)},
        "k wider than q": {"k": np.concatenate([k, k], 3)},
        "3 query heads on 2 KV heads": {"q": np.concatenate([q, q[:, :1]], 1)},
    }
    accepted = []
    for what, arguments in invalid.items():
        try:
            t.run(t.call.changed(**arguments), judge=False)
        except Declined:
            continue
        except Failed as failed:
            if failed.failure.symptom == "error":
                continue
        accepted.append(what)
    if accepted:
        t.fail("form", *(f"no exception for {what}" for what in accepted))
    t.sharp = True
