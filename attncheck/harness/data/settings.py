"""The settings of a run: `[tool.attncheck]`, overridden by options. Every front door reads them here."""

from __future__ import annotations

import os
import tomllib
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from attncheck.harness.data.workload import Workload, from_config
from attncheck.harness.errors import UsageError
from attncheck.harness.files import plain_keys, read_document, validated

# Seconds of search, and of shrinking for one finding.
PROFILES = {"quick": (2.0, 2.0), "default": (20.0, 8.0), "deep": (300.0, 30.0)}
PATHS = ("report", "ledger", "cases", "model")


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    seed: int = 0
    time: float | None = Field(default=None, gt=0)
    timeout: float = Field(default=60.0, gt=0, le=86_400)
    device: str | None = None
    profile: Literal["quick", "default", "deep"] = "default"
    report: Path | None = Path("attncheck-report")
    strict: bool = False
    ledger: Path | None = None
    cases: Path | None = None
    model: Path | None = None
    workload: Workload | None = None
    shard: str = Field(default="1/1", pattern=r"^[1-9]\d{0,3}/[1-9]\d{0,3}$")
    only_model: bool = False
    max_drift: float | None = Field(default=None, ge=0)

    @field_validator("profile", "device", mode="before")
    @classmethod
    def _any_letter_case(cls, value: Any) -> Any:
        return value.strip().lower() if isinstance(value, str) else value

    @field_validator("report")
    @classmethod
    def _can_be_written(cls, folder: Path | None) -> Path | None:
        """Said now, not after the search."""
        nearest = folder and next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
        if nearest and not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise ValueError("must be a folder that can be written to")
        return folder

    @field_validator("shard")
    @classmethod
    def _shard_exists(cls, shard: str) -> str:
        index, count = map(int, shard.split("/"))
        if index > count:
            raise ValueError("must be I/N with I from 1 to N")
        return shard

    @property
    def search_seconds(self) -> float:
        return self.time or PROFILES[self.profile][0]

    @property
    def time_limit(self) -> str | None:
        """If the user has set one, what to call it. Otherwise a run takes as long as its plan needs."""
        if self.time:
            return f"the limit of {self.time:g} s"
        return "the quick profile" if self.profile == "quick" else None

    @property
    def shrink_seconds(self) -> float:
        return PROFILES[self.profile][1]


def read_settings(options: dict[str, Any], start: Path | None = None) -> Settings:
    """Options that are not None, over the nearest pyproject.toml at or above `start`."""
    start = start or Path.cwd()
    table: dict[str, Any] = {}
    path = next((p for folder in (start, *start.parents) if (p := folder / "pyproject.toml").is_file()), None)
    if path:
        source = f"{path} [tool.attncheck]"
        tools = plain_keys(plain_keys(read_document(path, tomllib.loads), path).get("tool", {}), path)
        found = plain_keys(tools.get("attncheck", {}), source)
        if isinstance(found, dict) and "workload" in found:
            found["workload"] = plain_keys(found["workload"], source)
        table = validated(Settings, found, source).model_dump(exclude_unset=True)
        table |= {name: path.parent / table[name] for name in PATHS if table.get(name)}
    given = {name: value for name, value in options.items() if value is not None}
    settings = validated(Settings, table | given, "options")
    if settings.cases and not settings.cases.exists():
        raise UsageError(f"{settings.cases}: the folder of saved cases does not exist")
    if settings.model:
        own = settings.workload.model_dump(exclude_unset=True) if settings.workload and "model" not in given else {}
        settings.workload = from_config(settings.model).model_copy(update=own)
    return settings
