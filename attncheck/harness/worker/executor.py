"""Loads a backend and executes calls on it. Needs only torch, numpy and the backend, and judges nothing."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.metadata
import inspect
import os
import platform
import re
import resource
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch

from attncheck.harness.data.call import Argument, Request, Result
from attncheck.harness.data.case import BaseCase
from attncheck.harness.data.spec import RULED_OUT, BaseSpec, declared, parameters_of
from attncheck.harness.errors import CannotImport, UsageError
from attncheck.harness.worker import branches, origins
from attncheck.harness.worker.raised import device_fault, one_line, result_of
from attncheck.harness.worker.source import standalone_source
from attncheck.harness.worker.state import snapshot, users_modules

LARGEST_WATCHED = 2**30  # elements; a larger buffer only spreads a few rows apart, and stays untouched
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size in bytes
KERNEL_NAME = re.compile(r"::.*(attention|attn|flash)", re.IGNORECASE)


class Executor:
    def __init__(self, target: str | Callable[..., Any], name: str, device: str | None) -> None:
        self.loaded_before = set(sys.modules)
        self.in_users_process = not isinstance(target, str)
        self.home = target.partition(":")[0] if isinstance(target, str) else ""
        self.function = _imported(target) if isinstance(target, str) else target
        self.parameters = parameters_of(self.function, target if isinstance(target, str) else name)
        self.spec = declared(self.function)[0] or BaseSpec()
        self.device = _usable_device(device, self.spec.device, name, self.spec.hint)
        self.versions = {"torch": str(torch.__version__)}
        if self.device.type == "cuda":
            self.versions |= _gpu_versions(self.device)
        try:
            self.versions |= {package: importlib.metadata.version(package) for package in self.spec.packages}
            said = self.spec.setup() if self.spec.setup else None
            if isinstance(said, dict):  # a library that is no Python package has no other way to give its version
                self.versions |= {str(name): str(version) for name, version in said.items()}
        except importlib.metadata.PackageNotFoundError as error:
            raise UsageError(f"{name} needs {error.name}, which is not installed. {self.spec.hint}") from None
        except Exception as error:
            raise UsageError(f"{name} cannot start: {one_line(error)}. {self.spec.hint}") from None
        self.earlier: tuple[torch.Tensor, torch.Tensor] | None = None
        self.bytes_at_start = _peak_bytes()

    def describe(self) -> dict[str, Any]:
        """The facts that a Subject is made from."""
        on_gpu = self.device.type == "cuda"
        spec, way = declared(self.function)
        return {
            "declared": spec and replace(spec, accepts=None, setup=None),  # functions cannot leave this process
            "parameters": self.parameters,
            "has_predicate": bool(self.spec.accepts),
            "setup_at": way if self.spec.setup else None,
            "versions": self.versions | {"python": platform.python_version()},
            "device": str(self.device),
            "hardware": torch.cuda.get_device_name(self.device) if on_gpu else platform.machine(),
            "gpus": torch.cuda.device_count() if on_gpu else 0,
        }

    def refuses(self, case: BaseCase) -> str | None:
        assert self.spec.accepts
        try:
            verdict = self.spec.accepts(case.for_predicates())
        except Exception as error:
            raise UsageError(f"the `accepts` predicate raised {one_line(error)}") from None
        return None if verdict else RULED_OUT

    def source(self, lines: list[int]) -> tuple[str, str]:
        return standalone_source(self.function, self.spec.setup, set(lines))

    def state(self, home: str) -> dict[str, dict[str, str]]:
        return snapshot([home, *users_modules()])

    def folders(self) -> dict[str, list[str]]:
        """Where the backend, and what it has imported so far, came from."""
        declared = [package.replace("-", "_") for package in self.spec.packages]
        return origins.folders_of([self.home, *declared, "torch", *sorted(sys.modules.keys() - self.loaded_before)])

    def shadows(self, shared: list[str]) -> list[origins.Shadow]:
        return origins.shadows(shared)

    @torch.inference_mode(False)  # in the user's own process, theirs would hide the backward pass
    def execute(self, request: Request) -> Result:
        buffers: dict[str, torch.Tensor] = {}
        try:
            tensors = {name: self._tensor(argument, buffers) for name, argument in request.arguments.items()}
        except RuntimeError:
            return self._device_fault() or Result("declined", "its inputs do not fit in memory")
        watched = {
            name: tensors[name] if argument.size > LARGEST_WATCHED else buffers[argument.buffer]
            for name, argument in request.arguments.items()
            if name not in request.written
        }
        snapshots = {name: tensor.clone() for name, tensor in watched.items()}
        shapes = {name: (tensor.shape, tensor.stride()) for name, tensor in tensors.items()}
        for name in request.grads:
            tensors[name].requires_grad_()
        if request.first:
            self.earlier = None

        result, started = Result("ok"), time.perf_counter()
        try:
            with warnings.catch_warnings(), self._traced(result) if request.trace else contextlib.nullcontext():
                warnings.simplefilter("ignore")
                with branches.recorded_in(result.branches) if request.records_branches else contextlib.nullcontext():
                    outputs = self._invoke(request, tensors, result)
                self._wait_for_device()
                for name, output in outputs.items():
                    result.forms[name] = (str(output.dtype).removeprefix("torch."), output.device.type)
                    wide = torch.float64 if output.dtype == torch.float64 else torch.float32
                    result.arrays[name] = output.detach().to("cpu", wide, copy=True).numpy()
        except (Exception, SystemExit) as error:
            result = replace(self._device_fault() or result_of(error), kernels=result.kernels, lines=result.lines)
        if result.lacked_memory and self.device.type == "cuda":
            torch.cuda.empty_cache()
            result.free_device_bytes = torch.cuda.mem_get_info(self.device)[0]
        result.seconds = time.perf_counter() - started
        result.grown_bytes = _peak_bytes() - self.bytes_at_start
        if result.status == "ok":
            result.mutated = [
                name
                for name, tensor in watched.items()
                if not _same_bits(tensor, snapshots[name])
                or shapes[name] != (tensors[name].shape, tensors[name].stride())
            ]
            out = outputs["out"].detach()
            result.aliased = [name for name, tensor in tensors.items() if _memory(tensor) == _memory(out)]
            result.reused |= self.earlier is not None and not _same_bits(*self.earlier)
            self.earlier = (out, out.clone())
        return result

    def _wait_for_device(self) -> None:
        """A device reports a fault when it gets there, which would otherwise be during a later call."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def _device_fault(self) -> Result | None:
        """After some faults, such as a stray access, a device refuses all further work from the process."""
        try:
            self._wait_for_device()
            torch.ones(1, device=self.device).item()
        except Exception as error:
            return device_fault(error)
        return None

    def _invoke(self, request: Request, tensors: dict[str, Any], result: Result) -> dict[str, torch.Tensor]:
        keywords = {name: tensor for name, tensor in tensors.items() if name not in (*request.inputs, "dout")}
        inputs = [tensors[name] for name in request.inputs]

        def forward() -> Any:
            with torch.enable_grad() if request.mode == "default" else getattr(torch, request.mode)():
                return self.function(*inputs, **keywords, **request.options)

        if request.refilled:
            _negate(inputs)
            forward()
            _negate(inputs)
        if self.device.type == "cpu":  # torch.manual_seed visits every other kind of device, slowly
            torch.default_generator.manual_seed(request.seed)
        else:
            torch.manual_seed(request.seed)
        returned = forward()
        names = request.outputs
        parts = returned if len(names) > 1 and isinstance(returned, (tuple, list)) else (returned,)
        if len(parts) != len(names) or not all(isinstance(part, torch.Tensor) for part in parts):
            wanted = f"({', '.join(names)})" if len(names) > 1 else "one tensor"
            result.status, result.message = "form", f"returns a {type(returned).__name__}, not {wanted}"
            return {}
        outputs = dict(zip(names, parts, strict=True))
        out = outputs["out"]
        result.differentiable = out.grad_fn is not None
        if request.grads and result.differentiable and out.shape == tensors["dout"].shape:
            if request.between is not None:
                before = out.detach().clone()
                others = ((x.detach().contiguous() * -0.5).requires_grad_() for x in inputs)
                self.function(*others, **keywords, **request.between)
                result.reused = not _same_bits(out, before)
                if result.reused:
                    return outputs
            # The hook hands backward our dout, strides and all, without grad_outputs' import of sympy.
            view = out.view_as(out)
            view.register_hook(lambda _: tensors["dout"].to(out.dtype))
            leaves = {f"d{name}": tensors[name] for name in request.grads}
            with _sparing_parameters(out, leaves.values()) if self.in_users_process else contextlib.nullcontext():
                view.sum().backward()  # type: ignore[no-untyped-call]
            result.has_gradients = True
            for name, leaf in leaves.items():
                outputs[name] = leaf.new_zeros(leaf.shape) if leaf.grad is None else leaf.grad
        return outputs | {name: tensors[name] for name in request.written}

    def _tensor(self, argument: Argument, buffers: dict[str, torch.Tensor]) -> torch.Tensor:
        values, dtype, strides, offset, size, buffer = argument
        if buffer not in buffers:
            buffers[buffer] = torch.empty(size, dtype=getattr(torch, dtype), device=self.device)
            if offset:  # every layout with gaps has a margin, but for a huge stride
                buffers[buffer].fill_(float("nan") if buffers[buffer].is_floating_point() else 1)
        stored = values[tuple(slice(None if stride else 1) for stride in strides)] if 0 in strides else values
        buffers[buffer].as_strided(stored.shape, strides, offset).copy_(torch.from_numpy(stored))
        # Not a view of the buffer: autograd must see a leaf of its own.
        tensor = buffers[buffer].new_empty(0)
        return tensor.set_(buffers[buffer].untyped_storage(), offset, values.shape, strides)

    @contextlib.contextmanager
    def _traced(self, result: Result) -> Iterator[None]:
        """Records the attention operators that torch dispatched, and the backend's own lines that ran."""
        code = getattr(inspect.unwrap(self.function), "__code__", None)
        lines: set[int] = set()

        def tracer(frame: Any, event: str, argument: Any) -> Any:
            if code is None or frame.f_code.co_filename != code.co_filename:
                return None
            lines.add(frame.f_lineno)
            return tracer

        previous = sys.gettrace()
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
        with torch.autograd.profiler.profile() as profile:  # type: ignore[no-untyped-call]
            sys.settrace(tracer)
            try:
                yield
            finally:
                sys.settrace(previous)
                result.lines = sorted(lines)
        names = {event.name() for event in profile.kineto_results.events()}
        names = {name for name in names if KERNEL_NAME.search(name) and "backward" not in name.lower()}
        result.kernels = sorted(names - {"aten::scaled_dot_product_attention"})


