"""What a backend of any kind declares, and what its signature says. Standard library only."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from attncheck.harness.data.kinds import OfAKind
from attncheck.harness.errors import UsageError

RULED_OUT = "ruled out by its `accepts` predicate"


@dataclass(frozen=True)
class BaseSpec(OfAKind):
    """A kind's decorator makes one. The last three fields come from the signature."""

    dtypes: tuple[str, ...] = ("float32", "float16", "bfloat16")
    device: str | None = None
    variants: tuple[str, ...] = ()
    compiles: bool = False
    without: tuple[str, ...] = ()
    without_on: Mapping[str, tuple[str, ...]] | None = None
    accepts: Callable[[Any], object] | None = None

    setup: Callable[[], object] | None = None
    packages: tuple[str, ...] = ()
    hint: str = ""
    kernel: str = ""

    keywords: frozenset[str] = frozenset()
    always: frozenset[str] = frozenset()  # passed in every call
    left_alone: tuple[str, ...] = ()  # parameters that are no keyword of the contract

    @functools.cached_property
    def missing(self) -> tuple[str, ...]:
        """The case's fields for the features that this backend does not have."""
        return self.kind.missing(self)


class Parameter(NamedTuple):
    """One of a backend's parameters, in a form that can leave its process."""

    name: str
    kind: inspect._ParameterKind
    required: bool
    on_by_default: bool  # its default is True, or a float above 0


def with_spec(function: Callable[..., Any], spec: BaseSpec) -> Callable[..., Any]:
    """For decorators. A function is wrapped, so that it can be declared in several ways."""
    if inspect.isclass(function):
        function.attncheck_spec = spec  # type: ignore[attr-defined]
        return function

    @functools.wraps(function, updated=())
    def declared_backend(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    declared_backend.attncheck_spec = spec  # type: ignore[attr-defined]
    return declared_backend


def declared(function: Any) -> tuple[BaseSpec | None, str]:
    """The declarations on a callable, on its `forward` or `__call__`, or under a partial; and the way to them."""
    for way in ("", ".forward", ".__call__", ".func"):
        holder = getattr(function, way[1:], None) if way else function
        spec = getattr(holder, "attncheck_spec", None)
        if isinstance(spec, BaseSpec):
            return spec, f"{way}.attncheck_spec"
    return None, ""


def parameters_of(function: Any, name: str) -> list[Parameter] | None:
    """None if Python cannot read its signature."""
    if inspect.isclass(function) or not callable(function):
        raise UsageError(f"{name} is not a function. Name a function, or an instance of an nn.Module.")
    try:
        signature = inspect.signature(getattr(inspect.unwrap(function), "forward", function))
    except ValueError:
        return None
    return [
        Parameter(p.name, p.kind, p.default is p.empty, isinstance(p.default, (bool, float)) and p.default > 0)
        for p in signature.parameters.values()
    ]
