"""A trigger: the conditions on a case under which a fault fires. Findings and ledgers share the form."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, ConfigDict

from attncheck.harness.case import LAYOUT_FIELDS, PLAIN, Case
from attncheck.harness.contract import Spec

MILD_LOGITS = ("normal", "zero", "integers", "needle", "last_wins")


class Between(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)
    at_least: int | float | None = None
    at_most: int | float | None = None


Scalar = bool | int | float | str
Condition = bool | list[Scalar] | Between  # on or off; one of; within
Trigger = dict[str, Condition]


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
    return case.edit(q_len=length, kv_len=length, kv_lens=case.kv_lens and (length,))


def _filled(case: Case) -> Case:
    return case.edit(sequences=case.sequences and tuple((q or 1, kv or 1) for q, kv in case.sequences))


def _lengths(case: Case) -> tuple[tuple[int, int], ...]:
    return case.sequences or tuple((case.q_len, keys) for keys in case.kv_lens or [case.kv_len])


# Traits that no single field holds: how to read each, and how to take it away.
DERIVED: dict[str, tuple[Callable[[Case], Any], Callable[[Case], Case]]] = {
    "extreme_scores": (lambda c: _tamed(c) != c, _tamed),
    "layouts": (lambda c: tuple(getattr(c, n) for n in LAYOUT_FIELDS if c.has(n)), lambda c: c.without(*LAYOUT_FIELDS)),
    "empty_sequence": (lambda c: not all(map(all, c.sequences or ())), _filled),
    "lengths_differ": (lambda c: any(q != kv for q, kv in _lengths(c)), _squared),
    "more_queries": (lambda c: any(q > kv for q, kv in _lengths(c)), _squared),
}
SIZES = ("batch", "kv_heads", "group", "q_heads", "q_len", "kv_len", "head_dim")
TRAITS = (*PLAIN, "group", *DERIVED)


def holds(name: str, condition: Condition, case: Case) -> bool:
    value = DERIVED[name][0](case) if name in DERIVED else getattr(case, name)
    if isinstance(condition, bool):
        return condition == (bool(value) if name in DERIVED else case.has(name))
    if isinstance(condition, list):
        return any(item in condition for item in value) if isinstance(value, tuple) else value in condition
    low, high = condition.at_least, condition.at_most
    return isinstance(value, (int, float)) and (low is None or value >= low) and (high is None or value <= high)


def fires(trigger: Trigger, case: Case) -> bool:
    return all(holds(name, condition, case) for name, condition in trigger.items())


def removed(name: str, condition: Condition, case: Case, spec: Spec) -> Case:
    """The case, changed as little as will make one condition false."""
    if name in DERIVED:
        return DERIVED[name][1](case)
    if (name, condition) == ("scale", False):
        return case.edit(scale=case.head_dim**-0.5)
    if name in ("dtype", "variant"):
        options = spec.dtypes if name == "dtype" else spec.variants
        others = [case.edit(**{name: option}) for option in options]
        return next((other for other in others if not holds(name, condition, other)), case)
    if name in SIZES and isinstance(condition, Between):
        size = max(1, int(condition.at_least) - 1) if condition.at_least else int(condition.at_most or 0) + 1
        if name == "q_heads":
            return case.edit(kv_heads=1, q_heads=min(size, case.group))
        case = case.edit(**{name: size})
        return case.edit(sequences=None) if "_len" in name else case
    return case.without(name)


def family(trigger: Trigger) -> set[str]:
    """The trigger's traits, with different routes to the same thing under one name."""
    same = dict.fromkeys(LAYOUT_FIELDS, "layout") | {"more_queries": "lengths_differ", "v_dim": "head_dim"}
    same |= dict.fromkeys(("q_heads", "kv_heads", "group"), "heads")
    return {same.get(name, name) for name in trigger}
