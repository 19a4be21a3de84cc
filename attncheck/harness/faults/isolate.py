"""Finds a shrunk failure's trigger by changing one thing at a time."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

from attncheck.harness.data.case import BaseCase
from attncheck.harness.data.evidence import Failure
from attncheck.harness.data.feature import Feature
from attncheck.harness.data.spec import BaseSpec
from attncheck.harness.data.trigger import Between, Condition, Trigger, holds, removed
from attncheck.harness.faults.lab import Experiment, Lab, Reproducer
from attncheck.harness.trial import Step, reference

Tried = dict[Any, Experiment]  # for each value of one field


class Isolated(NamedTuple):
    proven: Trigger  # the case was seen to pass without each of these; only they are stated
    suspected: Trigger  # those, and the ones without which the case was declined, met another fault or had no time


def find_trigger(lab: Lab, reproducer: Reproducer, settled_sizes: Collection[str]) -> Isolated:
    """`settled_sizes` are those that shrinking had time for: only there is a size known to be the least."""
    proven: Trigger = {}
    suspected: Trigger = {}
    for name, condition in _candidates(reproducer.case, lab.spec).items():
        experiments = _without_condition(lab, reproducer, name, condition)
        if experiments is None or any(each.failed for each in experiments):
            continue
        if lab.out_of_time:
            # With no condition at all, the fault would be taken to account for every other failure.
            if _is_a_keyword(reproducer.case, name):
                suspected[name] = condition
            continue
        suspected[name] = _narrowed(lab, reproducer, name, condition)
        is_least = name in settled_sizes or not isinstance(condition, Between)
        # A property's own claim cannot be made without the features that it is about.
        is_claimed = name in reproducer.step.property.uses and reproducer.failure.place.claims
        if is_claimed or (is_least and _are_cured(experiments)):
            proven[name] = suspected[name]
    for name, options in (("dtype", lab.spec.dtypes), ("variant", lab.spec.variants)):
        tried = _each_value(lab, reproducer, name, options)
        cleared = [option for option, each in tried.items() if _clears(each, reproducer.failure, name)]
        if cleared:
            suspected[name] = [option for option in options if option not in cleared]
            if _all_told_apart(tried):
                proven[name] = [option for option, each in tried.items() if each.failed]
    return Isolated(proven, suspected)


def _is_a_keyword(case: BaseCase, name: str) -> bool:
    feature = case.kind.feature_of.get(name)
    return bool(feature and feature.keywords)


def _candidates(case: BaseCase, spec: BaseSpec) -> Trigger:
    candidates: Trigger = {}
    for feature in case.kind.features:
        if feature.in_triggers and not feature.is_recipe and case.has(feature.field):
            candidates[feature.field] = True
    candidates |= case.kind.conditions(case, spec)
    for size in case.kind.sizes:
        if size.words and getattr(case, size.name) >= size.stated_from:
            candidates[size.name] = Between(at_least=getattr(case, size.name))
    return candidates


def _without_condition(lab: Lab, reproducer: Reproducer, name: str, condition: Condition) -> list[Experiment] | None:
    """None if the backend's limits, or the rest of the case, leave no way to take the condition away."""
    case, kind = reproducer.case, reproducer.case.kind
    without = removed(name, condition, case, lab.spec)
    controls = kind.controls(case, without, name, lab.spec)
    if not controls or holds(name, condition, kind.fit(without, lab.spec)):
        return None
    is_plain_call = not reproducer.failure.place.claims and len(reproducer.failure.calls) == 1
    if is_plain_call and name in kind.on_request and name in reproducer.step.property.uses:
        # Its own property has no case without it. The reference has, and checks all but that property's claims.
        reproducer = replace(reproducer, step=Step(reference, case))
    return [lab.experiment(reproducer, control) for control in controls]


def _are_cured(experiments: list[Experiment]) -> bool:
    return all(each.passed or each.declined for each in experiments) and any(each.passed for each in experiments)


def _narrowed(lab: Lab, reproducer: Reproducer, name: str, condition: Condition) -> Condition:
    feature = reproducer.case.kind.feature_of.get(name)
    if feature is None or condition is not True:
        return condition
    if feature.narrow:
        return feature.narrow(lab, reproducer)  # type: ignore[no-any-return]
    return _failing_values(lab, reproducer, feature) if feature.names_values else True


def _each_value(lab: Lab, reproducer: Reproducer, name: str, options: Collection[Any], seeds: int = 2) -> Tried:
    tried = {}
    for option in options:
        case = reproducer.case.edit(**{name: option})
        if case == reproducer.case:
            tried[option] = Experiment(failed=reproducer)
        elif getattr(case.kind.fit(case, lab.spec), name) == option:
            tried[option] = lab.experiment(reproducer, case, seeds)
    return tried


def _all_told_apart(tried: Tried) -> bool:
    return all(any(experiment) for experiment in tried.values())


def _failing_values(lab: Lab, reproducer: Reproducer, feature: Feature) -> Condition:
    # On a tiny case many values have the same effect, so they are told apart on a larger one.
    case = reproducer.case
    base = lab.fails_near(reproducer, case.kind.roomier(case), seeds=0) or reproducer
    tried = _each_value(lab, base, feature.field, dict.fromkeys([*feature.values, getattr(case, feature.field)]), 0)
    failing = [option for option, each in tried.items() if each.failed]
    return failing if _all_told_apart(tried) and len(failing) < 0.75 * len(tried) else True


def _clears(experiment: Experiment, failure: Failure, changed: str) -> bool:
    """Whether the fault is absent from a case, and not merely too small for another dtype's bound to show."""
    if experiment.passed and changed == "dtype":
        return experiment.passed.would_show(failure)
    return bool(experiment.passed or experiment.declined)
