"""How a backend failed, as data: the calls, and the claim about their results that did not hold."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import numpy as np

from attncheck.harness.call import Call, Result
from attncheck.harness.case import Case
from attncheck.harness.dtypes import Array
from attncheck.harness.measures import MEASURES

Symptom = Literal["wrong", "nan", "error", "crash", "hang", "form", "mutated", "aliased", "reused"]
Rows = Literal["no_visible_key", "extreme_scores", "leading_keys_hidden"]


@dataclass(frozen=True)
class Place:
    """Where a failure shows. Each field is empty unless it applies."""

    __pydantic_config__: ClassVar[Any] = {"extra": "forbid"}

    exception: str = ""  # the class that was raised
    line: str = ""  # that raised it, or the status that the process ended with
    form: str = ""  # "shape", "dtype" or "device"
    claims: tuple[str, ...] = ()  # a property's own, which plain agreement with the reference does not make
    rows: Rows | None = None  # what the wrong rows have in common; worked out for shrunk failures only


def kind_of(symptom: Symptom, place: Place) -> tuple[str, str]:
    """Failures of different kinds are never one fault. NaN and a wrong number often are."""
    return ("wrong" if symptom == "nan" else symptom), place.line


@dataclass(frozen=True)
class Claim:
    """`measure(results, output, **arguments)` is within `allowed` of `expected`, element by element."""

    output: str
    expected: Array
    allowed: Array
    measure: str = "output"
    arguments: dict[str, Array] = field(default_factory=dict)
    says: str = ""  # what is wrong if it fails; empty for plain agreement with the reference

    def read(self, results: list[Result]) -> Array:
        with np.errstate(all="ignore"):
            arrays = [{name: x.astype(np.float64) for name, x in result.arrays.items()} for result in results[-3:]]
            return MEASURES[self.measure](arrays, self.output, **self.arguments)


def excess(got: Array, expected: Array, allowed: Array) -> Array:
    """Error over bound for each element: above 1 is wrong, and an unexpected NaN is infinitely so."""
    with np.errstate(all="ignore"):
        ratio = np.abs(got - expected) / (allowed + 1e-300)
        if np.isfinite(ratio.max(initial=0.0)):
            return ratio
        right = (got == expected) | (np.isnan(got) & np.isnan(expected)) | (allowed == np.inf)
        return np.where(right, 0.0, np.where(np.isnan(ratio), np.inf, ratio))


@dataclass(frozen=True)
class Failure:
    symptom: Symptom
    message: str
    calls: tuple[Call, ...]  # the last one failed
    result: Result
    output: str = "out"
    place: Place = Place()
    claim: Claim | None = None
    got: Array = None
    empty_rows: bool = False

    @property
    def case(self) -> Case:
        """What the failing call really had, which a property may have changed from its own case."""
        return self.calls[-1].case.edit(empty_rows=self.empty_rows)

    @property
    def kind(self) -> tuple[str, str]:
        return kind_of(self.symptom, self.place)


class Failed(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Declined(Exception):
    """The backend would not take the case."""


class Unchecked(Exception):
    """The case ran, but could show nothing."""
