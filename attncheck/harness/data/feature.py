"""How a kind describes the fields of its cases, so that the core can shrink them, and name them in triggers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from dataclasses import field as default
from typing import Any, NamedTuple

Weights = Mapping[Any, float]
Path = tuple[int, ...]  # indices into a value's nested tuples


@dataclass(frozen=True, eq=False)
class Feature:
    """One field of a case that is off by default. A kind's subclass adds how it is drawn and built."""

    field: str

    # The backend's keywords
    keywords: tuple[str, ...] = ()  # a backend has the feature if it names all of these
    extra_keywords: Mapping[str, Mapping[str, Any]] = default(
        default_factory=dict
    )  # each with the trigger that uses it
    options: Mapping[str, Any] = default(default_factory=dict)  # the keywords that are no tensor, and their types

    # Its values
    values: Weights = default(default_factory=lambda: {True: 1})  # when it is on, and how often each is drawn
    on_request: bool = False  # only a property that asks for it gets it
    is_recipe: bool = False  # it says how numbers are made: simplified last, and in no trigger
    in_values: bool = False  # it is no recipe, yet changes no shape, stride or option, and so costs no compile

    # Shrinking, once it has proved that the feature must stay on
    simplest: tuple[Any, ...] = ()  # values to try, from the simplest up
    instead: Callable[[Any], Iterable[Any]] | None = None  # cases without it, if just switching it off will not do
    simpler: Callable[[Any, Any], Iterable[Any]] | None = None  # more cases to try, from a case and the declarations
    is_list: bool = False  # any item may be left out
    least: int | None = None  # every whole number in its value may be lowered to this
    lowered: Callable[[Any, int, int], Any] | None = None  # a case with one whole item lowered to a number

    # Triggers
    words: str = ""  # by default "with" and its keyword
    in_triggers: bool = True
    names_values: bool = False  # a trigger lists the values that fail, if others pass
    narrow: Callable[[Any, Any], Any] | None = None  # or it gets its condition from this, given a lab and a reproducer
    words_for_values: str = ""  # by default "with", its field and "{}"

    @property
    def changes_only_values(self) -> bool:
        """Switching a keyword on or off changes more, of course."""
        return self.is_recipe or self.in_values

    @property
    def tensors(self) -> tuple[str, ...]:
        return tuple(keyword for keyword in (*self.keywords, *self.extra_keywords) if keyword not in self.options)


class Size(NamedTuple):
    name: str
    words: str = ""  # "with {} or more keys". Without them it is in no trigger
    stated_from: int = 2  # below this, that the size is needed says nothing
    first_try: Mapping[str, int] = {}  # a leap that shrinking tries before it lowers this size


class Trait(NamedTuple):
    """A condition on a case that no single field holds."""

    name: str
    read: Callable[[Any], Any]
    remove: Callable[[Any], Any]
    words: str = ""


def numbers_in(value: Any) -> dict[Path, int]:
    """Each whole number in a number or in nested tuples, by the indices that lead to it."""

    def walk(item: Any, path: Path) -> Iterator[tuple[Path, int]]:
        if isinstance(item, int):
            yield path, item
        elif isinstance(item, tuple):
            for index, inner in enumerate(item):
                yield from walk(inner, (*path, index))

    return dict(walk(value, ()))
