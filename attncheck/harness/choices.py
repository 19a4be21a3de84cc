"""The Hypothesis strategies that every case is made of: named, weighted choices."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Iterable
from typing import Any

from hypothesis.internal.conjecture.data import ConjectureData
from hypothesis.strategies import SearchStrategy

from attncheck.harness.data.feature import Weights

Draw = Callable[[SearchStrategy[Any]], Any]  # what `@composite` gives its function
Usual = dict[int, list[int]]  # for some choices, by label: the indices of their most usual options


class _Choice(SearchStrategy[Any]):
    """Hypothesis's own strategies take no weights, and have no name by which the sweep could know them."""

    def __init__(self, name: str, draw: Callable[[ConjectureData], Any]) -> None:
        super().__init__()
        self.name, self._draw = name, draw

    def do_draw(self, data: ConjectureData) -> Any:
        return self._draw(data)

    def calc_label(self) -> int:
        return _label(self.name)

    def __repr__(self) -> str:
        return f"choice({self.name!r})"


def weighted(name: str, weights: Weights) -> SearchStrategy[Any]:
    """One of the keys, in proportion to its weight. Hypothesis shrinks towards the first."""
    return _weighted(name, tuple(weights), tuple(weights.values()))


def one_of(name: str, options: Iterable[Any]) -> SearchStrategy[Any]:
    return weighted(name, dict.fromkeys(options, 1))


@functools.lru_cache(4096)
def _weighted(name: str, options: tuple[Any, ...], weights: tuple[float, ...]) -> SearchStrategy[Any]:
    total = sum(weights) * (1 + 1e-9)  # Hypothesis wants them to sum to less than 1
    shares = {index: weight / total for index, weight in enumerate(weights)}
    return _Choice(name, lambda data: options[data.draw_integer(0, len(options) - 1, weights=shares)])


@functools.lru_cache(4096)
def chance(name: str, probability: float) -> SearchStrategy[bool]:
    return _Choice(f"{name}?", lambda data: data.draw_boolean(probability))


@functools.lru_cache(4096)
def below(name: str, limit: int) -> SearchStrategy[int]:
    return _Choice(name, lambda data: data.draw_integer(0, limit - 1))


def usually(name: str, weights: Weights, *options: Any) -> Usual:
    """Says which options of `weighted(name, weights)` nearly every backend takes."""
    indices = [list(weights).index(option) for option in options if option in weights]
    return {_label(name): indices} if indices else {}


def _label(name: str) -> int:
    return zlib.crc32(name.encode())
