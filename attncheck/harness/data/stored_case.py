"""Cases in saved files and ledgers: each is read by the rules of its own kind."""

import functools
from typing import Any

from pydantic import TypeAdapter

from attncheck.harness.data.case import BaseCase
from attncheck.harness.data.kinds import kind_named
from attncheck.harness.errors import suggest


def read_case(data: Any, kind_name: str, property_name: str = "") -> BaseCase:
    """For pydantic's validators. `property_name` is the property that the case was stored for."""
    kind = kind_named(kind_name)
    if isinstance(data, dict):
        for name in data.keys() - kind.case_type.plain().keys():
            raise ValueError(f"unknown key {name!r}. {suggest(name, kind.case_type.plain())}")
        data = {name: _with_nulls(value) for name, value in data.items() if value != []}  # [] is off
        data = kind.migrated(data, property_name)
    case: BaseCase = _adapter(kind_name).validate_python(data)
    if case.seed < 0:
        raise ValueError("seed cannot be negative")
    kind.check_stored_case(case)
    return case


def as_toml(case: BaseCase, property_name: str = "") -> dict[str, Any]:
    """The fewest fields from which `read_case` gives this case."""
    fields = case.brief()
    for name in case.kind.migrated(fields, property_name):
        fields[name] = getattr(case, name)
    for name, value in fields.items():
        if isinstance(value, tuple):
            fields[name] = ["none" if item is None else item for item in value]
    return fields


def _with_nulls(value: Any) -> Any:
    """TOML has no null, so in a list it is written "none"."""
    if isinstance(value, list):
        return [None if item == "none" else item for item in value]
    return value


@functools.cache
def _adapter(kind_name: str) -> TypeAdapter[Any]:
    return TypeAdapter(kind_named(kind_name).case_type)
