"""How a backend failed, as data: the calls, and the claim about their results that did not hold."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from attncheck.harness.data.call import BaseCall, Place, Result
from attncheck.harness.data.case import BaseCase
from attncheck.harness.data.dtypes import Array

Symptom = Literal["wrong", "nan", "error", "crash", "hang", "form", "mutated", "aliased", "reused"]
ANY_FINITE = 1e300  # as a tolerance: the value is not judged, but NaN and inf are still wrong


def manner_of(symptom: Symptom, place: Place) -> tuple[str, str]:
    """Failures in different manners are never one fault. NaN and a wrong number often are."""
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
    case: BaseCase  # what the failing call really had, which a property may have changed from its own case
    calls: tuple[BaseCall, ...]  # the last one failed
    result: Result
    output: str = "out"
    place: Place = field(default_factory=Place)
    claim: Claim | None = None
    got: Array = None

    @property
    def manner(self) -> tuple[str, str]:
        return manner_of(self.symptom, self.place)


class Location(NamedTuple):
    """Where a failure's wrong values lie, as a plain observation."""

    sentence: str
    rows: str | None = None


class Explanation(NamedTuple):
    """The usual mistake that reproduces a fault's failures."""

    cause: str
    sentence: str
    option: str | None  # the keyword, if the cause is that one is ignored
    rivals: frozenset[str]  # those that fit alike
    cases: tuple[BaseCase, ...]  # on which they reproduced the failure


class Failed(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Declined(Exception):
    """The backend would not take the case."""


class Unchecked(Exception):
    """The case ran, but could show nothing."""
