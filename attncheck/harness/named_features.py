"""The features and variants that a backend names. A pass needs a passing case with each."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from attncheck.harness.case import Case
from attncheck.harness.contract import FEATURE_KEYWORDS, Spec
from attncheck.harness.faults.trigger import Trigger, holds
from attncheck.harness.subject import Outcome
from attncheck.harness.trial import Property, reference


@dataclass
class Feature:
    name: str  # as the backend's author knows it
    trait: str  # the Case field that turns it on
    value: Any = None  # of that field, if only one will do
    tries: int = 0
    calls_taken: int = 0  # the tries that were not declined
    passed: bool = False
    reasons: list[str] = field(default_factory=list)

    def is_in(self, case: Case) -> bool:
        if self.name == "cu_seqlens_k":
            return any(queries != keys for queries, keys in case.sequences or ())
        if self.value is not None:
            return bool(getattr(case, self.trait) == self.value)
        return case.has(self.trait)

    def is_named_by(self, trigger: Trigger) -> bool:
        if self.name == "cu_seqlens_k" and "lengths_differ" in trigger:
            return True
        if self.trait not in trigger:
            return False
        if self.value is not None:
            return holds(self.trait, trigger[self.trait], Case().edit(**{self.trait: self.value}))
        return trigger[self.trait] is not False

    def checked_by(self, properties: Sequence[Property]) -> list[Property]:
        """The properties that take any case with this feature. With none selected, the user has left it out."""
        if self.trait == "dropout_p":
            return [each for each in properties if each.uses == ("dropout_p",)]
        return [each for each in properties if each is reference]


class NamedFeatures:
    def __init__(self, spec: Spec, properties: Sequence[Property]) -> None:
        self.spec = spec
        self.unproven = [feature for feature in _features_of(spec) if feature.checked_by(properties)]

    def record(self, case: Case, outcome: Outcome) -> None:
        for feature in self.unproven:
            if feature.is_in(case):
                feature.tries += 1
                feature.calls_taken += outcome.status != "declined"
                feature.passed = outcome.status == "passed"
                if outcome.reason and not outcome.failure and outcome.reason not in feature.reasons:
                    feature.reasons.append(outcome.reason)
        self.unproven = [feature for feature in self.unproven if not feature.passed]

    def explain(self, triggers: Iterable[Trigger]) -> None:
        """A fault whose trigger names a feature is why no case with that feature passes."""
        for trigger in triggers:
            self.unproven = [feature for feature in self.unproven if not feature.is_named_by(trigger)]

    def problem(self) -> str | None:
        parts = []
        for feature in self.unproven:
            if feature.trait in self.spec.missing:
                parts.append(f"{feature.name} (it is passed only with keywords that the backend lacks)")
            elif feature.reasons:
                parts.append(f"{feature.name} ({feature.reasons[0]})")
            elif feature.tries:
                parts.append(f"{feature.name} (every case met a known fault)")
        if not parts:
            return None
        return (
            f"it names features that passed no case: {'; '.join(parts)}. "
            "Declare what it lacks with @attncheck.backend(without=[...]), or take it out of `variants`."
        )


def _features_of(spec: Spec) -> Iterator[Feature]:
    traits: dict[str, str] = {}
    for keyword, trait in FEATURE_KEYWORDS.items():
        if keyword in spec.keywords:
            traits.setdefault(trait, keyword)
    for trait, keyword in traits.items():
        yield Feature(keyword, trait)
    if "cu_seqlens_k" in spec.keywords and "sequences" in traits and not spec.equal_lengths:
        yield Feature("cu_seqlens_k", "sequences")
    if "rotary_interleaved" in spec.keywords and "rotary" in traits:
        yield Feature("rotary_interleaved", "rotary", "interleaved")
    for variant in spec.variants:
        yield Feature(f"the variant {variant}", "variant", variant)
