"""The features and variants that a backend names. A pass needs a passing case with each."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from attncheck.harness.data.case import BaseCase
from attncheck.harness.data.spec import BaseSpec
from attncheck.harness.data.trigger import Trigger, fires
from attncheck.harness.trial import BaseTrial, Property, reference

FAIR_TRIES = 8  # fewer may all have been declined for something else


@dataclass
class NamedFeature:
    name: str  # as the backend's author knows it
    used_when: Trigger  # its first condition is on the field that turns it on
    checked_by: list[Property]  # the properties that take any case with it
    tries: int = 0
    calls_taken: int = 0  # the tries that were not declined
    passed: bool = False
    has_no_case: bool = False  # the backend's other keywords and declarations leave none with it
    reasons: list[str] = field(default_factory=list)

    @property
    def field(self) -> str:
        return next(iter(self.used_when))

    def is_named_by(self, trigger: Trigger) -> bool:
        for name in self.used_when.keys() & trigger.keys():
            own, theirs = self.used_when[name], trigger[name]
            if isinstance(own, list) and isinstance(theirs, list):
                return own[0] in theirs
            if theirs is not False:
                return True
        return False


class NamedFeatures:
    def __init__(self, spec: BaseSpec, properties: Sequence[Property]) -> None:
        self.spec = spec
        # With none of its properties selected, the user has left a feature out.
        self.unproven = [feature for feature in _features_of(spec, properties) if feature.checked_by]

    def record(self, trial: BaseTrial) -> None:
        for feature in self.unproven:
            if fires(feature.used_when, trial.case):
                feature.tries += 1
                feature.calls_taken += trial.status != "declined"
                if trial.status in ("declined", "unchecked") and trial.reason not in feature.reasons:
                    feature.reasons.append(trial.reason)
        if trial.status == "passed":
            self.record_pass(trial.case)

    def record_pass(self, case: BaseCase) -> None:
        for feature in self.unproven:
            feature.passed = fires(feature.used_when, case)
        self.unproven = [feature for feature in self.unproven if not feature.passed]

    def explain(self, triggers: Iterable[Trigger]) -> None:
        """A fault whose trigger names a feature is why no case with that feature passes."""
        for trigger in triggers:
            self.unproven = [feature for feature in self.unproven if not feature.is_named_by(trigger)]

    def remarks(self) -> list[str]:
        left_out = [each.name for each in self.unproven if each.has_no_case and each.field not in self.spec.missing]
        return [f"never passed, since no case inside its limits has it: {', '.join(left_out)}"] if left_out else []

    def problem(self, was_cut_short: bool) -> str | None:
        parts = []
        for feature in self.unproven:
            if feature.field in self.spec.missing:
                parts.append(f"{feature.name} (it is passed only with keywords that the backend lacks)")
            elif was_cut_short and feature.tries < FAIR_TRIES:
                continue
            elif feature.reasons:
                parts.append(f"{feature.name} ({feature.reasons[0]})")
            elif feature.tries:
                parts.append(f"{feature.name} (every case met a known finding)")
        if not parts:
            return None
        return (
            f"it names features that passed no case: {'; '.join(parts)}. "
            "Declare what it lacks with @attncheck.backend(without=[...]), or take it out of `variants`."
        )


def _features_of(spec: BaseSpec, properties: Sequence[Property]) -> Iterator[NamedFeature]:
    general = [each for each in properties if each is reference]
    for feature in spec.kind.features:
        named = [keyword for keyword in feature.keywords if keyword in spec.keywords]
        if not named:
            continue
        own = [each for each in properties if each.uses == (feature.field,)]
        checked_by = own if feature.on_request else general
        yield NamedFeature(named[0], {feature.field: True}, checked_by)
        for keyword, used_when in feature.extra_keywords.items():
            if keyword in spec.keywords:
                yield NamedFeature(keyword, dict(used_when), checked_by)
    for variant in spec.variants:
        yield NamedFeature(f"the variant {variant}", {"variant": [variant]}, general)
