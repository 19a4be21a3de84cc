"""A finding's recorded calls, saved as JSON and .npz, so that it outlives any change to the generator."""

from __future__ import annotations

import functools
import io
import json
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, Field, create_model

from attncheck.harness.data.call import BaseCall, Tensor
from attncheck.harness.data.case import MAX_ELEMENTS, BaseCase, Dtype, Layout, SomeCase, Storage
from attncheck.harness.data.dtypes import Array, carrier
from attncheck.harness.data.evidence import Claim, Declined
from attncheck.harness.data.findings import Finding, Record, Report
from attncheck.harness.data.kinds import DEFAULT_KIND, KINDS, kind_named
from attncheck.harness.data.spec import BaseSpec
from attncheck.harness.data.stored_case import read_case
from attncheck.harness.errors import UsageError
from attncheck.harness.files import read_document, validated
from attncheck.harness.trial import BaseTrial, Property

FORMAT = 1
TensorForm = tuple[Dtype | Storage | Literal["bool", "int32"], Layout]


@dataclass(frozen=True, eq=False)
class Recorded(Property):
    """A property that makes fixed calls, and so fits no case but its own."""

    case: BaseCase | None = None

    def adapt(self, case: SomeCase, spec: BaseSpec) -> SomeCase | None:
        return case if case == self.case else None


@dataclass(frozen=True)
class Recording:
    calls: tuple[BaseCall, ...]  # the last one fails
    claim: Claim | None
    tries: int = 1
    earlier: int = 0  # how many of the calls only set the scene
    basis: str = ""  # the declarations that a property's own claim was worked out under

    def as_property(self, name: str) -> Property:
        """Makes the same calls again, on any backend, and judges them by that backend's declarations."""

        def replay(t: BaseTrial) -> None:
            own_claim = self.claim if self.claim and self.claim.says else None
            if own_claim and self.basis != basis_of(own_claim, self.calls[-1], t.spec):
                raise Declined("its expected values hold for another alignment or arithmetic than this backend's")
            for call in self.calls[: self.earlier]:
                t.rehearse(call)
            for _ in range(self.tries):
                for call in self.calls[self.earlier :]:
                    result = t.run(call, judge=not own_claim)
                if self.claim and self.claim.output in t.case.kind.gradients:
                    t.require_gradients(result)
                if own_claim:
                    what = (own_claim.expected, own_claim.allowed, own_claim.output, own_claim.measure)
                    t.claim(own_claim.says, *what, **own_claim.arguments)

        return Recorded(replay, alias=name, case=self.calls[-1].case)


def basis_of(claim: Claim | None, call: BaseCall, spec: BaseSpec) -> str:
    """Agreement with the reference is worked out anew for each backend, but other claims are stored."""
    return spec.kind.basis_of(claim.measure, call, spec) if claim and claim.says else ""


@functools.cache
def _saved_model(kind_name: str) -> Any:
    """The form of a finding.json. Its tensors and options are those of the kind's features."""
    kind: Any = kind_named(kind_name)
    literal: Any = Literal
    options = {name: type_ for feature in kind.features for name, type_ in feature.options.items()}
    tensors = (*kind.inputs, "dout", *(name for feature in kind.features for name in feature.tensors))

    def model(name: str, **fields: Any) -> Any:
        return create_model(name, __base__=Record, **fields)

    call = model(
        "SavedCall",
        case=(Annotated[Any, AfterValidator(lambda case: read_case(case, kind_name))], ...),
        tensors=(dict[literal[tensors], TensorForm], ...),
        options=(model("Options", **{name: (type_ | None, None) for name, type_ in options.items()}), ...),
        sampled_rows=(bool, ...),
    )
    claim = model(
        "SavedClaim",
        output=(literal[kind.outputs], ...),
        measure=(literal[tuple(kind.measures)], ...),
        arguments=(list[str], ...),
        says=(str, ...),
        basis=(str, ...),
    )
    calls = (list[call], Field(min_length=1))  # type: ignore[valid-type]
    return model("Saved", format=(Literal[1], ...), finding=(Finding, ...), calls=calls, claim=(claim | None, ...))


