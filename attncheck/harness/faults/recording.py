"""A finding's recorded calls, saved as JSON and .npz, so that it outlives any change to the generator."""

from __future__ import annotations

import io
import json
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field, field_validator

from attncheck.harness.call import GRADIENTS, Call, Tensor
from attncheck.harness.case import MAX_ELEMENTS, Case, Dtype, Layout, Storage
from attncheck.harness.contract import Spec
from attncheck.harness.dtypes import Array, carrier
from attncheck.harness.errors import UsageError
from attncheck.harness.evidence import Claim, Declined
from attncheck.harness.files import read_document, validated
from attncheck.harness.findings import CheckedCase, Finding, Record, Report
from attncheck.harness.measures import MEASURES, NAN_MEASURES
from attncheck.harness.oracle.expected import expect
from attncheck.harness.trial import Property, Trial

FORMAT = 1
TensorName = Literal[
    "q", "k", "v", "dout", "mask", "bias", "kv_lens", "key_mask", "alibi_slopes", "sinks", "cu_seqlens",
    "cu_seqlens_k", "kv_starts", "cache_rows", "block_table", "k_new", "v_new", "rotary_cos", "rotary_sin",
    "k_scale", "v_scale",
]  # fmt: skip


@dataclass(frozen=True, eq=False)
class Recorded(Property):
    """A property that makes fixed calls, and so fits no case but its own."""

    case: Case | None = None

    def adapt(self, case: Case, spec: Spec) -> Case | None:
        return case if case == self.case else None


@dataclass(frozen=True)
class Recording:
    calls: tuple[Call, ...]  # the last one fails
    claim: Claim | None
    tries: int = 1
    earlier: int = 0  # how many of the calls only set the scene
    basis: str = ""  # the declarations that a property's own claim was worked out under

    def as_property(self, name: str) -> Property:
        """Makes the same calls again, on any backend, and judges them by that backend's declarations."""

        def replay(t: Trial) -> None:
            special = self.claim if self.claim and self.claim.says else None
            if special and self.basis != basis_of(special, self.calls[-1], t.spec):
                raise Declined("its expected values hold for another alignment or arithmetic than this backend's")
            for call in self.calls[: self.earlier]:
                t.rehearse(call)
            for _ in range(self.tries):
                for call in self.calls[self.earlier :]:
                    result = t.run(call, judge=not special)
                if self.claim and self.claim.output in GRADIENTS:
                    t.require_gradients(result)
                if special:
                    what = (special.expected, special.allowed, special.output, special.measure)
                    t.claim(special.says, *what, **special.arguments)

        return Recorded(replay, alias=name, case=self.calls[-1].case)


def basis_of(claim: Claim | None, call: Call, spec: Spec) -> str:
    """Agreement with the reference is worked out anew for each backend, but other claims are stored."""
    if claim is None or not claim.says:
        return ""
    names = ["causal"] * any(name in call for name in ("causal", "window", "alibi_slopes"))
    names += ["float32_scores", "tf32", "half_merges", "approximate"] * (claim.measure not in NAN_MEASURES)
    return " ".join(f"{name}={getattr(spec, name)}" for name in names)


class _Options(Record):
    causal: bool | None = None
    scale: float | None = None
    window: tuple[int | None, int | None] | None = None
    softcap: float | None = Field(default=None, gt=0)
    dropout_p: float | None = Field(default=None, ge=0, lt=1)
    return_lse: bool | None = None
    rotary_interleaved: bool | None = None


class _SavedCall(Record):
    case: CheckedCase
    tensors: dict[TensorName, tuple[Dtype | Storage | Literal["bool", "int32"], Layout]]
    options: _Options
    sampled_rows: bool


class _SavedClaim(Record):
    output: Literal["out", "lse", "dq", "dk", "dv", "dbias", "k", "v"]
    measure: str
    arguments: list[str]
    says: str
    basis: str

    @field_validator("measure")
    @classmethod
    def _is_known(cls, name: str) -> str:
        if name not in MEASURES:
            raise ValueError(f"must be one of {', '.join(MEASURES)}")
        return name


class _Saved(Record):
    format: Literal[1]
    finding: Finding
    calls: list[_SavedCall] = Field(min_length=1)
    claim: _SavedClaim | None


