"""Predicts how long a backend needs for a case, so that a slow one is neither starved nor taken for hung."""

import math
from collections.abc import Iterator

from attncheck.harness.data.case import BaseCase

Work = tuple[int, ...]


def work_of(case: BaseCase) -> Work:
    """Each factor that time may grow with, as a power of two."""
    return tuple(max(1, factor).bit_length() for factor in case.kind.work(case))


def work_up_to_twice(case: BaseCase) -> Work:
    return tuple(power + 1 for power in work_of(case))


def growth(seen: Work, work: Work) -> int:
    return 1 << sum(a - b for a, b in zip(work, seen, strict=True) if a > b)


class Pace:
    def __init__(self) -> None:
        self.fastest: dict[object, dict[Work, float]] = {}  # for each of the backend's paths
        self.quickest, self.slowest = math.inf, 0.0

    def record(self, case: BaseCase, seconds: float) -> None:
        work, seen = work_of(case), self.fastest.setdefault(case.kind.path(case), {})
        seen[work] = min(seconds, seen.get(work, math.inf))
        self.quickest, self.slowest = min(seconds, self.quickest), max(seconds, self.slowest)

    def _estimates(self, case: BaseCase) -> Iterator[float]:
        """Each is an upper one for a call, if time grows at most in proportion to each factor."""
        work, timings = work_of(case), self.fastest.get(case.kind.path(case), {})
        if self.fastest and len(timings) < 3:  # a first call may be slow for once, and must not close its path for good
            small = work_up_to_twice(case.kind.ordinary_case())
            timings = {small: self.quickest} | timings
        for seen, seconds in timings.items():
            yield seconds * growth(seen, work)

    def may_only_be_slow(self, case: BaseCase) -> bool:
        """A large case, far past any that has finished, cannot be told from a hang: time may grow faster than size."""
        work, finished = work_of(case), self.fastest.get(case.kind.path(case), {})
        return case.kind.is_large(case) and all(growth(seen, work) > 16 for seen in finished)

    @property
    def patience(self) -> float:
        """Seconds that are ample for a call like those so far, compiling included."""
        return 10 + 3 * self.slowest

    def estimate(self, case: BaseCase) -> float:
        return min(self._estimates(case), default=0.0)

    def affordable(self, case: BaseCase, seconds: float) -> bool:
        """A case near the backend's quickest is always affordable, however slow that is."""
        limit = max(seconds, 8 * self.quickest)
        return not self.fastest or any(estimate <= limit for estimate in self._estimates(case))
