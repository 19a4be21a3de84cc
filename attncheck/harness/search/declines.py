"""A planned case has many features, and one of them may be declined. This finds the nearest case that is not."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from attncheck.harness.data.case import BaseCase
from attncheck.harness.planner import Level, Planner

HOPELESS = 6  # declines of cases with a level, and none taken
GIVEN_UP = (1, 2, 3, 5, 8, 100)  # how many of the likeliest suspects each try does without
GIVEN_UP_AT_SCALE = (1, 3, 100)  # a large case takes time to build, even if it is then declined


class Declines:
    def __init__(self, planner: Planner) -> None:
        self.planner, self.kind = planner, planner.spec.kind
        self.taken: Counter[Level] = Counter()
        self.declined: Counter[Level] = Counter()
        self.latest_taken: BaseCase = self.kind.ordinary_case()

    def learn(self, case: BaseCase, was_taken: bool) -> None:
        (self.taken if was_taken else self.declined).update(self._suspects(case))
        if was_taken:
            self.latest_taken = case

    def lighter(self, case: BaseCase, given_up: Sequence[int]) -> Iterator[BaseCase]:
        """The case itself, and then with ever more given up. What is never taken is left out from the start."""
        suspects = sorted(self._suspects(case), key=self._share_taken)
        hopeless = sum(self.declined[each] >= HOPELESS and not self.taken[each] for each in suspects)
        first = hopeless if self.taken else 0
        yield from dict.fromkeys(self._without(case, suspects[: first + count]) for count in (0, *given_up))

    def _suspects(self, case: BaseCase) -> list[Level]:
        features = [(each.field, True) for each in self.kind.features if case.has(each.field) and not each.is_recipe]
        return [*features, *((name, getattr(case, name)) for name in self.planner.refusable)]

    def _share_taken(self, level: Level) -> tuple[bool, float]:
        return self.taken[level] > 0, (self.taken[level] + 1) / (self.taken[level] + self.declined[level] + 2)

    def _without(self, case: BaseCase, suspects: list[Level]) -> BaseCase:
        for name, _ in suspects:
            is_switch = name not in self.planner.refusable
            case = case.without(name) if is_switch else case.edit(**{name: getattr(self.latest_taken, name)})
        return self.kind.fit(case, self.planner.spec)  # type: ignore[no-any-return]
