"""Known findings: bugs that are shown, and fail nothing. Each names a narrow trigger and its symptom."""

from __future__ import annotations

import functools
import tomllib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

import tomli_w
from packaging.specifiers import SpecifierSet
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationInfo, field_validator, model_validator

from attncheck.harness.data.case import BaseCase
from attncheck.harness.data.evidence import Failure, Symptom
from attncheck.harness.data.findings import Finding
from attncheck.harness.data.kinds import DEFAULT_KIND, kind_named
from attncheck.harness.data.spec import BaseSpec
from attncheck.harness.data.stored_case import as_toml, read_case
from attncheck.harness.data.trigger import Trigger, fires, holds, removed
from attncheck.harness.errors import suggest
from attncheck.harness.files import plain_keys, read_document, validated
from attncheck.harness.subject import Subject
from attncheck.harness.trial import Property, Step, by_name, reference


class Entry(BaseModel):
    model_config = ConfigDict(extra="forbid")

    id: str
    summary: str
    backends: list[str]
    kind: str = DEFAULT_KIND
    versions: dict[str, str] = {}
    devices: list[str] = []
    when: Trigger
    remove: list[str] = []  # the conditions to take away for the control; by default the first
    property: str = "reference"  # any other: the bug shows under that property alone
    symptoms: list[Symptom] = Field(min_length=1)
    outputs: list[str] = []
    message: str = ""
    avoid: bool = False  # the bug corrupts memory, so the search must keep off its trigger
    from_source: bool = False  # it was read, and not seen, so a witness that passes retires it
    witness: Any = None  # a case; without one, nobody is told when the bug is gone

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

    @field_validator("witness")
    @classmethod
    def _of_its_kind(cls, witness: Any, info: ValidationInfo) -> BaseCase | None:
        if witness is None:
            return None
        return read_case(witness, info.data.get("kind", DEFAULT_KIND), info.data.get("property", ""))

    @model_validator(mode="after")
    def _names_traits(self) -> Entry:
        names = kind_named(self.kind).condition_names
        for name in self.when:
            if name not in names:
                raise ValueError(f"`when` has no trait {name!r}. {suggest(name, names)}")
        if not self.when and self.property == reference.name:
            raise ValueError("`when` needs a condition, or the entry would hide every other fault too")
        if self.from_source and self.witness is None:
            raise ValueError("`from_source` needs a witness, which confirms the entry or retires it")
        if not set(self.remove) <= set(self.when):
            raise ValueError("`remove` may name only conditions of `when`")
        return self

    @functools.cached_property
    def removal(self) -> Trigger:
        return {name: self.when[name] for name in self.remove or list(self.when)[:1]}

    def applies(self, subject: Subject) -> bool:
        if subject.spec.kind_name != self.kind or not {subject.name, subject.name.lower()} & set(self.backends):
            return False
        if self.devices and subject.device_type not in self.devices:
            return False
        for package, specifier in self.versions.items():
            version = subject.versions.get(package)
            if version is None or not SpecifierSet(specifier).contains(version, prereleases=True):
                return False
        return True

    def witness_step(self, properties: Sequence[Property], spec: BaseSpec) -> Step | None:
        """None without a witness, or if its property is not selected or cannot take it."""
        chosen = by_name(properties, self.property)
        if chosen is None or self.witness is None:
            return None
        case = chosen.adapt(self.witness, spec)
        return Step(chosen, case) if case else None

    def suspects(self, step: Step, failure: Failure) -> bool:
        """Trigger and symptom agree. It is a match only once the control passes too."""
        return (
            failure.symptom in self.symptoms
            and (not self.outputs or not failure.claim or failure.output in self.outputs)
            and self.message in failure.message
            and self.property in (reference.name, step.property.name)
            and fires(self.when, failure.case)
        )

    def control(self, step: Step, failure: Failure, spec: BaseSpec) -> Step | None:
        """The same case with the trigger removed."""
        if self.property != reference.name and not self.when:
            return without_trigger({}, Step(reference, step.case), failure.case, spec)
        return without_trigger(self.removal, step, failure.case, spec)


def one_for_each_id(entries: Iterable[Entry]) -> list[Entry]:
    """A bug with several triggers has an entry for each, and is shown once."""
    return list({entry.id: entry for entry in entries}.values())


def without_trigger(conditions: Trigger, step: Step, failing: BaseCase, spec: BaseSpec) -> Step | None:
    """A step on which none of the conditions holds: the same property if it allows that, else the general one."""
    observed = {name: getattr(failing, name) for name in failing.kind.observed_fields}
    attempts = [(step.property, step.case)] if step.case.edit(**observed) == failing else []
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
    ledgers = [validated(Ledger, plain_keys(read_document(path, tomllib.loads), path), path) for path in paths]
    return Ledger(
        known=[entry for ledger in ledgers for entry in ledger.known],
        accepted=[change for ledger in ledgers for change in ledger.accepted],
    )


def entry_for(finding: Finding, triggers: Iterable[Trigger]) -> str:
    """A finding as the text of ledger entries, one for each trigger that was seen to lead to it."""
    witness = as_toml(finding.case, finding.needs_property or "")
    texts: dict[str, None] = {}
    for trigger in triggers:
        if not trigger and not finding.needs_property:
            continue
        when = kind_named(finding.kind).ledger_conditions(trigger, finding.output)
        fields = {
            "id": finding.id,
            "summary": finding.diagnosis,
            "backends": [finding.backend],
            "symptoms": ["wrong", "nan"] if finding.symptom in ("wrong", "nan") else [finding.symptom],
        }
        if finding.kind != DEFAULT_KIND:
            fields["kind"] = finding.kind
        if finding.needs_property:
            fields["property"] = finding.needs_property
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
