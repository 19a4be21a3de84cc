"""Predicts how long a backend needs for a case, so that a slow one is neither starved nor taken for hung."""

import math
from collections.abc import Iterator

from attncheck.harness.case import Case

Size = tuple[int, ...]


def _size(case: Case) -> Size:
    """Each factor that time may grow with, as a power of two."""
    factors = (case.batch * case.q_heads * len(case.sequences or "1"), case.q_len // 4, case.kv_len // 4)
    return (*(max(1, factor).bit_length() for factor in factors), 2 * bool(case.grads))


class Pace:
    def __init__(self) -> None:
        self.fastest: dict[Size, float] = {}
        self.quickest = math.inf

    def record(self, case: Case, seconds: float) -> None:
        size = _size(case)
        self.fastest[size] = min(seconds, self.fastest.get(size, math.inf))
        self.quickest = min(seconds, self.quickest)

    def _estimates(self, case: Case) -> Iterator[float]:
        """Each is an upper one for a call, if time grows at most in proportion to each factor."""
        size = _size(case)
        for seen, seconds in self.fastest.items():
            yield seconds * 2 ** sum(a - b for a, b in zip(size, seen, strict=True) if a > b)

    def estimate(self, case: Case) -> float:
        return min(self._estimates(case), default=0.0)

    def affordable(self, case: Case, seconds: float) -> bool:
        """A case near the backend's quickest is always affordable, however slow that is."""
        limit = max(seconds, 8 * self.quickest)
        return not self.fastest or any(estimate <= limit for estimate in self._estimates(case))