def _gpu_versions(device: torch.device) -> dict[str, str]:
    """They choose the kernel that runs, so a report gives them and a ledger entry can name them."""
    versions = {
        "cuda": torch.version.cuda,
        "cudnn": torch.backends.cudnn.version(),  # type: ignore[no-untyped-call]
        "capability": ".".join(map(str, torch.cuda.get_device_capability(device))),
    }
    return {name: str(version) for name, version in versions.items() if version}


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _imported(target: str) -> Any:
    module, _, attribute = target.partition(":")
    try:
        return functools.reduce(getattr, attribute.split("."), importlib.import_module(module))
    except (Exception, SystemExit) as error:
        lost = isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}.")
        advice = ". Run from the folder that holds it, or put that folder on PYTHONPATH." * lost
        raise CannotImport(f"cannot import {target}: {one_line(error)}{advice}") from None


def _usable_device(asked: str | None, declared: str | None, name: str, hint: str) -> torch.device:
    try:
        device = torch.device(asked or declared or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise UsageError(f"{asked or declared!r} is no torch device. Try cpu, cuda or cuda:1.") from None
    if declared and device.type != torch.device(declared).type:
        raise UsageError(f"{name} runs on {declared} only, not on {device}. {hint}")
    if device.type == "cuda" and not torch.cuda.is_available():
        advice = hint if declared else "Try --attn-device cpu."
        raise UsageError(f"{name} needs a GPU, and torch {torch.__version__} sees none. {advice}")
    try:
        torch.empty(1, device=device)
    except Exception as error:
        raise UsageError(f"torch cannot use device {device}: {one_line(error)}") from None
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    return device


@contextlib.contextmanager
def _sparing_parameters(out: torch.Tensor, inputs: Iterable[torch.Tensor]) -> Iterator[None]:
    """backward() adds to the gradient of every leaf, and a module's parameters are the user's."""
    ours = {id(tensor) for tensor in inputs}
    nodes: list[Any] = [out.grad_fn]
    seen = set(nodes)
    saved = []
    while nodes:
        node = nodes.pop()
        leaf = getattr(node, "variable", None)
        if leaf is not None and id(leaf) not in ours:
            saved.append((leaf, leaf.grad))
            leaf.grad = None
        earlier = {each for each, _ in node.next_functions if each is not None} - seen
        seen |= earlier
        nodes += earlier
    try:
        yield
    finally:
        for leaf, grad in saved:
            leaf.grad = grad


def _negate(tensors: list[torch.Tensor]) -> None:
    """In place. It flips the sign bit, since arithmetic may change the other bits of a NaN."""
    for tensor in tensors:
        bits = tensor.detach().view(INTEGERS[tensor.element_size()])
        bits ^= torch.iinfo(bits.dtype).min


def _memory(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    bits = INTEGERS[a.element_size()]
    return a.shape == b.shape and torch.equal(a.detach().view(bits), b.view(bits))
