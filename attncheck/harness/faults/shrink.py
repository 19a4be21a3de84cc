"""Shrinks a failure to the smallest sizes, fewest features and simplest values."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from attncheck.harness.data.case import BaseCase
from attncheck.harness.data.feature import Feature, Path, Size, numbers_in
from attncheck.harness.faults.lab import Lab, Reproducer, is_costly
from attncheck.harness.trial import Step

EDGES = (8, 16, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 512, 768, 1024, 2048, 4096, 8192, 16384, 32768, 65536)
LADDER = sorted({0, 1, 2, 3, 4, 5, *(edge + step for edge in EDGES for step in (-1, 0, 1, 2))})
MOST_NUMBERS = 24  # of one feature's value, that are lowered


class Shrinker:
    def __init__(self, lab: Lab, reproducer: Reproducer) -> None:
        self.lab, self.best, self.kind = lab, reproducer, reproducer.case.kind
        self.is_frugal = is_costly(lab.subject, reproducer.failure)
        self.switches = [feature for feature in self.kind.features if not feature.is_recipe]
        self.recipes = [feature for feature in self.kind.features if feature.is_recipe]
        self.settled: set[str] = set()  # the sizes below which it had time to look

    @property
    def case(self) -> BaseCase:
        return self.best.case

    def run(self) -> Reproducer:
        numbers = ["seed", *(feature.field for feature in self.recipes)]
        if self.is_frugal:
            self._simplify_for_free()
            self._leap()
        for _ in range(4):
            start = self.case.without(*numbers)
            self._try(self.case.edit(**self.kind.first_try), seeds=0)
            self._switch_off()
            for feature in self.switches:
                self._simplify(feature)
            for size in self.kind.sizes:
                self._lower_size(size)
            self._lower_equal_sizes()
            if clearer := self.kind.clearer(self.case):
                self.best = self.lab.fails_near(self.best, clearer) or self.best
            if self.case.without(*numbers) == start:
                break
        self._simplify_earlier_steps()
        for feature in self.recipes:
            self._simplify_recipe(feature.field, feature.simplest)
        self._simplify_recipe("seed", (0, 1))
        return self.best

    def _simplify_for_free(self) -> None:
        """These changes keep every shape and option, so a kernel that compiles needs no compile for them."""
        for feature in self.kind.features:
            if not feature.changes_only_values or not self.case.has(feature.field):
                continue
            if feature.keywords:
                self._try_earlier(feature.field, feature.simplest)
            else:
                self._try(self.case.without(feature.field), seeds=0)

    def _leap(self) -> None:
        """Many changes at once, since a few experiments may be all that there is time for."""
        small = self.case.edit(**self.kind.first_try)
        small = small.edit(**{size.name: min(getattr(small, size.name) or 0, 4) or None for size in self.kind.sizes})
        for feature in self.switches:
            if feature.least is not None and not feature.is_list:
                for path, number in numbers_in(getattr(small, feature.field)).items():
                    lowered = _with_item(getattr(small, feature.field), path, min(number, 2))
                    small = small.edit(**{feature.field: lowered})
        self._try(small, self.case.edit(**self.kind.first_try), seeds=1)
        groups = [[feature.field for feature in self.switches if self.case.has(feature.field)]]
        for group in groups:  # the list grows as it is read
            if len(group) > 1 and not self._try(self.case.without(*group), seeds=0):
                groups += [group[: len(group) // 2], group[len(group) // 2 :]]

    def _try(self, *cases: BaseCase, seeds: int = 2) -> bool:
        """Moves to the first of these that is no larger, and still fails."""
        for case in dict.fromkeys(cases):
            moved = self.lab.moved(self.best, case)
            if moved is None or moved.case == self.case or self.kind.extent(moved.case) > self.kind.extent(self.case):
                continue
            if found := self.lab.fails_near(self.best, case, seeds):
                self.best = found
                return True
        return False

    def _try_earlier(self, name: str, options: Iterable[Any]) -> None:
        for option in options:
            if getattr(self.case, name) == option or self._try(self.case.edit(**{name: option})):
                return

    def _switch_off(self) -> None:
        self._try_earlier("dtype", self.lab.spec.dtypes)
        self._try_earlier("variant", self.lab.spec.variants)
        for feature in self.switches:
            if not self.case.has(feature.field):
                continue
            without = feature.instead(self.case) if feature.instead else [self.case.without(feature.field)]
            if not self._try(*without):
                self._try_earlier(feature.field, feature.simplest)
        for feature in self.recipes:
            if feature.instead:
                self._try(*feature.instead(self.case), seeds=0)

    def _simplify(self, feature: Feature) -> None:
        """For a feature that has to stay on."""
        name = feature.field
        if feature.is_list:
            self._halve_list(name)
            for index in reversed(range(len(getattr(self.case, name) or ()))):
                items = getattr(self.case, name)
                if len(items) > max(1, index):
                    self._try(self.case.edit(**{name: items[:index] + items[index + 1 :]}), seeds=0)
        if feature.simpler and self.case.has(name):
            self._try(*feature.simpler(self.case, self.lab.spec))
        if feature.least is not None:
            for path in list(numbers_in(getattr(self.case, name)))[:MOST_NUMBERS]:
                self._lower_number(feature, path, feature.least)

    def _halve_list(self, name: str) -> None:
        while len(items := getattr(self.case, name) or ()) > 8:
            halves = items[: len(items) // 2], items[len(items) // 2 :]
            if not self._try(*(self.case.edit(**{name: half}) for half in halves), seeds=0):
                return

    def _lower_number(self, feature: Feature, path: Path, least: int) -> None:
        def lowered(number: int) -> list[BaseCase]:
            value = getattr(self.case, feature.field)
            if path not in numbers_in(value):
                return []
            cases = [self.case.edit(**{feature.field: _with_item(value, path, number)})]
            if feature.lowered:
                cases.append(feature.lowered(self.case, path[0], number))
            return cases

        self._lower(numbers_in(getattr(self.case, feature.field)).get(path, 0), lowered, least)

    def _lower_size(self, size: Size) -> None:
        self._try(self.case.edit(**size.first_try), seeds=0)
        self._lower(getattr(self.case, size.name) or 0, lambda number: self.kind.smaller(self.case, size.name, number))
        if not self.lab.out_of_time:
            self.settled.add(size.name)

    def _lower(self, current: int, cases_with: Callable[[int], list[BaseCase]], least: int = 1) -> None:
        """Climbs the ladder of tile edges to the first value that fails, then bisects below it."""
        passing = least - 1
        rungs = [number for number in LADDER if least <= number < current]
        while rungs:
            # Where experiments are costly, the ladder is bisected too, but for its lowest rungs.
            number = rungs[len(rungs) // 2] if self.is_frugal and rungs[0] > 2 else rungs[0]
            if self._try(*cases_with(number), seeds=_seeds_for(number)):
                current = number
            else:
                passing = number
            rungs = [rung for rung in rungs if passing < rung < current]
        while current - passing > 1 and not self.lab.out_of_time:
            middle = (current + passing) // 2
            if self._try(*cases_with(middle), seeds=0):
                current = middle
            else:
                passing = middle

    def _lower_equal_sizes(self) -> None:
        """A fault that needs two sizes to be equal outlasts no change to one of them."""
        names = [size.name for size in self.kind.sizes]
        for number in {getattr(self.case, name) or 0 for name in names}:
            equal = [name for name in names if getattr(self.case, name) == number]
            if number > 2 and len(equal) > 1:
                self._try(*(self.case.edit(**dict.fromkeys(equal, smaller)) for smaller in (2, 3)))

    def _simplify_earlier_steps(self) -> None:
        """Makes each earlier call differ from the failing one in as little as it can."""
        for index in range(min(len(self.best.before), 4)):
            for name, value in vars(self.case).items():
                earlier, case = self.best.before[index]
                adapted = earlier.adapt(case.edit(**{name: value}), self.lab.spec)
                if adapted and adapted != case and not self.lab.out_of_time:
                    before = _with_item(self.best.before, (index,), Step(earlier, adapted))
                    self.best = self.lab.retry(replace(self.best, before=before)) or self.best

    def _simplify_recipe(self, name: str, options: Iterable[Any]) -> None:
        for option in options:
            if getattr(self.case, name) == option or self.lab.out_of_time:
                return
            moved = self.lab.moved(self.best, self.case.edit(**{name: option}))
            if moved and (found := self.lab.retry(moved)):
                self.best = found
                return


def _seeds_for(size: int) -> int:
    """The smaller a case, the likelier that one draw of values misses a fault by luck."""
    if size <= 2:
        return 3
    return 1 if size <= 40 else 0


def _with_item(items: Any, path: Path, value: Any) -> Any:
    if not path:
        return value
    return tuple(_with_item(item, path[1:], value) if i == path[0] else item for i, item in enumerate(items))
