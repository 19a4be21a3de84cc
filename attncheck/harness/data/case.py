"""What every kind's cases have in common. Standard library only."""

from __future__ import annotations

import functools
from dataclasses import asdict
from typing import Any, ClassVar, Literal, TypeVar

from attncheck.harness.data.kinds import OfAKind

Dtype = Literal["float32", "float16", "bfloat16", "float64"]
Storage = Literal["int8", "float8_e4m3fn"]
Layout = Literal[
    "contiguous", "guarded", "transposed", "heads_first", "packed", "longer_buffer", "wider_buffer", "more_heads",
    "misaligned", "odd_rows", "column_major", "every_other", "broadcast_batch", "broadcast_heads", "broadcast_length",
    "broadcast_all", "overlapping", "huge_stride",
]  # fmt: skip
MAX_ELEMENTS = 2**28  # for one tensor, or the scores: 128k keys with 64 queries need an eighth of it

SomeCase = TypeVar("SomeCase", bound="BaseCase")


class BaseCase(OfAKind):
    """A subclass is a frozen dataclass. Each default is the plainest value: the one that shrinking moves towards."""

    always_shown: ClassVar[tuple[str, ...]] = ()

    dtype: Dtype
    variant: str | None
    grads: tuple[str, ...]  # the inputs that need gradients
    seed: int

    @classmethod
    @functools.cache
    def plain(cls) -> dict[str, Any]:
        """Each field's plainest value."""
        return asdict(cls())  # type: ignore[call-overload, no-any-return]

    def edit(self: SomeCase, **changes: Any) -> SomeCase:
        """A changed copy."""
        if unknown := changes.keys() - vars(self).keys():
            raise TypeError(f"a Case has no field {unknown.pop()!r}")
        # Several times faster than dataclasses.replace, and the search edits cases all the time.
        edited = object.__new__(type(self))
        edited.__dict__.update(self.__dict__, **changes)
        return edited

    def has(self, field: str) -> bool:
        """Whether a field is off its plainest value. A size that follows from the fields is plainest at 1."""
        return bool(getattr(self, field) != self.plain().get(field, 1))

    def without(self: SomeCase, *names: str) -> SomeCase:
        plain = self.plain()
        return self.edit(**{name: plain.get(name, 1) for name in names})

    @property
    def is_history(self) -> bool:
        """Whether it describes a run of calls that build on each other."""
        return False

    def for_predicates(self: SomeCase) -> SomeCase:
        """As an `accepts` predicate is given it."""
        return self

    def brief(self) -> dict[str, Any]:
        """The fields that differ from their defaults, and always the sizes."""
        return {name: value for name, value in vars(self).items() if name in self.always_shown or self.has(name)}

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        """How Hypothesis prints a failing case."""
        fields = ", ".join(f"{name}={value!r}" for name, value in self.brief().items())
        printer.text(f"{type(self).__name__}({fields})")

    def __str__(self) -> str:
        parts = (f"{name}={value}".replace(" ", "") for name, value in self.brief().items())
        return " ".join(part if len(part) <= 200 else f"{part[:200]}...)" for part in parts)
