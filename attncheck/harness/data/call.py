"""One invocation of a backend: the Call that we mean, the Request that the worker gets, and the Result."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

from attncheck.harness.data.case import BaseCase, Layout
from attncheck.harness.data.dtypes import Array


class Tensor(NamedTuple):
    values: Array
    dtype: str
    layout: Layout = "contiguous"


@dataclass(frozen=True, eq=False)
class BaseCall:
    """The arguments in the contract's conventions."""

    case: BaseCase  # gives the gradients wanted and the seed; the tensors and options say the rest
    tensors: dict[str, Tensor]  # by keyword, and "dout", the upstream gradient
    options: dict[str, Any]
    rows: Array | None = None  # the output's rows to judge, if not all; dout is zero on the others

    def __getitem__(self, name: str) -> Array:
        return self.tensors[name].values

    def get(self, name: str, default: Array) -> Array:
        return self.tensors[name].values if name in self.tensors else default

    def __contains__(self, name: str) -> bool:
        return name in self.tensors or name in self.options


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
    inputs: tuple[str, ...]  # the arguments that go by position
    outputs: tuple[str, ...] = ("out",)  # what the call returns
    swapped: tuple[str, ...] = ()  # the results whose second and third axes the backend has exchanged
    grads: tuple[str, ...] = ()
    written: tuple[str, ...] = ()  # the arguments that the call may write to, which are results too
    mode: str = "default"
    seed: int = 0
    is_random: bool = False  # its result depends on torch's seed
    refilled: bool = False  # a call on the same inputs, negated, comes first
    between: dict[str, Any] | None = None  # the options of another forward call, to make before backward
    first: bool = True  # no earlier output is being watched
    trace: bool = False  # records which kernels, and which of the backend's own lines, ran
    records_branches: bool = False


class Branch(NamedTuple):
    """One way through a condition in the backend's Python code."""

    file: str
    function: int  # its first line
    source: int  # offsets in its bytecode
    target: int


@dataclass(frozen=True)
class Place:
    """Where a failure shows. Each field is empty unless it applies."""

    __pydantic_config__: ClassVar[Any] = {"extra": "forbid"}

    exception: str = ""  # the class that was raised
    line: str = ""  # that raised it, or the status that the process ended with
    form: str = ""  # "shape", "dtype" or "device"
    claims: tuple[str, ...] = ()  # a property's own, which plain agreement with the reference does not make
    rows: str | None = None  # what the wrong rows have in common; worked out for shrunk failures only


@dataclass
class Result:
    """What came of one call. Nothing in it is judged yet."""

    status: Literal["ok", "declined", "unfinished", "error", "crash", "hang", "form"]
    message: str = ""
    place: Place = field(default_factory=Place)  # of an error or a crash
    lacked_memory: bool = False
    requested_bytes: float = 0.0
    free_device_bytes: int | None = None
    arrays: dict[str, Array] = field(default_factory=dict)  # outputs, gradients and what was written to
    forms: dict[str, tuple[str, str]] = field(default_factory=dict)  # dtype and device type
    mutated: list[str] = field(default_factory=list)
    aliased: list[str] = field(default_factory=list)
    reused: bool = False  # the call changed the output of the call before
    differentiable: bool = False  # the output has a grad_fn
    has_gradients: bool = False
    kernels: list[str] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)  # of the backend's own file, that ran
    branches: list[Branch] = field(default_factory=list)
    seconds: float = 0.0
    grown_bytes: int = 0  # the most memory that the worker has held so far, beyond what it started with

    def __getitem__(self, name: str) -> Array:
        return self.arrays[name]
