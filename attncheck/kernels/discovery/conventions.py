"""Finds a function's conventions: those under which it passes every probe."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from attncheck.harness.data.dtypes import rounded
from attncheck.harness.trial import Step, reference
from attncheck.kernels.case import Case
from attncheck.kernels.contract import Spec
from attncheck.kernels.discovery.prober import Prober
from attncheck.kernels.features import HIDING
from attncheck.kernels.generation.build import build
from attncheck.kernels.generation.limits import fit

# Each convention: the features that show it, and what it may be other than the contract's.
CONVENTIONS: dict[str, tuple[tuple[str, ...], tuple[Any, ...]]] = {
    "causal": (("causal",), ("top_left",)),
    "mask_true": (("mask",), ("blocked",)),
    "window": (("window",), ("counts_self",)),
    "lse_base": (("return_lse",), (2,)),
    "lse_sinks": (("return_lse", "sinks"), ("excluded",)),
    "lse_alibi": (("return_lse", "alibi", "causal"), ("shifted",)),
}


def find_plain_call(p: Prober) -> bool:
    """Sets the base case, the layout, and whether it is causal only. False if the function takes nothing."""
    declared, taken = p.spec, None
    for length, dim, dtype in itertools.product((128, 256, 8), (64, 16, 128, 32, 8), declared.dtypes[::-1]):
        p.base = Case(q_heads=2, kv_heads=2, q_len=length, kv_len=length, head_dim=dim).edit(dtype=dtype)
        p.base = fit(p.base, declared)
        for layout in dict.fromkeys((declared.layout, "bhsd", "bshd")):
            p.subject.spec = replace(declared, layout=layout)
            if _passes_plainly_or_causally(p):
                return True
        p.subject.spec = declared
        if taken is None and p.takes():
            taken = p.base
    p.base = taken or p.base
    p.unknown.append("layout: plain attention is right in neither [B,H,L,D] nor [B,L,H,D]")
    return taken is not None


def _passes_plainly_or_causally(p: Prober) -> bool:
    if p.try_case(p.base).status == "passed":
        return True
    if "causal" in p.spec.keywords and p.takes():  # it was told not to be causal, and did not object
        return False
    p.declare(causal_only=True)
    return p.try_case(p.base).status == "passed"


def find_conventions(p: Prober) -> None:
    _find_tf32(p)
    for name, (features, others) in CONVENTIONS.items():
        if name == "causal" and "causal" in p.spec.missing:
            features = ("window",)
        _decide(p, name, p.probes(features), others)
    _find_empty_rows(p)


def _decide(p: Prober, name: str, probes: Sequence[Case], others: Sequence[Any]) -> None:
    if not probes:
        return
    before, fitting = p.spec, []
    declared = getattr(before, name)
    # Until the window's counting is known, only the alignment that fits either counting can be told.
    countings = ("inclusive", "counts_self") if name == "causal" and probes[0].window else (before.window,)
    for value in dict.fromkeys((declared, getattr(Spec, name), *others)):
        for counting in countings:
            p.declare(**{"window": counting, name: value})
            if p.failures(probes) == 0 and value not in fitting:
                fitting.append(value)
    p.subject.spec = replace(before, **{name: fitting[0] if fitting else declared})
    if len(fitting) != 1:
        why = "no input that it takes tells them apart" if fitting else "none fits every probe, so this is a fault"
        p.unknown.append(f"{name}: of the known conventions, {why}")


def _find_tf32(p: Prober) -> None:
    if "float32" not in p.spec.dtypes or p.spec.tf32:
        return
    probes = [case.edit(values=each) for case in p.probes((), dtype="float32")[:12] for each in ("normal", "huge")]
    if not p.failures(probes):
        return
    p.declare(tf32=True)
    p.declare(tf32=_ignores_low_bits(p) and p.failures(probes) == 0)


def _ignores_low_bits(p: Prober) -> bool:
    """TF32 has float32's range, and ignores the low 13 bits of q, k and v. Other losses of precision differ."""
    call = build(fit(p.base.edit(dtype="float32"), p.spec), p.spec)
    short = {name: rounded(call[name], "bfloat16") for name in "qkv"}
    first, second = (
        p.subject.execute(call.changed(**{name: x * factor for name, x in short.items()})) for factor in (1, 1 + 2**-14)
    )
    return first.status == second.status == "ok" and bool(np.mean(first["out"] == second["out"]) > 0.5)


def _find_empty_rows(p: Prober) -> None:
    if p.spec.empty_rows != "zero":
        return
    probes = [case for name in HIDING if name != "bias" for case in p.probes((name,), empty_rows=True)[:24]]
    probes += [case.edit(bias_holes="rows") for case in p.probes(("bias",), empty_rows=True)[:12]]
    trials = [trial for trial in map(p.try_case, probes) if trial.status != "declined" and trial.expected().empty_rows]
    failed = [trial for trial in trials if trial.failure]
    if not trials:
        if set(HIDING) - set(p.spec.missing):
            p.unknown.append("empty_rows: no input that it takes has one")
    elif len(failed) == len(trials):
        p.declare(empty_rows="undefined")
        if any(p.attempt(Step(reference, trial.case)).failure for trial in trials):
            p.declare(empty_rows="zero")  # the other rows suffer too
    elif failed:
        p.unknown.append("empty_rows: some give 0 and some do not, so this is a fault")
    elif "return_lse" in p.spec.keywords:
        _decide(p, "empty_lse", [trial.case.edit(return_lse=True) for trial in trials], ("inf", "zero"))
