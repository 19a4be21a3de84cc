"""Finds a shrunk failure's trigger by changing one thing at a time, and puts it into words."""

from typing import Any

import numpy as np

from attncheck.harness.case import Case
from attncheck.harness.contract import Spec
from attncheck.harness.evidence import Failure
from attncheck.harness.faults.lab import Lab, Reproducer
from attncheck.harness.faults.shrink import SWITCHES
from attncheck.harness.faults.trigger import Between, Condition, Trigger, can_square, holds, removed
from attncheck.harness.generation.limits import fit
from attncheck.harness.generation.space import OPTIONS
from attncheck.harness.subject import Outcome

NARROWED = ("scale", "mask_shape", "bias_shape", "mode", "rotary", *(n for n in OPTIONS if "_layout" in n))
# Sizes of 2 make a difference visible at all, so for lengths and widths they say nothing.
THRESHOLD_FROM = {"batch": 2, "kv_heads": 2, "group": 2, "q_len": 3, "kv_len": 3, "head_dim": 3}
WORDS = {
    "causal": "with causal",
    "alibi": "with alibi_slopes",
    "bias_holes": "with -inf in the bias",
    "bias_float32": "with a float32 bias",
    "empty_rows": "when a row has no visible key",
    "extreme_scores": "with large scores",
    "lengths_differ": "when the lengths differ",
    "empty_sequence": "when a packed sequence is empty",
    "more_queries": "with more queries than keys",
    "v_dim": "when v has another head dim",
    "grads": "when inputs need gradients",
    "forward_between": "when another forward call comes before backward",
    "refilled": "when the same tensors come again with new values",
    "sliced_vectors": "when kv_lens, alibi_slopes or sinks is a slice of a longer tensor",
    "sequences": "with cu_seqlens",
    "page_size": "with block_table",
    "append": "with k_new",
    "storage": "with a quantised cache",
    "nan_slots": "with NaN in unused slots",
    "steps": "after earlier serving steps",
}
NOUNS = {"batch": "batch row", "kv_heads": "KV head", "group": "query head", "q_len": "query", "kv_len": "key"}


def find_trigger(lab: Lab, known: Reproducer) -> Trigger:
    """Only conditions whose removal was seen to cure the case."""
    case = known.case
    candidates: Trigger = {name: True for name in SWITCHES if case.has(name) and name != "offset"}
    candidates |= {
        name: True for name in ("extreme_scores", "lengths_differ", "empty_sequence") if holds(name, True, case)
    }
    if case.scale is None and "scale" in lab.spec.keywords - lab.spec.always:
        candidates["scale"] = False
    if not can_square(case):
        candidates.pop("lengths_differ", None)
    for name, least in THRESHOLD_FROM.items():
        if getattr(case, name) >= least:
            candidates[name] = Between(at_least=getattr(case, name))

    trigger: Trigger = {}
    for name, condition in candidates.items():
        other = removed(name, condition, case, lab.spec)
        if holds(name, condition, fit(other, lab.spec)) or (case.sequences and "_len" in name):
            continue  # the backend's limits allow nothing else
        if (
            not any(lab.fails_near(known, each) for each in _keeping_queries(other, name, lab.spec))
            and not lab.out_of_time
        ):
            narrowed = name in NARROWED and condition is True
            trigger[name] = _failing_values(lab, known, name, list(OPTIONS[name])) if narrowed else condition
    if "window" in trigger:
        trigger["window"] = _failing_sides(lab, known)
    for name, options in (("dtype", lab.spec.dtypes), ("variant", lab.spec.variants)):
        failing = [option for option in options if not _cleared(lab, known, case.edit(**{name: option}))]
        if len(failing) < len(options) and not lab.out_of_time:
            trigger[name] = list(failing)
    return trigger


