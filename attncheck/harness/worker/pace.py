"""Predicts how long a backend needs for a case, so that a slow one is neither starved nor taken for hung."""

import math
from collections import deque
from collections.abc import Iterator

from attncheck.harness.data.case import BaseCase

Work = tuple[int, ...]
SET_UP_BYTES = 2**29
NEAREST = 5  # timings for a forecast: some may have paid for a compile, and tiny ones say little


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
        self._most_effort, self._most_bytes = 1.0, 0
        self._latest: deque[float] = deque(maxlen=32)
        self._large: deque[tuple[float, float]] = deque(maxlen=64)  # the effort and the seconds of each

    def record(self, case: BaseCase, seconds: float, grown_bytes: int = 0) -> None:
        effort = case.kind.effort(case)
        self._most_effort = max(self._most_effort, effort)
        self._latest.append(seconds)
        if case.kind.is_large(case):
            self._large.append((effort, seconds))
        self._most_bytes = max(self._most_bytes, grown_bytes)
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

    def may_only_be_slow(self, case: BaseCase, timeout: float) -> bool:
        """Whether a large case cannot be told from a hang. Time may grow faster than size, and a machine be busy."""
        work, finished = work_of(case), self.fastest.get(case.kind.path(case), {})
        is_far_past_all = all(growth(seen, work) > 16 for seen in finished)
        return case.kind.is_large(case) and (is_far_past_all or 8 * self.estimate(case) > timeout)

    @property
    def patience(self) -> float:
        """Seconds that are ample for a call like those so far, compiling included."""
        return 10 + 3 * self.slowest

    @property
    def usual(self) -> float:
        """The seconds of a recent call, if it may have needed a compile: a quarter of them took this or longer."""
        return sorted(self._latest)[len(self._latest) * 3 // 4] if len(self._latest) > 4 else 0.0

    def estimate(self, case: BaseCase) -> float:
        return min(self._estimates(case), default=0.0)

    def forecast(self, case: BaseCase) -> float:
        """For a case far larger than any so far. What even the quickest call takes is mostly paid only once."""
        work, timings = work_of(case), self.fastest.get(case.kind.path(case), {})
        nearest = sorted(timings.items(), key=lambda timing: growth(timing[0], work))[:NEAREST]
        growing = (max(seconds - self.quickest, seconds / 32) * growth(seen, work) for seen, seconds in nearest)
        return self.quickest + min([*growing, self._at_the_worst_rate(case.kind.effort(case))])

    def _at_the_worst_rate(self, effort: float) -> float:
        """Of the calls that were nearly as large, whatever their shape and path."""
        rates = [seconds / seen for seen, seconds in self._large if 16 * seen >= effort]
        return 2 * effort * max(rates) if len(rates) >= 3 else math.inf

    def bytes_for(self, case: BaseCase) -> float:
        """If memory grows with the work. What libraries take at their first call does not."""
        return max(0, self._most_bytes - SET_UP_BYTES) * case.kind.effort(case) / self._most_effort

    def affordable(self, case: BaseCase, seconds: float) -> bool:
        """A case near the backend's quickest is always affordable, however slow that is."""
        limit = max(seconds, 8 * self.quickest)
        return not self.fastest or any(estimate <= limit for estimate in self._estimates(case))