def saved_files(finding: Finding, recording: Recording) -> dict[str, bytes]:
    arrays: dict[str, Array] = {}
    calls, claim = [], None
    for index, call in enumerate(recording.calls):
        arrays |= {f"{index}.{name}": tensor.values for name, tensor in call.tensors.items()}
        arrays |= {} if call.rows is None else {f"{index}.rows": call.rows}
        tensors: Any = {name: tensor[1:] for name, tensor in call.tensors.items()}
        options = _Options(**call.options)
        calls.append(_SavedCall(case=call.case, tensors=tensors, options=options, sampled_rows=call.rows is not None))
    if held := recording.claim:
        arrays |= {"expected": held.expected, "allowed": held.allowed}
        arrays |= {f"claim.{name}": array for name, array in held.arguments.items()}
        fields = {"output": held.output, "measure": held.measure, "says": held.says, "basis": recording.basis}
        claim = _SavedClaim.model_validate(fields | {"arguments": list(held.arguments)})
    archive = io.BytesIO()
    np.savez_compressed(archive, **arrays)
    document = _Saved(format=1, finding=finding, calls=calls, claim=claim).model_dump_json(indent=1)
    return {"finding.json": document.encode(), "tensors.npz": archive.getvalue()}


def read_versioned(path: Path) -> dict[str, Any]:
    document = read_document(path, json.loads)
    version = document.get("format")
    if isinstance(version, int) and version > FORMAT:
        raise UsageError(f"{path}: format is {version}, and this attncheck reads {FORMAT}. Upgrade attncheck.")
    return document


def load(path: Path) -> tuple[Finding, Recording]:
    saved = validated(_Saved, read_versioned(path), path)
    archive = path.with_name("tensors.npz")
    arrays = _read_arrays(archive)
    try:
        calls = tuple(_call(index, each, arrays) for index, each in enumerate(saved.calls))
        claim = None
        if held := saved.claim:
            arguments = {name: arrays[f"claim.{name}"] for name in held.arguments}
            claim = Claim(held.output, arrays["expected"], arrays["allowed"], held.measure, arguments, held.says)
            if set(arguments) != set(MEASURES[held.measure].__annotations__) - {"results", "name", "return"}:
                raise ValueError(f"claim.arguments are not those of {held.measure}")
    except KeyError as error:
        raise UsageError(f"{archive}: has no array {error}, which {path.name} names") from None
    except (ValueError, IndexError) as error:
        raise UsageError(f"{path}: {error}") from None
    if not 0 <= saved.finding.earlier_calls < len(calls):
        raise UsageError(f"{path}: finding.earlier_calls must be less than the number of calls")
    basis = saved.claim.basis if saved.claim else ""
    return saved.finding, Recording(calls, claim, saved.finding.tries, saved.finding.earlier_calls, basis)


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


def _call(index: int, saved: _SavedCall, arrays: dict[str, Array]) -> Call:
    tensors: dict[str, Tensor] = {
        name: Tensor(arrays[f"{index}.{name}"], *form) for name, form in saved.tensors.items()
    }
    rows = arrays[f"{index}.rows"] if saved.sampled_rows else None
    call, case = Call(saved.case, tensors, saved.options.model_dump(exclude_none=True), rows), saved.case
    for name, tensor in tensors.items():
        if tensor.values.dtype != carrier(tensor.dtype):
            raise ValueError(f"calls.{index}.tensors.{name} is said to be {tensor.dtype}, but its array is not")
    if not set("qkv") <= set(tensors) or any(call[name].ndim != 4 for name in "qkv"):
        raise ValueError(f"calls.{index}.tensors must have q, k and v, each of rank 4")
    for name, actual in _sizes(call).items():
        if getattr(case, name) != actual:
            raise ValueError(f"calls.{index}.case.{name} is {getattr(case, name)}, but the tensors have {actual}")
    try:
        expect(call, Spec())
    except (ValueError, IndexError, KeyError, TypeError) as error:
        raise ValueError(f"calls.{index}.tensors do not fit together: {error}") from None
    return call


def _sizes(call: Call) -> dict[str, Any]:
    sizes = dict(zip(("batch", "q_heads", "q_len", "head_dim"), call["q"].shape, strict=True))
    sizes |= {"kv_heads": call["k"].shape[1], "dtype": call.tensors["q"].dtype}
    return sizes if "block_table" in call else sizes | {"kv_len": call["k"].shape[2]}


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
