"""Finds a kind of subject by its name, so that cases, declarations and saved files need hold only that."""

from __future__ import annotations

import functools
import importlib
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from attncheck.harness.kind import Kind

# Each module has a `KIND`. It is imported on first use, which in a worker never comes.
KINDS = {"kernel": "attncheck.kernels.kind"}
DEFAULT_KIND = "kernel"  # of an undecorated function, and of a saved file that names none


@functools.cache
def kind_named(name: str) -> Kind[Any, Any, Any]:
    if name not in KINDS:
        raise ValueError(f"kind must be one of {', '.join(KINDS)}")
    kind: Kind[Any, Any, Any] = importlib.import_module(KINDS[name]).KIND
    return kind


class OfAKind:
    kind_name: ClassVar[str]

    @property
    def kind(self) -> Kind[Any, Any, Any]:
        return kind_named(self.kind_name)