def _keeping_queries(other: Case, removed: str, spec: Spec) -> list[Case]:
    """A case with no empty row loses queries when it has too few keys, and that loss may be the real cure."""
    if other.sequences or fit(other, spec).q_len >= other.q_len:
        return [other]
    if removed == "empty_rows" and can_square(other):
        return [other, other.edit(kv_len=other.q_len, kv_lens=other.kv_lens and (other.q_len,))]
    return [other, other.edit(empty_rows=True)]


def _failing_values(lab: Lab, known: Reproducer, name: str, options: list[Any]) -> Condition:
    own = getattr(known.case, name)
    # On a tiny case most layouts and shapes coincide, so they are told apart on a larger one.
    roomy = known.case.edit(**{size: max(2, getattr(known.case, size)) for size in THRESHOLD_FROM if size != "group"})
    base = lab.fails_near(known, roomy, seeds=0) or known
    tried = [option for option in options if getattr(fit(base.case.edit(**{name: option}), lab.spec), name) == option]
    failing = [x for x in tried if x == own or lab.fails_near(base, base.case.edit(**{name: x}), seeds=0)]
    return True if lab.out_of_time or len(failing) >= 0.75 * len(tried) else failing or [own]


def _failing_sides(lab: Lab, known: Reproducer) -> Condition:
    """The window's own sides, if with room to spare it fails and its wider neighbours do not."""
    case = known.case
    roomy = lab.fails_near(known, case.edit(q_len=case.q_len + 6, kv_len=case.kv_len + 6))
    if roomy is None or case.window is None or case.kv_lens or case.sequences:
        return True
    wider = (tuple(side if side is None else side + more for side in case.window) for more in (1, 3))
    if any(lab.fails_near(roomy, roomy.case.edit(window=window)) for window in wider) or lab.out_of_time:
        return True
    return sorted({side for side in case.window if side is not None})


def _cleared(lab: Lab, known: Reproducer, case: Case) -> bool:
    """Whether the fault is absent from a case, and not merely too small for its bound to show."""
    moved = lab.moved(known, case)
    if case == known.case or moved is None or lab.fails_near(known, case):
        return False
    return case.dtype == known.case.dtype or _would_show(known.failure, lab.outcome(moved))


def _would_show(failure: Failure, outcome: Outcome) -> bool:
    claim = failure.claim
    if claim is None or outcome.trial is None:
        return claim is None and outcome.status == "passed"
    other = outcome.trial.expected().ranges.get(claim.output)
    if claim.measure != "output" or other is None or other.allowed.shape != claim.allowed.shape:
        return False
    with np.errstate(invalid="ignore"):
        error = np.nan_to_num(np.abs(failure.got - claim.expected), nan=np.inf)
    return bool(((error > claim.allowed) & (error > other.allowed)).any())


def in_words(trigger: Trigger, only: bool = True) -> str:
    """`only` is for a fault that has not been seen without this trigger."""
    parts = ", ".join(_phrase(name, condition) for name, condition in trigger.items())
    return parts and (f"only {parts}" if only else f"{parts} (other inputs show it too)")


def _phrase(name: str, condition: Condition) -> str:
    if isinstance(condition, Between):
        if name not in NOUNS:
            return f"with {name} of {condition.at_least} or more"
        plural = "queries" if name == "q_len" else f"{NOUNS[name]}s"
        return f"with {condition.at_least} or more {plural}" + (" to a KV head" if name == "group" else "")
    if isinstance(condition, list):
        values = " or ".join(map(str, condition[:3])) + (f" ({len(condition) - 3} more)" if condition[3:] else "")
        return {"dtype": f"in {values}", "window": f"with a window side of {values}"}.get(name, f"with {name} {values}")
    if condition is False:
        return f"with the default {name}"
    if name.endswith("_layout"):
        return f"when {name.removesuffix('_layout')} is not plainly contiguous"
    if name.endswith("_shape"):
        return f"when the {name.removesuffix('_shape')} is broadcast"
    return WORDS.get(name, f"with {name}")
