"""What there is to say of one feature of a kernel. Every list of features is derived from these definitions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from dataclasses import field as default
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from attncheck.harness.choices import Draw
from attncheck.harness.data.call import Tensor
from attncheck.harness.data.dtypes import Array
from attncheck.harness.data.feature import Feature, Weights
from attncheck.kernels.call import Call
from attncheck.kernels.case import Case
from attncheck.kernels.contract import Spec
from attncheck.kernels.oracle.problem import Problem

Draft = Any  # a Case's fields as attributes that can be set, while it is being fitted
Tensors = dict[str, Tensor]
Reach = tuple[int | None, int | None]  # keys to the left and to the right of a query's position; None is all


class Rival(NamedTuple):
    """What a kernel with one usual mistake would return for a call."""

    cause: str
    sentence: str
    call: Call | None = None  # the call that the kernel seems to answer instead
    spec: dict[str, Any] | None = None  # or the convention that it seems to follow
    problem: Problem | None = None  # or the problem that it seems to solve
    empty_rows: Array | float | None = None  # or what it gives on rows with no visible key
    last_resort: bool = False  # also describes the effect of many other mistakes
    option: str | None = None  # the keyword that it ignores


class Pattern(NamedTuple):
    """For a tensor that hides keys. In between, the builder gives each query a key, unless the case says not to."""

    draw: Callable[[Case, Generator], Array]  # True where a key may be attended; it broadcasts to the scores
    finish: Callable[[Array, Case, Generator], Tensors]


@dataclass(frozen=True, eq=False)
class KernelFeature(Feature):
    # What it is
    hides_keys: bool = False
    positional: str = ""  # if it depends on where a query sits: what to call it, as in "the window"
    reach: Callable[[Any], Reach] | None = None  # from its value: the keys that a query is sure not to lose to it
    over_last_keys: bool = False  # it needs a row's queries to be among its keys
    declared_by: str = ""  # a backend has it only if it sets this declaration
    of_the_model: bool = False  # an architecture has it or not, whoever calls it

    # Drawing
    often: float = 1.0  # how often it is on, as a multiple of the case's density of features
    share: float | None = None  # or the share of cases that have it, whatever their density
    draw: Callable[[Draw, Case, Spec], dict[str, Any]] | None = None  # its fields, if they depend on the sizes
    draw_to_matter: Callable[[Draw, Case, Spec], dict[str, Any]] | None = None  # for the plan, if `draw` often does not

    # Fitting, in this order
    brings: tuple[str, ...] = ()  # features that it switches on, and that a backend must have too
    plainest: Callable[[Draft], Any] | None = None  # its value when it is switched on that way; by default the first
    never_with: tuple[str, ...] = ()  # it gives way to these, unless the backend requires it
    allowed: Callable[[Spec], Sequence[Any] | None] | None = None  # the values that the declarations leave
    takes_any_declared: bool = False  # those need not be among `values`
    fit: Callable[[Draft, Spec], Any] | None = None  # its nearest valid value
    per_row: bool = False  # its value has a number for each batch row
    fit_to_sizes: Callable[[Draft], Any] | None = None
    needs: tuple[str, ...] = ()  # it means nothing unless one of these is on

    # Building. An option that is named like the field needs none of this
    sets_shapes: bool = False  # its value decides the shapes of tensors, and not only what one holds
    build: Callable[[Call, Spec, Generator], Tensors] | None = None  # given the call so far
    pattern: Pattern | None = None
    store: Callable[[Call, Call, Generator], Call] | None = None  # given the call so far, and the one before storing
    axes: str = ""  # of its tensor, from the last one back: batch, (query) head, query, key, or "." for another
    read: Callable[[Call], dict[str, Any]] | None = None  # the fields that describe a call which was changed by hand

    # Presenting
    presented: Callable[[Any, Spec], Any] | None = None  # its argument in the backend's own convention
    when_off: Mapping[str, Any] = default(default_factory=dict)  # for keywords that must be passed; by default None

    # Properties and diagnosis
    others: Callable[[Any], Iterable[Any]] | None = None  # from its value: others that a stale cache might hold
    widened: Callable[[Case, int, int], Any] | None = None  # its value in a case with so many more queries and keys
    rivals: Callable[[Call, Spec, Problem], Iterable[Rival]] | None = None
    can_be_ignored: bool = True  # leaving its keyword out gives a rival

    @property
    def changes_only_values(self) -> bool:
        return super().changes_only_values or bool((self.build or self.pattern) and not self.sets_shapes)

    def probability(self, density: float) -> float:
        return self.share or min(0.9, density * self.often)

    def values_for(self, spec: Spec) -> Weights:
        """Those to draw. Fitting would turn each one that the backend lacks into its first, and starve the others."""
        allowed = self.allowed(spec) if self.allowed else None
        if allowed is None:
            return self.values
        declared = {value: 1.0 for value in allowed if self.takes_any_declared}
        return declared or {value: weight for value, weight in self.values.items() if value in allowed}


def evenly(options: Iterable[Any], **heavier: float) -> Weights:
    return {option: heavier.get(str(option), 1.0) for option in options}


def ignored(call: Call, keyword: str, **as_if: Any) -> Rival:
    return Rival("option_ignored", f"`{keyword}` is ignored", call.changed(**as_if), option=keyword)


def inverted(call: Call, keyword: str) -> Rival:
    sentence = f"`{keyword}` is inverted: True is taken to hide a key"
    return Rival("inverted_mask", sentence, call.changed(**{keyword: ~call[keyword]}))


def int32_tensor(numbers: Array) -> Tensor:
    return Tensor(np.array(numbers, np.int32), "int32")


def vector(case: Case, values: Array, dtype: str) -> Tensor:
    """For a tensor with one number for each row or head."""
    return Tensor(values.astype(dtype), dtype, "guarded" if case.sliced_vectors else "contiguous")
