"""What tells one fault from another: `same_fault` for shrunk faults, and the last two for failures on one case."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from attncheck.harness.data.call import Place
from attncheck.harness.data.evidence import ANY_FINITE, Failure, Symptom, excess, manner_of
from attncheck.harness.data.kinds import kind_named
from attncheck.harness.data.trigger import Trigger


@dataclass(frozen=True)
class Identity:
    __pydantic_config__: ClassVar[Any] = {"extra": "forbid"}

    symptom: Symptom
    output: str
    place: Place
    trigger: Trigger  # every condition that it was not seen to do without
    cause: str | None = None  # the rival explanation that fits
    option: str | None = None  # the keyword, if the cause is that one is ignored
    needs_history: bool = False  # it shows only after earlier calls, or could not be repeated
    borderline: bool = False  # it depends on the values drawn, or is barely past the bound


def same_fault(a: Identity, b: Identity, kind_name: str) -> bool:
    """Both come from shrunk cases, so removing any trait of a trigger cures that case."""
    if a.cause and b.cause and (a.cause, a.option) != (b.cause, b.option):
        return False
    if a.cause and b.cause and (a.option or a.cause != "option_ignored"):
        return True
    if manner_of(a.symptom, a.place) != manner_of(b.symptom, b.place):
        return False
    return _show_alike(a, b) or kind_named(kind_name).are_triggered_alike(a, b)


def _show_alike(a: Identity, b: Identity) -> bool:
    if a.symptom == "error" and a.place.line:
        return True  # the same line raised
    if (a.place.claims or a.place.form) and (a.output, a.place) == (b.output, b.place):
        return True
    if a.place.rows and a.place.rows == b.place.rows:
        return True
    if a.needs_history and b.needs_history:
        return True
    # What a borderline fault seems to need is whatever happened to make it large enough to see.
    return a.borderline and b.borderline


def same_showing(a: Failure, b: Failure) -> bool:
    """The same symptom, output and place. Lines move between versions, and so does the signal of a stray access."""
    first, second = (replace(failure.place, line="") for failure in (a, b))
    return (manner_of(a.symptom, first), a.output, first) == (manner_of(b.symptom, second), b.output, second)


def same_values(a: Failure, b: Failure) -> bool:
    """Whether, wherever `b` is wrong, `a` has about the same wrong value."""
    if a.claim is None or b.claim is None:
        return a.claim is b.claim
    if a.got.shape != b.got.shape or len(a.calls) != len(b.calls):
        return False
    wrong = excess(b.got, b.claim.expected, b.claim.allowed) > 1
    with np.errstate(invalid="ignore"):
        # A wrong result is rounded too, and by more the further off it is.
        error = np.nan_to_num(abs(a.got - a.claim.expected), nan=0.0, posinf=0.0)
        room = np.where(b.claim.allowed < ANY_FINITE, 2 * b.claim.allowed, 0.0) + error / 4
        both_broken = ~np.isfinite(a.got) & ~np.isfinite(b.got)
        return bool((both_broken | (abs(a.got - b.got) <= room))[wrong].all())
