"""How each obligation stands, and what that leaves a verdict worth."""

from __future__ import annotations

from collections import Counter, deque

from attncheck.harness.data.case import BaseCase
from attncheck.harness.data.findings import Outcome, Strength
from attncheck.harness.planner import Obligation, Planner
from attncheck.harness.search.covering import meets
from attncheck.harness.trial import Step

MOST_INSENSITIVE = 12  # cases of the open search that are weighed for one obligation
CHEAP = 1_500_000  # the cost of a case that is worth weighing, or using again


class Obligations:
    def __init__(self, planner: Planner) -> None:
        self.planner = planner
        self.core: dict[Obligation, Outcome] = dict.fromkeys(planner.core.obligations, "open")
        self.scale: dict[Obligation, Outcome] = dict.fromkeys(
            planner.scale.obligations if planner.scale else (), "open"
        )
        self.largest: dict[str, int] = {}
        self.passed: deque[BaseCase] = deque(maxlen=64)  # the latest
        self.passes = 0
        self.is_searching = False  # then cases are not made for obligations, and most show little
        self._weighed: Counter[Obligation] = Counter()

    def __getitem__(self, obligation: Obligation) -> Outcome:
        return self.core.get(obligation) or self.scale[obligation]

    def __setitem__(self, obligation: Obligation, outcome: Outcome) -> None:
        if self[obligation] != "met":
            (self.core if obligation in self.core else self.scale)[obligation] = outcome

    def record_pass(self, step: Step, has_gradients: bool) -> None:
        if not step.property.judges_its_case(step.case):
            return
        self.passed.append(step.case)
        self.passes += 1
        for name, size in self.planner.sizes_of(step.case).items():
            self.largest[name] = max(size, self.largest.get(name, 0))
        for each in meets(self.planner, step.case, self._worth_weighing(step.case)):
            lacks_gradients = ("grads", True) in each.needs and not has_gradients
            self[each] = "declined" if lacks_gradients else "met"

    def _worth_weighing(self, case: BaseCase) -> list[Obligation]:
        levels = self.planner.levels(case)
        unmet = [
            each for each, outcome in (self.core | self.scale).items() if outcome != "met" and each.needs <= levels
        ]
        if case.kind.cost(case) > CHEAP:
            return [each for each in unmet if not each.sensitive_to]
        self._weighed.update(unmet if self.is_searching else ())
        return [each for each in unmet if self._weighed[each] <= MOST_INSENSITIVE or not each.sensitive_to]

    def excuse_for(self, obligation: Obligation) -> Outcome | None:
        """A pair of features has the fate of either one that the backend declines, or is known to get wrong."""
        for other, outcome in self.core.items():
            if outcome in ("declined", "known") and other.needs < obligation.needs:
                return outcome
        return None

    def strength(self, core_is_done: bool, limited_by: str | None) -> Strength:
        def by_name(outcomes: dict[Obligation, Outcome]) -> dict[str, Outcome]:
            simplest_first = sorted(outcomes, key=lambda each: len(each.needs))
            return {each.name: outcomes[each] for each in simplest_first}

        return Strength(
            core=by_name(self.core),
            scale=by_name(self.scale),
            largest=self.largest,
            core_is_done=core_is_done,
            limited_by=limited_by,
        )

    def declined_too_much(self) -> str | None:
        for each, outcome in self.core.items():
            if outcome == "declined" and not each.may_be_declined:
                return (
                    f"it declined every case with {each.name}, and smaller ones say little. "
                    "If that is its limit, declare it with @attncheck.backend."
                )
        return None
