"""A trigger: the conditions on a case under which a fault fires. Findings and ledgers share the form."""

from __future__ import annotations

from collections.abc import Mapping

from pydantic import BaseModel, ConfigDict

from attncheck.harness.data.case import BaseCase
from attncheck.harness.data.kinds import kind_named
from attncheck.harness.data.spec import BaseSpec


class Between(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)
    at_least: int | float | None = None
    at_most: int | float | None = None


Scalar = bool | int | float | str
Condition = bool | list[Scalar] | Between  # on or off; one of; within
Trigger = dict[str, Condition]


def holds(name: str, condition: Condition, case: BaseCase) -> bool:
    trait = case.kind.trait_named.get(name)
    value = trait.read(case) if trait else getattr(case, name)
    if isinstance(condition, bool):
        is_on = bool(value) if trait else case.has(name)
        return is_on == condition
    if isinstance(condition, list):
        items = value if isinstance(value, tuple) else (value,)
        return any(item in condition for item in items)
    if not isinstance(value, (int, float)):
        return False
    too_low = condition.at_least is not None and value < condition.at_least
    too_high = condition.at_most is not None and value > condition.at_most
    return not too_low and not too_high


def fires(trigger: Mapping[str, Condition], case: BaseCase) -> bool:
    return all(holds(name, condition, case) for name, condition in trigger.items())


def first_condition(trigger: Trigger) -> Trigger:
    return dict(list(trigger.items())[:1])


def removed(name: str, condition: Condition, case: BaseCase, spec: BaseSpec) -> BaseCase:
    """The case, changed as little as will make one condition false."""
    kind = case.kind
    if name in kind.trait_named:
        return kind.trait_named[name].remove(case)  # type: ignore[no-any-return]
    if name in ("dtype", "variant"):
        options = spec.dtypes if name == "dtype" else spec.variants
        others = [case.edit(**{name: option}) for option in options]
        return next((other for other in others if not holds(name, condition, other)), case)
    if isinstance(condition, Between) and name not in kind.feature_of:
        if condition.at_least:
            return kind.with_size(case, name, max(1, int(condition.at_least) - 1))  # type: ignore[no-any-return]
        return kind.with_size(case, name, int(condition.at_most or 0) + 1)  # type: ignore[no-any-return]
    if condition is False:
        return kind.spelt_out(case, name)  # type: ignore[no-any-return]
    return case.without(name)


def in_words(trigger: Trigger, kind_name: str, only: bool = True) -> str:
    """`only` is for a fault that has not been seen without this trigger."""
    if not trigger:
        return ""
    parts = ", ".join(_phrase(name, condition, kind_name) for name, condition in trigger.items())
    return f"only {parts}" if only else f"{parts} (other inputs show it too)"


def _phrase(name: str, condition: Condition, kind_name: str) -> str:
    kind = kind_named(kind_name)
    feature, trait = kind.feature_of.get(name), kind.trait_named.get(name)
    if isinstance(condition, Between):
        words = next((size.words for size in kind.sizes if size.name == name), "")
        return (words or f"with {name} of {{}} or more").format(condition.at_least)
    if isinstance(condition, list):
        values = " or ".join(map(str, condition[:3]))
        if len(condition) > 3:
            values += f" ({len(condition) - 3} more)"
        if feature and feature.words_for_values:
            return feature.words_for_values.format(values)
        return f"in {values}" if name == "dtype" else f"with {name} {values}"
    if condition is False:
        return f"with the default {name}"
    described = feature or trait
    if described and described.words:
        return described.words
    return f"with {feature.keywords[0] if feature and feature.keywords else name}"
