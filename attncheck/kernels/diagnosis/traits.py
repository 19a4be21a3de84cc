"""The conditions that a kernel's triggers speak of beside its features, and when two triggers are one fault's."""

from attncheck.harness.data.feature import Size, Trait
from attncheck.harness.data.identity import Identity
from attncheck.harness.data.trigger import Trigger, holds
from attncheck.kernels.case import LAYOUT_FIELDS, Case
from attncheck.kernels.contract import Spec

MILD_LOGITS = ("normal", "zero", "integers", "sparse", "needle", "last_wins")
# Traits that often only give a fault room to show.
CIRCUMSTANCES = {"batch", "heads", "q_len", "kv_len", "lengths_differ", "empty_rows", "empty_sequence"}

ONE_HEAD = {"batch": 1, "kv_heads": 1, "group": 1}
# A size of 2 makes a difference visible at all, so for lengths and widths it says nothing.
SIZES = (
    Size("batch", "with {} or more batch rows"),
    Size("kv_heads", "with {} or more KV heads"),
    Size("group", "with {} or more query heads to a KV head"),
    Size("head_dim", "with head_dim of {} or more", stated_from=3),
    Size("v_dim"),
    Size("kv_len", "with {} or more keys", stated_from=3, first_try={"q_len": 1}),
    Size("q_len", "with {} or more queries", stated_from=3),
)


def _tamed(case: Case) -> Case:
    bias = "normal" if case.bias in ("large", "shifted", "sentinel") else case.bias
    logits = case.logits if case.logits in MILD_LOGITS else "normal"
    return case.edit(offset=0.0, logits=logits, bias=bias, sinks=case.sinks and "normal")


def can_square(case: Case) -> bool:
    """Whether the shorter side can grow to the longer one at a bearable cost."""
    return case.batch * case.q_heads * max(case.q_len, case.kv_len) ** 2 <= 2**21


def _squared(case: Case) -> Case:
    if case.sequences:
        return case.edit(sequences=tuple((max(lengths),) * 2 for lengths in case.sequences))
    length = (max if can_square(case) else min)(case.q_len, case.kv_len)
    return case.edit(q_len=length, kv_len=length, kv_lens=case.kv_lens and (length,), q_lens=case.q_lens and (length,))


def _filled(case: Case) -> Case:
    if case.q_lens:
        return case.edit(q_lens=tuple(count or 1 for count in case.q_lens))
    return case.edit(sequences=case.sequences and tuple((q or 1, kv or 1) for q, kv in case.sequences))


def _has_empty_sequence(case: Case) -> bool:
    return 0 in (case.q_lens or ()) or any(0 in lengths for lengths in case.sequences or ())


def _has_idle_window(case: Case) -> bool:
    return case.window is not None and all(side is None or side >= case.kv_len for side in case.window)


def _layouts(case: Case) -> tuple[str, ...]:
    return tuple(getattr(case, name) for name in LAYOUT_FIELDS if case.has(name))


TRAITS = (
    Trait("extreme_scores", lambda case: _tamed(case) != case, _tamed, "with large scores"),
    Trait("lengths_differ", lambda case: any(q != kv for q, kv in case.lengths), _squared, "when the lengths differ"),
    Trait("empty_sequence", _has_empty_sequence, _filled, "when a packed sequence is empty"),
    # The rest are for ledgers only.
    Trait("idle_window", _has_idle_window, lambda case: case.without("window"), "with a window as long as the keys"),
    Trait("more_queries", lambda case: any(q > kv for q, kv in case.lengths), _squared, "with more queries than keys"),
    Trait("layouts", _layouts, lambda case: case.without(*LAYOUT_FIELDS)),
)


def conditions(case: Case, spec: Spec) -> Trigger:
    found: Trigger = {trait.name: True for trait in TRAITS[:3] if holds(trait.name, True, case)}
    if case.scale is None and "scale" in spec.keywords - spec.always:
        found["scale"] = False
    if not can_square(case):
        found.pop("lengths_differ", None)
    return found


def ledger_conditions(trigger: Trigger, output: str) -> Trigger:
    if "empty_rows" not in trigger:
        return trigger
    # How a row came to be empty does not matter, but what is asked for beside the output does.
    kept = ["empty_rows"] if output == "out" else ["empty_rows", "grads", "return_lse"]
    return {name: trigger[name] for name in kept if name in trigger}


def family(trigger: Trigger) -> set[str]:
    """The trigger's traits, with different ways to the same thing under one name."""
    same = dict.fromkeys(LAYOUT_FIELDS, "layout") | {"more_queries": "lengths_differ", "v_dim": "head_dim"}
    same |= dict.fromkeys(("q_heads", "kv_heads", "group"), "heads")
    return {same.get(name, name) for name in trigger}


def _covers(wider: Trigger, narrower: Trigger) -> bool:
    """A fault that needs half precision does not account for one that shows in float32."""
    for name in ("dtype", "variant"):
        allowed, seen = wider.get(name), narrower.get(name)
        if isinstance(allowed, list) and isinstance(seen, list) and not set(seen) <= set(allowed):
            return False
    return family(wider) <= family(narrower)


def are_triggered_alike(a: Identity, b: Identity) -> bool:
    if all(each.borderline or "extreme_scores" in each.trigger for each in (a, b)):
        return True  # large scores, like the luck of the values, only make a loss of precision large enough to see
    if any(name in a.trigger and name in b.trigger for name in LAYOUT_FIELDS):
        return True  # laying that one tensor out plainly cures both
    first, second = family(a.trigger), family(b.trigger)
    if a.place.claims and not b.place.claims:
        return second <= first
    if b.place.claims and not a.place.claims:
        return first <= second
    common = first & second
    if _covers(a.trigger, b.trigger) or _covers(b.trigger, a.trigger) or "empty_rows" in common:
        return True
    features = common - CIRCUMSTANCES - {"grads", "dtype"}
    if not features:
        return False
    if len(features) > 1 or common & {"batch", "heads"}:
        return True
    return (first ^ second) <= CIRCUMSTANCES and not (a.cause or b.cause)
