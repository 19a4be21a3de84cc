"""Known findings: bugs that are shown, and fail nothing. Each names a narrow trigger and its symptom."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import tomli
import tomli_w
from packaging.specifiers import SpecifierSet
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, field_validator, model_validator

from attncheck.harness.case import Case
from attncheck.harness.contract import Description, Spec
from attncheck.harness.errors import suggest
from attncheck.harness.evidence import Failure, Symptom
from attncheck.harness.faults.trigger import TRAITS, Trigger, fires, holds, removed
from attncheck.harness.files import plain_keys, read_document, validated
from attncheck.harness.findings import CheckedCase, Finding
from attncheck.harness.subject import Step
from attncheck.harness.trial import reference


class Entry(BaseModel):
    model_config = ConfigDict(extra="forbid")

    id: str
    summary: str
    backends: list[str]
    versions: dict[str, str] = {}
    devices: list[str] = []
    when: Trigger
    remove: list[str] = []  # the conditions to take away for the control; by default the first
    property: str = "reference"  # any other: the bug shows under that property alone
    symptoms: list[Symptom] = Field(min_length=1)
    outputs: list[str] = []
    message: str = ""
    avoid: bool = False  # the bug corrupts memory, so the search must keep off its trigger
    witness: CheckedCase | None = None  # without one, nobody is told when the bug is gone

    @model_validator(mode="before")
    @classmethod
    def _as_typed(cls, data: Any) -> Any:
        data = plain_keys(data, "ledger entry")
        if isinstance(data, dict) and isinstance(when := plain_keys(data.get("when"), "when"), dict):
            data["when"] = {k: v if isinstance(v, (bool, list, dict, BaseModel)) else [v] for k, v in when.items()}
        return data

    @field_validator("versions")
    @classmethod
    def _specifiers(cls, versions: dict[str, str]) -> dict[str, str]:
        for specifier in versions.values():
            SpecifierSet(specifier)
        return versions

    @model_validator(mode="after")
    def _names_traits(self) -> Entry:
        for name in self.when:
            if name not in TRAITS:
                raise ValueError(f"`when` has no trait {name!r}. {suggest(name, TRAITS)}")
        if not self.when and self.property == reference.name:
            raise ValueError("`when` needs a condition, or the entry would hide every other fault too")
        if not set(self.remove) <= set(self.when):
            raise ValueError("`remove` may name only conditions of `when`")
        return self

    @functools.cached_property
    def removal(self) -> Trigger:
        return {name: self.when[name] for name in self.remove or list(self.when)[:1]}

    def applies(self, backend: str, description: Description) -> bool:
        versions = description.versions
        return (
            backend in self.backends
            and (not self.devices or description.device.partition(":")[0] in self.devices)
            and all(
                package in versions and SpecifierSet(specifier).contains(versions[package], prereleases=True)
                for package, specifier in self.versions.items()
            )
        )

    def suspects(self, step: Step, failure: Failure) -> bool:
        """Trigger and symptom agree. It is a match only once the control passes too."""
        return (
            failure.symptom in self.symptoms
            and (not self.outputs or not failure.claim or failure.output in self.outputs)
            and self.message in failure.message
            and self.property in (reference.name, step.property.name)
            and fires(self.when, failure.case)
        )

    def control(self, step: Step, failure: Failure, spec: Spec) -> Step | None:
        """The same case with the trigger removed."""
        if self.property != reference.name and not self.when:
            return without_trigger({}, Step(reference, step.case), failure.case, spec)
        return without_trigger(self.removal, step, failure.case, spec)


def one_for_each_id(entries: Iterable[Entry]) -> list[Entry]:
    """A bug with several triggers has an entry for each, and is shown once."""
    return list({entry.id: entry for entry in entries}.values())


def without_trigger(conditions: Trigger, step: Step, failing: Case, spec: Spec) -> Step | None:
    """A step on which none of the conditions holds: the same property if it allows that, else the general one."""
    attempts = [(step.property, step.case)] if step.case.edit(empty_rows=failing.empty_rows) == failing else []
    for chosen, case in (*attempts, (reference, failing)):
        for name, condition in conditions.items():
            case = removed(name, condition, case, spec)
        adapted = chosen.adapt(case, spec)
        if adapted and not any(holds(name, condition, adapted) for name, condition in conditions.items()):
            return Step(chosen, adapted)
    return None


class Accepted(BaseModel):
    """A change that is no fault, and that a gate lets through: support lost, or a note that got worse."""

    model_config = ConfigDict(extra="forbid")
    backend: str
    change: str


class Ledger(BaseModel):
    model_config = ConfigDict(extra="forbid")
    format: Literal[1] = 1
    known: list[Entry] = []
    accepted: list[Accepted] = []


def read_ledgers(paths: Iterable[Path]) -> Ledger:
    ledgers = [validated(Ledger, plain_keys(read_document(path, tomli.loads), path), path) for path in paths]
    return Ledger(
        known=[entry for ledger in ledgers for entry in ledger.known],
        accepted=[change for ledger in ledgers for change in ledger.accepted],
    )


def entry_for(finding: Finding, routes: Iterable[Trigger]) -> str:
    """A finding as the text of ledger entries, one for each trigger that was seen to lead to it."""
    witness = finding.case.brief()
    if finding.case.window:
        witness["window"] = ["none" if side is None else side for side in finding.case.window]
    texts: dict[str, None] = {}
    for route in (route for route in routes if route or finding.needs_property):
        # How a row came to be empty does not matter.
        when = {"empty_rows": True} if "empty_rows" in route else route
        when = when | {
            name: route[name] for name in ("grads", "return_lse") if name in route and finding.output != "out"
        }
        fields = {
            "id": finding.id,
            "summary": finding.diagnosis,
            "backends": [finding.backend],
            "symptoms": ["wrong", "nan"] if finding.symptom in ("wrong", "nan") else [finding.symptom],
            **({"property": finding.needs_property} if finding.needs_property else {}),
        }
        tables = {"when": TypeAdapter(Trigger).dump_python(when, exclude_none=True)}
        tables |= {"witness": witness} if fires(when, finding.case) else {}
        texts["[[known]]\n" + "".join(f"{key} = {_inline(value)}\n" for key, value in (fields | tables).items())] = None
    return "\n".join(texts)


def _inline(value: Any) -> str:
    """TOML on one line, which reads better in a terminal than the nested tables of a TOML writer."""
    if isinstance(value, dict):
        return "{" + ",".join(f" {key} = {_inline(item)}" for key, item in value.items()) + " }"
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(_inline, value))}]"
    return tomli_w.dumps({"_": value}).removeprefix("_ = ").strip()


def acceptance_of(backend: str, change: str) -> str:
    return f"[[accepted]]\n{tomli_w.dumps({'backend': backend, 'change': change})}"
