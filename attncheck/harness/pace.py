"""Predicts how long a backend needs for a case, so that a slow one is neither starved nor taken for hung."""

import math

from attncheck.harness.case import Case

Size = tuple[int, ...]


def _size(case: Case) -> Size:
    """Each factor that time may grow with, as a power of two."""
    factors = (case.batch * case.q_heads * len(case.sequences or "1"), case.q_len // 4, case.kv_len // 4)
    return (*(max(1, factor).bit_length() for factor in factors), 2 * bool(case.grads))


class Pace:
    def __init__(self) -> None:
        self.fastest: dict[Size, float] = {}
        self._estimates: dict[Size, float] = {}

    def record(self, case: Case, seconds: float) -> None:
        size = _size(case)
        if size not in self.fastest or seconds < self.fastest[size] / 2:
            self.fastest[size] = seconds
            self._estimates.clear()

    def estimate(self, case: Case) -> float:
        """An upper estimate for one call, if time grows at most in proportion to each factor."""
        size = _size(case)
        if size not in self._estimates:
            scaled = (
                seconds * 2 ** sum(a - b for a, b in zip(size, seen, strict=True) if a > b)
                for seen, seconds in self.fastest.items()
            )
            self._estimates[size] = min(scaled, default=0.0)
        return self._estimates[size]

    def affordable(self, case: Case, seconds: float) -> bool:
        """A case near the backend's quickest is always affordable, however slow that is."""
        quickest = min(self.fastest.values(), default=math.inf)
        return self.estimate(case) <= max(seconds, 8 * quickest)
