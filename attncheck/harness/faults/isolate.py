"""Finds a shrunk failure's trigger by changing one thing at a time, and puts it into words."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from attncheck.harness.case import Case
from attncheck.harness.contract import Spec
from attncheck.harness.evidence import Failure
from attncheck.harness.faults.lab import Experiment, Lab, Reproducer
from attncheck.harness.faults.shrink import SWITCHES
from attncheck.harness.faults.trigger import Between, Condition, Trigger, can_square, holds, removed
from attncheck.harness.generation.limits import fit
from attncheck.harness.generation.space import OPTIONS
from attncheck.harness.subject import Outcome, Step
from attncheck.harness.trial import reference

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

Tried = dict[Any, Experiment]  # for each value of one field


class Isolated(NamedTuple):
    proven: Trigger  # the case was seen to pass without each of these; only they are stated
    suspected: Trigger  # those, and the ones without which the case was declined or met another fault


def find_trigger(lab: Lab, known: Reproducer, settled_sizes: Collection[str]) -> Isolated:
    """`settled_sizes` are those that shrinking had time for: only there is a size known to be the least."""
    case = known.case
    proven: Trigger = {}
    suspected: Trigger = {}
    for name, condition in _candidates(case, lab.spec).items():
        other = removed(name, condition, case, lab.spec)
        if holds(name, condition, fit(other, lab.spec)) or (case.sequences and "_len" in name):
            continue  # the backend's limits allow nothing else
        control = _general(known) if name == "dropout_p" else known
        experiments = [lab.experiment(control, each) for each in _keeping_queries(other, name, lab.spec)]
        if lab.out_of_time or any(each.failed for each in experiments):
            continue
        suspected[name] = _narrowed(lab, known, name, condition)
        # A property's own claim cannot be made without the features that it is about.
        cured = all(each.passed or each.declined for each in experiments) and any(each.passed for each in experiments)
        is_least = name in settled_sizes or not isinstance(condition, Between)
        if (cured and is_least) or (name in known.step.property.uses and known.failure.place.claims):
            proven[name] = suspected[name]
    for name, options in (("dtype", lab.spec.dtypes), ("variant", lab.spec.variants)):
        tried = _each_value(lab, known, name, options)
        cleared = [option for option, each in tried.items() if _clears(each, known.failure, name)]
        if cleared:
            suspected[name] = [option for option in options if option not in cleared]
            if _all_told_apart(tried):
                proven[name] = [option for option, each in tried.items() if each.failed]
    return Isolated(proven, suspected)


def _general(known: Reproducer) -> Reproducer:
    """A dropout property has no case without dropout. The reference has, and checks all but the property's claims."""
    if known.failure.place.claims or len(known.failure.calls) > 1:
        return known
    return replace(known, step=Step(reference, known.case))


def _candidates(case: Case, spec: Spec) -> Trigger:
    candidates: Trigger = {name: True for name in SWITCHES if case.has(name) and name != "offset"}
    for name in ("extreme_scores", "lengths_differ", "empty_sequence"):
        if holds(name, True, case):
            candidates[name] = True
    if case.scale is None and "scale" in spec.keywords - spec.always:
        candidates["scale"] = False
    if not can_square(case):
        candidates.pop("lengths_differ", None)
    for name, least in THRESHOLD_FROM.items():
        if getattr(case, name) >= least:
            candidates[name] = Between(at_least=getattr(case, name))
    return candidates


def _keeping_queries(other: Case, removed: str, spec: Spec) -> list[Case]:
    """A case with no empty row loses queries when it has too few keys, and that loss may be the real cure."""
    if other.sequences or fit(other, spec).q_len >= other.q_len:
        return [other]
    if removed == "empty_rows" and can_square(other):
        # Equal lengths may be the real cure too, so one has more keys than queries.
        lengths = (other.q_len, other.q_len + 1)
        return [other, *(other.edit(kv_len=n, kv_lens=other.kv_lens and (n,)) for n in lengths)]
    return [other, other.edit(empty_rows=True)]


def _narrowed(lab: Lab, known: Reproducer, name: str, condition: Condition) -> Condition:
    if name == "window":
        return _failing_sides(lab, known)
    if name in NARROWED and condition is True:
        return _failing_values(lab, known, name)
    return condition


def _each_value(lab: Lab, known: Reproducer, name: str, options: Collection[Any], seeds: int = 2) -> Tried:
    tried = {}
    for option in options:
        case = known.case.edit(**{name: option})
        if case == known.case:
            tried[option] = Experiment(failed=known)
        elif getattr(fit(case, lab.spec), name) == option:
            tried[option] = lab.experiment(known, case, seeds)
    return tried


def _all_told_apart(tried: Tried) -> bool:
    return all(any(experiment) for experiment in tried.values())


def _failing_values(lab: Lab, known: Reproducer, name: str) -> Condition:
    # On a tiny case most layouts and shapes coincide, so they are told apart on a larger one.
    roomy = known.case.edit(**{size: max(2, getattr(known.case, size)) for size in THRESHOLD_FROM if size != "group"})
    base = lab.fails_near(known, roomy, seeds=0) or known
    tried = _each_value(lab, base, name, dict.fromkeys([*OPTIONS[name], getattr(known.case, name)]), seeds=0)
    failing = [option for option, each in tried.items() if each.failed]
    return failing if _all_told_apart(tried) and len(failing) < 0.75 * len(tried) else True


def _failing_sides(lab: Lab, known: Reproducer) -> Condition:
    """The window's own sides, if with room to spare it fails and its wider neighbours pass."""
    case = known.case
    roomy = lab.fails_near(known, case.edit(q_len=case.q_len + 6, kv_len=case.kv_len + 6))
    if roomy is None or case.window is None or case.kv_lens or case.sequences:
        return True
    wider = (tuple(side if side is None else side + more for side in case.window) for more in (1, 3))
    if all(lab.experiment(roomy, roomy.case.edit(window=window)).passed for window in wider):
        return sorted({side for side in case.window if side is not None})
    return True


def _clears(experiment: Experiment, failure: Failure, changed: str) -> bool:
    """Whether the fault is absent from a case, and not merely too small for another dtype's bound to show."""
    if experiment.passed and changed == "dtype":
        return _would_show(failure, experiment.passed)
    return bool(experiment.passed or experiment.declined)


def _would_show(failure: Failure, outcome: Outcome) -> bool:
    claim = failure.claim
    if claim is None or outcome.trial is None:
        return True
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
