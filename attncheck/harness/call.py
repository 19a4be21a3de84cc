"""A Call: the arguments of one invocation in the contract's conventions, and the Result it gives."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from attncheck.harness.case import Case, Layout
from attncheck.harness.dtypes import Array, rounded

GRADIENTS = ("dq", "dk", "dv", "dbias")


class Tensor(NamedTuple):
    values: Array
    dtype: str
    layout: Layout = "contiguous"


@dataclass(frozen=True, eq=False)
class Call:
    case: Case  # gives grads, mode and the seed; the tensors and options say the rest
    tensors: dict[str, Tensor]  # by keyword, and "dout", the upstream gradient
    options: dict[str, Any]
    rows: Array | None = None  # the queries to judge, if not all; dout is zero on the others

    def __getitem__(self, name: str) -> Array:
        return self.tensors[name].values

    def get(self, name: str, default: Array) -> Array:
        return self.tensors[name].values if name in self.tensors else default

    def __contains__(self, name: str) -> bool:
        return name in self.tensors or name in self.options

    def changed(self, **arguments: Any) -> Call:
        """A copy with other arguments. None removes one, and arrays are rounded to their dtype."""
        tensors, options = dict(self.tensors), dict(self.options)
        for name, value in arguments.items():
            if value is None:
                tensors.pop(name, None)
                options.pop(name, None)
            elif hasattr(value, "shape"):
                old = tensors.get(name) or Tensor(value, self.case.dtype if name == "bias" else value.dtype.name)
                tensors[name] = old._replace(values=rounded(value, old.dtype))
            else:
                options[name] = value
        same_queries = tensors["q"].values.shape == self["q"].shape
        changed = Call(self.case, tensors, options, self.rows if same_queries else None)
        return replace(changed, case=changed._described())

    def _described(self) -> Case:
        """The case nearest to this call, so that triggers speak of what was really passed."""
        case = self.case
        batch, q_heads, q_len, _ = self["q"].shape
        edits: dict[str, Any] = {"batch": batch, "q_heads": q_heads, "q_len": q_len}
        edits |= {"kv_heads": self["k"].shape[1], "causal": self.options.get("causal", False)}
        edits |= {"window": self.options.get("window"), "dropout_p": self.options.get("dropout_p", 0.0)}
        if not case.uses_cache:
            edits["kv_len"] = self["k"].shape[2]
            edits["kv_lens"] = tuple(self["kv_lens"].tolist()) if "kv_lens" in self else None
        edits["mask"] = (case.mask or "triangle") if "mask" in self else None
        edits["bias"] = (case.bias or "zero") if "bias" in self else None
        if "bias" in self and not case.bias:
            edits |= {"bias_holes": case.mask or "triangle", "bias_shape": case.mask_shape}
        if "cu_seqlens" not in self:
            edits["sequences"] = None
        return case.edit(**edits)


class Argument(NamedTuple):
    """A tensor as the worker builds it. Arguments that name the same buffer share it."""

    values: Array
    dtype: str
    strides: tuple[int, ...]
    offset: int
    size: int
    buffer: str


class Request(NamedTuple):
    """A call in the backend's own conventions."""

    arguments: dict[str, Argument]
    options: dict[str, Any]
    grads: tuple[str, ...]
    written: tuple[str, ...]  # the caches that the call appends to
    mode: str
    seed: int
    refilled: bool
    between: dict[str, Any] | None  # the options of another forward call, to make before backward
    first: bool = True  # no earlier output is being watched
    trace: bool = False


@dataclass
class Result:
    status: Literal["ok", "declined", "unfinished", "error", "crash", "hang", "form"]
    message: str = ""
    where: str = ""  # the line that raised, or the signal or status that ended the process
    exception: str = ""  # its class
    lacked_memory: bool = False
    requested_bytes: float = 0.0
    free_device_bytes: int | None = None
    arrays: dict[str, Array] = field(default_factory=dict)  # out, lse, dq, dk, dv, dbias; k, v after an append
    forms: dict[str, tuple[str, str]] = field(default_factory=dict)  # dtype and device type
    mutated: list[str] = field(default_factory=list)
    aliased: list[str] = field(default_factory=list)
    reused: bool = False  # the call changed the output of the call before
    differentiable: bool = False  # the output has a grad_fn
    kernels: list[str] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)  # of the backend's own file, that ran
    seconds: float = 0.0

    def __getitem__(self, name: str) -> Array:
        return self.arrays[name]

    @property
    def has_gradients(self) -> bool:
        return any(name in self.arrays for name in GRADIENTS)
