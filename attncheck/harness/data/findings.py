"""The data model of a run. Every report is a view of it, and `report.json` is the thing itself."""

from __future__ import annotations

from enum import IntEnum
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from attncheck.harness.data.call import Place
from attncheck.harness.data.evidence import Symptom
from attncheck.harness.data.identity import Identity
from attncheck.harness.data.kinds import DEFAULT_KIND
from attncheck.harness.data.stored_case import read_case
from attncheck.harness.data.trigger import Trigger

Shown = Literal["expected weights", "observed weights", "error over bound"]
Outcome = Literal["met", "open", "declined", "known", "out of reach", "ruled out"]  # of an obligation


class Status(IntEnum):
    """The exit statuses; they are pytest's own numbers."""

    PASSED = 0
    FINDINGS = 1
    INTERRUPTED = 2
    INCOMPLETE = 3
    USAGE = 4
    TOO_LITTLE_CHECKED = 5


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", ser_json_inf_nan="strings", defer_build=True)


class Grid(Record):
    """A corner of one head's matrix, for showing."""

    title: str
    shows: Shown
    first_row: int
    first_column: int
    cells: list[list[float]]

    @model_validator(mode="before")
    @classmethod
    def _from_first_release(cls, data: Any) -> Any:
        """Release 0.1.0 stored `shows` only as the start of the title."""
        if isinstance(data, dict) and "shows" not in data:
            return data | {"shows": str(data.get("title")).partition(",")[0]}
        return data


class Finding(Record):
    id: str = Field(pattern=r"^[\w-]+$")
    backend: str
    kind: str = DEFAULT_KIND
    property: str
    also: list[str] = []  # the other properties that the same fault breaks
    diagnosis: str
    cause: str | None = None  # the rival explanation that fits, if one does
    trigger: Trigger = {}
    other_triggers: bool = False  # whether it was also seen without that one
    symptom: Symptom
    output: str
    message: str
    identity: Identity | None = None  # absent from what release 0.1.0 wrote
    needs_property: str | None = None  # set if plain agreement with the reference does not show it
    case: Any  # of its kind
    tries: int = Field(default=1, ge=1, le=10_000)
    earlier_calls: int = 0
    versions: dict[str, str] = {}
    device: str = ""
    kernels: list[str] = []
    grids: list[Grid] = []
    meets_model: bool | None = None
    repro: str = ""
    reproduced: bool | None = None  # whether the script failed when it was run
    seconds_to_find: float = 0.0
    seconds_to_explain: float = 0.0
    files: dict[str, bytes] = Field(default={}, exclude=True)  # the rest of its folder

    @field_validator("case")
    @classmethod
    def _of_its_kind(cls, case: Any, info: ValidationInfo) -> Any:
        return read_case(case, info.data.get("kind", DEFAULT_KIND), info.data.get("needs_property") or "")

    def fault(self) -> Identity:
        return self.identity or Identity(self.symptom, self.output, Place(), self.trigger, self.cause)


class Tally(Record):
    reason: str = ""  # why the property holds
    note: bool = False
    unsupported: str | None = None
    checked: int = 0
    failed: int = 0
    known: int = 0
    declined: dict[str, int] = {}
    unchecked: dict[str, int] = {}
    remark: str | None = None  # what a note saw


class Known(Record):
    id: str
    summary: str
    hits: int = 0
    stale: bool = False  # its witness no longer fails
    from_source: bool = False  # the ledger has it from the library's source, and not from a run


class Reach(Record):
    reached: list[str]
    missed: list[str]


class Strength(Record):
    """What a verdict is worth."""

    core: dict[str, Outcome]
    scale: dict[str, Outcome]
    largest: dict[str, int]  # of each size, over the cases that passed
    core_is_done: bool  # every planned call of the core was made
    limited_by: str | None = None  # a limit of the user's own, other than a shard

    def shortfall(self) -> str | None:
        """Why the whole plan's core is not enough for a pass."""
        unmet = [name for name, outcome in self.core.items() if outcome == "open"]
        if self.limited_by or (self.core_is_done and not unmet):
            return None
        if self.core_is_done:
            return (
                f"no case that would show a mistake passed with: {listed(unmet)}. "
                "If that is outside the backend's limits, declare them with @attncheck.backend."
            )
        lacks = f", and still lacks {listed(unmet)}" if unmet else ""
        return (
            f"the plan's core did not end within ten minutes{lacks}. Run again if the backend keeps its compiles, "
            "divide the plan with -n or --attn-shard, or set a longer --attn-time."
        )


def listed(names: list[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


class Run(Record):
    backend: str
    versions: dict[str, str] = {}
    device: str = ""
    hardware: str = ""
    kernels: list[str] = []
    code: dict[str, list[str]] = {}  # in a gate: each folder that code came from, and its packages
    shards: list[str] = []
    seconds: float = 0.0
    peak: float = 0.0  # of error over bound, among the cases that passed
    properties: dict[str, Tally] = {}
    known: list[Known] = []
    coverage: dict[str, Reach] = {}
    strength: Strength | None = None  # absent from what release 0.1.0 wrote
    remarks: list[str] = []
    problem: str | None = None  # why this run is no verdict
    interrupted: bool = False

    @property
    def has_every_shard(self) -> bool:
        counts = {int(shard.partition("/")[2]) for shard in self.shards}
        return any(all(f"{index + 1}/{count}" in self.shards for index in range(count)) for count in counts)

    @property
    def checked(self) -> int:
        return sum(tally.checked for tally in self.properties.values() if not tally.note)


class Change(Record):
    kind: Literal[
        "new fault", "support lost", "note worse", "drift", "fixed", "support gained", "note better",
        "other kernel", "in both", "not repeatable",
    ]  # fmt: skip
    summary: str
    finding: str | None = None
    fails: bool = False
    accepted: bool = False
    entry: str = ""  # the ledger text that accepts it


class Drift(Record):
    compared: int = 0
    bit_equal: int = 0
    old_peak: float = 0.0
    new_peak: float = 0.0


class Gate(Record):
    old: Run
    new: Run
    changes: list[Change] = []
    drift: dict[str, Drift] = {}


class Report(Record):
    format: Literal[1] = 1
    attncheck: str
    seed: int
    profile: str
    model: str | None = None
    runs: list[Run] = []
    findings: list[Finding] = []
    gate: Gate | None = None
    missing_shards: list[str] = []
    unfinished: bool = False  # its run has not ended, or was killed

    @property
    def status(self) -> Status:
        if any(run.interrupted for run in self.runs):
            return Status.INTERRUPTED
        if any(change.fails for change in self.gate.changes) if self.gate else self.findings:
            return Status.FINDINGS
        if self.missing_shards or self.unfinished:
            return Status.INCOMPLETE
        if not self.runs or any(run.problem for run in self.runs):
            return Status.TOO_LITTLE_CHECKED
        return Status.PASSED
