"""Predicts how long a backend needs for a case, so that a slow one is neither starved nor taken for hung."""

import math
from collections.abc import Hashable, Iterator

from attncheck.harness.case import Case

Size = tuple[int, ...]


def _size(case: Case) -> Size:
    """Each factor that time may grow with, as a power of two."""
    factors = (case.batch * len(case.sequences or "1"), case.q_heads, case.q_len // 4, case.kv_len // 4)
    return tuple(max(1, factor).bit_length() for factor in factors)


def _growth(seen: Size, size: Size) -> int:
    return 1 << sum(a - b for a, b in zip(size, seen, strict=True) if a > b)


def _path(case: Case) -> Hashable:
    """What may select another kernel, with another pace."""
    return case.variant, bool(case.kv_lens), bool(case.grads)


class Pace:
    def __init__(self) -> None:
        self.fastest: dict[Hashable, dict[Size, float]] = {}
        self.quickest, self.slowest = math.inf, 0.0

    def record(self, case: Case, seconds: float) -> None:
        size, seen = _size(case), self.fastest.setdefault(_path(case), {})
        seen[size] = min(seconds, seen.get(size, math.inf))
        self.quickest, self.slowest = min(seconds, self.quickest), max(seconds, self.slowest)

    def _estimates(self, case: Case) -> Iterator[float]:
        """Each is an upper one for a call, if time grows at most in proportion to each factor."""
        size, own = _size(case), self.fastest.get(_path(case))
        # A first call may be slow for once, and must not close its path for good.
        untried = {(2, 2, 2, 4): self.quickest} if self.fastest else {}
        for seen, seconds in (untried | own if own and len(own) < 3 else own or untried).items():
            yield seconds * _growth(seen, size)

    def may_only_be_slow(self, case: Case) -> bool:
        """A large case, far past any that has finished, cannot be told from a hang: time may grow faster than size."""
        size, finished = _size(case), self.fastest.get(_path(case), {})
        is_large = max(case.scores, case.elements) >= 2**15
        return is_large and all(_growth(seen, size) > 16 for seen in finished)

    @property
    def patience(self) -> float:
        """Seconds that are ample for a call like those so far, compiling included."""
        return 10 + 3 * self.slowest

    def estimate(self, case: Case) -> float:
        return min(self._estimates(case), default=0.0)

    def affordable(self, case: Case, seconds: float) -> bool:
        """A case near the backend's quickest is always affordable, however slow that is."""
        limit = max(seconds, 8 * self.quickest)
        return not self.fastest or any(estimate <= limit for estimate in self._estimates(case))
