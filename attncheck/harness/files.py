"""Reading users' files with errors that name the file and the field, and writing ours atomically."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from attncheck.harness.errors import UsageError, suggest

LARGEST_TEXT = 2**26  # bytes


def read_document(path: Path, parse: Callable[[str], Any]) -> dict[str, Any]:
    try:
        if path.stat().st_size > LARGEST_TEXT:
            raise UsageError(f"{path}: larger than the limit of {LARGEST_TEXT // 2**20} MiB")
        document = parse(path.read_text("utf-8-sig"))
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path}: not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}: cannot be parsed: {error}") from None
    if not isinstance(document, dict):
        raise UsageError(f"{path}: holds a {type(document).__name__}, not a table of fields")
    return document


def plain_keys(table: Any, source: object) -> Any:
    """Keys as people type them: any letter case, and - for _."""
    if not isinstance(table, dict):
        return table
    plain = {key.strip().lower().replace("-", "_"): value for key, value in table.items()}
    if len(plain) < len(table):
        raise UsageError(f"{source}: a key is given twice, in different spellings")
    return plain


def validated[Model: BaseModel](model: type[Model], data: Any, source: object) -> Model:
    try:
        return model.model_validate(data)
    except ValidationError as invalid:
        unknown = ("extra_forbidden", "unexpected_keyword_argument")
        error = min(invalid.errors(), key=lambda error: error["type"] not in unknown)
        field = ".".join(map(str, error["loc"]))
        if error["type"] in unknown:
            schema = model.model_json_schema()
            names = {
                name for part in (schema, *schema.get("$defs", {}).values()) for name in part.get("properties", ())
            }
            hint = suggest(str(error["loc"][-1]), names if error["loc"][1:] else model.model_fields)
            raise UsageError(f"{source}: unknown key {field!r}. {hint}") from None
        problem = error["msg"].removeprefix("Value error, ")
        given = "" if isinstance(error["input"], dict) else f", not {repr(error['input'])[:80]}"
        raise UsageError(f"{source}: {field or 'the file'}: {problem}{given}") from None


def write_atomically(path: Path, content: str | bytes) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
        partial.replace(path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
