"""A serving engine's life, as a Hypothesis state machine. It plans the steps that `serving_life` plays."""

from collections.abc import Callable
from typing import Any

import hypothesis
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from attncheck.kernels.generation.strategies import draw_below, generating

Steps = tuple[tuple[str, int, int], ...]
SEQUENCES = 3
TOKEN_COUNTS = (1, 2, 3, 5, 8, 15, 16, 17, 33, 64)


@st.composite
def _one_of(draw: st.DrawFn, options: tuple[int, ...]) -> int:
    return options[draw_below(draw, len(options))]


SEQUENCE, TOKENS = _one_of(tuple(range(SEQUENCES))), _one_of(TOKEN_COUNTS)


def _alive(machine: "EngineLife") -> bool:
    return bool(machine.lengths)


class EngineLife(RuleBasedStateMachine):
    def __init__(self, finished: Callable[[Steps], Any]) -> None:
        super().__init__()
        self.finished = finished
        self.steps: list[tuple[str, int, int]] = []
        self.lengths: dict[int, int] = {}

    def _living(self, index: int) -> int:
        return sorted(self.lengths)[index % len(self.lengths)]

    def _vacant(self) -> int:
        return min(set(range(SEQUENCES)) - set(self.lengths))

    @precondition(lambda self: len(self.lengths) < SEQUENCES)
    @rule(tokens=TOKENS)
    def prefill(self, tokens: int) -> None:
        """Takes the lowest free slot, and so reuses what an ended sequence left there."""
        self.steps.append(("prefill", self._vacant(), tokens))
        self.lengths[self._vacant()] = tokens

    @precondition(_alive)
    @rule(index=SEQUENCE, tokens=TOKENS)
    def chunked_prefill(self, index: int, tokens: int) -> None:
        self.steps.append(("prefill", self._living(index), tokens))
        self.lengths[self._living(index)] += tokens

    @precondition(_alive)
    @rule()
    def decode(self) -> None:
        self.steps.append(("decode", 0, 1))
        self.lengths = {sequence: length + 1 for sequence, length in self.lengths.items()}

    @precondition(lambda self: 0 < len(self.lengths) < SEQUENCES)
    @rule(index=SEQUENCE)
    def fork(self, index: int) -> None:
        self.steps.append(("fork", self._living(index), 0))
        self.lengths[self._vacant()] = self.lengths[self._living(index)]

    @precondition(_alive)
    @rule(index=SEQUENCE, tokens=TOKENS)
    def roll_back(self, index: int, tokens: int) -> None:
        sequence = self._living(index)
        self.steps.append(("roll_back", sequence, tokens))
        self.lengths[sequence] = max(0, self.lengths[sequence] - tokens)

    @precondition(_alive)
    @rule(index=SEQUENCE)
    def free(self, index: int) -> None:
        self.steps.append(("free", self._living(index), 0))
        del self.lengths[self._living(index)]

    def teardown(self) -> None:
        self.finished((*self.steps, ("decode", 0, 1)))


def lives(count: int, seed: int) -> list[Steps]:
    planned: list[Steps] = []
    factory = hypothesis.seed(seed)(lambda: EngineLife(planned.append))
    run_state_machine_as_test(factory, settings=generating(count))  # type: ignore[arg-type]
    return planned
