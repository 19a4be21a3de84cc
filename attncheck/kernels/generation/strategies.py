"""Hypothesis strategies over the space of cases."""

from collections.abc import Callable, Collection
from typing import Any

import hypothesis
from hypothesis import strategies as st

from attncheck.harness.chooser import Weights
from attncheck.kernels.case import Case
from attncheck.kernels.contract import Spec
from attncheck.kernels.features import KEYWORDS
from attncheck.kernels.generation.space import draw_case

EVERY_FEATURE = Spec(keywords=frozenset(KEYWORDS))
BOOLEANS = st.booleans()


def draw_below(draw: Callable[..., Any], limit: int) -> int:
    """From booleans only: Hypothesis seeds integers with constants from whichever modules are loaded."""
    low = 0
    while limit - low > 1:
        middle = (low + limit) // 2
        low, limit = (middle, limit) if draw(BOOLEANS) else (low, middle)
    return low


class _Drawing:
    def __init__(self, draw: Callable[..., Any]) -> None:
        self.draw = draw

    def pick(self, name: str, options: Weights) -> Any:
        remaining = list(options)
        while len(remaining) > 1:  # halves by weight
            weights = [options[option] for option in remaining]
            middle = max(1, sum(2 * sum(weights[: i + 1]) <= sum(weights) for i in range(len(weights))))
            remaining = remaining[middle:] if self.draw(BOOLEANS) else remaining[:middle]
        return remaining[0]

    def chance(self, name: str, probability: float) -> bool:
        return probability > 0 and self.draw(BOOLEANS) and (probability > 0.4 or self.chance(name, 2 * probability))

    def below(self, name: str, limit: int) -> int:
        return draw_below(self.draw, min(limit, 256))


@st.composite
def cases(draw: st.DrawFn, spec: Spec = EVERY_FEATURE, wanted: Collection[str] = (), largest: float = 1e9) -> Case:
    """Cases inside a backend's limits: shapes, masks, GQA mappings, cache offsets, dtypes and layouts."""
    return draw_case(_Drawing(draw), spec, wanted, largest)


def generating(count: int) -> hypothesis.settings:
    """Every setting is given, so that no profile of the user's, nor CI's, changes the cases."""
    return hypothesis.settings(
        max_examples=count,
        stateful_step_count=12,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        derandomize=False,
        backend="hypothesis",
        verbosity=hypothesis.Verbosity.quiet,
        suppress_health_check=list(hypothesis.HealthCheck),
    )


def sample(strategy: st.SearchStrategy[Case], count: int, seed: int) -> list[Case]:
    drawn: list[Case] = []

    @hypothesis.seed(seed)
    @generating(count)
    @hypothesis.given(strategy)
    def collect(case: Case) -> None:
        drawn.append(case)

    collect()
    return drawn
