from collections.abc import Mapping
from typing import Any, Protocol

Weights = Mapping[Any, float]


class Chooser(Protocol):
    """A source of decisions. Each has a name, so that a sweep can tell which have met."""

    def pick(self, name: str, options: Weights) -> Any: ...

    def chance(self, name: str, probability: float) -> bool: ...

    def below(self, name: str, limit: int) -> int: ...