def saved_files(finding: Finding, recording: Recording) -> dict[str, bytes]:
    arrays: dict[str, Array] = {}
    calls, claim = [], None
    for index, call in enumerate(recording.calls):
        arrays |= {f"{index}.{name}": tensor.values for name, tensor in call.tensors.items()}
        if call.rows is not None:
            arrays[f"{index}.rows"] = call.rows
        forms = {name: (tensor.dtype, tensor.layout) for name, tensor in call.tensors.items()}
        calls.append(
            {"case": call.case, "tensors": forms, "options": call.options, "sampled_rows": call.rows is not None}
        )
    if held := recording.claim:
        arrays |= {"expected": held.expected, "allowed": held.allowed}
        arrays |= {f"claim.{name}": array for name, array in held.arguments.items()}
        fields = {"output": held.output, "measure": held.measure, "says": held.says, "basis": recording.basis}
        claim = {**fields, "arguments": list(held.arguments)}
    archive = io.BytesIO()
    np.savez_compressed(archive, **arrays)
    document = _saved_model(finding.kind)(format=1, finding=finding, calls=calls, claim=claim).model_dump_json(indent=1)
    return {"finding.json": document.encode(), "tensors.npz": archive.getvalue()}


def read_versioned(path: Path) -> dict[str, Any]:
    document = read_document(path, json.loads)
    version = document.get("format")
    if isinstance(version, int) and version > FORMAT:
        raise UsageError(f"{path}: format is {version}, and this attncheck reads {FORMAT}. Upgrade attncheck.")
    return document


def load(path: Path) -> tuple[Finding, Recording]:
    document = read_versioned(path)
    saved = validated(_saved_model(_kind_name_in(document)), document, path)
    archive = path.with_name("tensors.npz")
    arrays = _read_arrays(archive)
    try:
        calls = tuple(_call(index, each, arrays) for index, each in enumerate(saved.calls))
        claim = None
        if held := saved.claim:
            arguments = {name: arrays[f"claim.{name}"] for name in held.arguments}
            claim = Claim(held.output, arrays["expected"], arrays["allowed"], held.measure, arguments, held.says)
            measure = kind_named(saved.finding.kind).measures[held.measure]
            if set(arguments) != set(measure.__annotations__) - {"results", "name", "return"}:
                raise ValueError(f"claim.arguments are not those of {held.measure}")
    except KeyError as error:
        raise UsageError(f"{archive}: has no array {error}, which {path.name} names") from None
    except (ValueError, IndexError) as error:
        raise UsageError(f"{path}: {error}") from None
    if not 0 <= saved.finding.earlier_calls < len(calls):
        raise UsageError(f"{path}: finding.earlier_calls must be less than the number of calls")
    basis = saved.claim.basis if saved.claim else ""
    return saved.finding, Recording(calls, claim, saved.finding.tries, saved.finding.earlier_calls, basis)


def _kind_name_in(document: dict[str, Any]) -> str:
    """If the document has no valid one, validation says so."""
    finding = document.get("finding")
    name = str(finding.get("kind")) if isinstance(finding, dict) else ""
    return name if name in KINDS else DEFAULT_KIND


def _read_arrays(path: Path) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > 8 * MAX_ELEMENTS:
                raise ValueError(f"unpacks to more than the size limit of {8 * MAX_ELEMENTS:,} bytes")
            for member in archive.infolist():
                with archive.open(member) as stream:
                    np.lib.format.read_magic(stream)
                    shape = np.lib.format.read_array_header_1_0(stream)[0]
                if np.prod(shape, dtype=float) > member.file_size:
                    raise ValueError(f"{member.filename} claims a shape of {shape}, more than it holds")
        with np.load(path, allow_pickle=False) as arrays:
            return dict(arrays)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(f"{path}: cannot be read: {error}") from None


def _call(index: int, saved: Any, arrays: dict[str, Array]) -> BaseCall:
    kind = saved.case.kind
    tensors = {name: Tensor(arrays[f"{index}.{name}"], *form) for name, form in saved.tensors.items()}
    rows = arrays[f"{index}.rows"] if saved.sampled_rows else None
    call: BaseCall = kind.call_type(saved.case, tensors, saved.options.model_dump(exclude_none=True), rows)
    for name, tensor in tensors.items():
        if tensor.values.dtype != carrier(tensor.dtype):
            raise ValueError(f"calls.{index}.tensors.{name} is said to be {tensor.dtype}, but its array is not")
    try:
        kind.check_stored_call(call)
    except ValueError as error:
        raise ValueError(f"calls.{index}.{error}") from None
    return call


def find_saved(path: Path) -> list[Path]:
    """The saved findings in a file or folder: one finding, a report's, or a whole suite of them."""
    if path.is_dir():
        if (path / "report.json").is_file():
            return find_saved(path / "report.json")
        return sorted(path.rglob("finding.json"))
    document = read_versioned(path)
    if "findings" not in document:
        return [path]
    report = validated(Report, document, path)
    if report.unfinished:  # it may not list all that its run had found
        return sorted(path.parent.glob("findings/*/finding.json"))
    return [path.parent / "findings" / finding.id / "finding.json" for finding in report.findings]
