"""A finding as a script that needs only torch and the library, and fails while the bug is there."""

from __future__ import annotations

import io
import math
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from attncheck.harness.data.call import Argument, BaseCall, Request
from attncheck.harness.data.dtypes import Array, rounded
from attncheck.harness.data.findings import Finding
from attncheck.harness.data.layouts import place
from attncheck.harness.data.spec import BaseSpec
from attncheck.harness.faults.recording import Recording
from attncheck.harness.worker.source import standalone_source
from attncheck.reports.rendering import render

LARGEST_LITERAL = 64  # elements
GONE = "The bug is gone."
STILL_THERE = "The bug is there"
# Runs a command, and kills all that it started once standard input closes, as it does when we are killed.
WATCHED = 'exec 3<&0; (read _ <&3; kill -KILL 0) & exec "$@" </dev/null'


class Library(NamedTuple):
    """How the script gets at the backend."""

    code: str
    function: str
    spec: BaseSpec
    device: str
    hang_seconds: float  # a call that takes longer has hung


class _Writer:
    def __init__(self, library: Library) -> None:
        self.library = library
        self.arrays: dict[str, Array] = {}
        self.helpers: set[str] = set()

    def values(self, array: Array, dtype: str, label: str) -> str:
        """An expression for a contiguous tensor on the CPU."""
        array, shape = np.asarray(array), list(np.shape(array))
        if array.size > 1 and np.array_equal(array, np.full_like(array, array.flat[0]), equal_nan=True):
            return f"torch.full({shape}, {_literal(array.flat[0], dtype)}, dtype=torch.{dtype})"
        if array.size > LARGEST_LITERAL:
            self.arrays[label] = np.ascontiguousarray(array)
            return f"torch.from_numpy(data[{label!r}]).to(torch.{dtype})"
        numbers = ", ".join(_literal(x, dtype) for x in array.flat)
        return f"torch.tensor([{numbers}], dtype=torch.{dtype}).view({shape})"

    def tensor(self, argument: Argument, label: str, shared: bool) -> str:
        values, dtype, strides, offset, size, buffer = argument
        text = self.values(values, dtype, label)
        if self.library.device != "cpu":
            text += f".to({self.library.device!r})"
        if (strides, offset, size) == place(values.shape, "contiguous"):
            return text
        self.helpers.add("strided")
        return f"strided({text}, {strides}, {offset}, {f'{buffer!r}' if shared else None}, {size})"

    def call(self, call: BaseCall, index: int) -> dict[str, Any]:
        request = call.case.kind.present(call, self.library.spec)
        owners = [argument.buffer for argument in request.arguments.values()]
        tensors = {
            name: self.tensor(argument, f"{name}{index}", owners.count(argument.buffer) > 1)
            + (".requires_grad_()" if name in request.grads else "")
            for name, argument in request.arguments.items()
        }
        keywords = [f"{name}={name}" for name in tensors if name not in (*request.inputs, "dout")]

        def arguments(inputs: str, options: dict[str, Any]) -> str:
            return ", ".join([inputs, *keywords, *(f"{name}={value!r}" for name, value in options.items())])

        outputs = {name: name for name in (*request.outputs, *request.written)}
        outputs |= {f"d{name}": f"gradient({name})" for name in request.grads}
        if request.grads:
            self.helpers.add("gradient")
        return {
            "tensors": tensors,
            "inputs": request.inputs,
            "returned": ", ".join(request.outputs),
            "shapes": {name: _shape_returned(name, call, request) for name in request.outputs},
            "swapped": request.swapped,
            "arguments": arguments(", ".join(request.inputs), request.options),
            "mode": request.mode,
            "seed": request.seed if request.is_random else None,
            "backward": bool(request.grads),
            "between": request.between is not None and arguments("*others", request.between),
            "refilled": request.refilled,
            "outputs": outputs,
            "watched": [name for name in tensors if name not in request.written],
        }


def _shape_returned(name: str, call: BaseCall, request: Request) -> list[int]:
    shape = list(call.case.kind.shape_of(name, call))
    if name in request.swapped:
        shape[1], shape[2] = shape[2], shape[1]
    return shape


def script_files(finding: Finding, recording: Recording, library: Library) -> dict[str, bytes]:
    writer, claim = _Writer(library), recording.claim
    calls = [writer.call(call, index) for index, call in enumerate(recording.calls)]
    check: dict[str, Any] = {}
    if claim:
        simple = claim.measure == "output"
        with np.errstate(all="ignore"):  # room for printing the numbers shortly
            allowed = np.where(claim.allowed == 0, 0.0, _rounded_up(claim.allowed))
        check = {
            "output": claim.output,
            "says": repr(f"{STILL_THERE}: {claim.says}"),
            "expected": writer.values(claim.expected, "float64", "expected"),
            "allowed": writer.values(allowed, "float64", "allowed"),
            "measure": None if simple else standalone_source(library.spec.kind.measures[claim.measure]),
            "arguments": {
                name: f"{writer.values(array, np.asarray(array).dtype.name, name)}.numpy()"
                for name, array in claim.arguments.items()
            },
        }
    text = render(
        "repro.py.jinja",
        finding=finding,
        library=library,
        calls=calls,
        check=check,
        helpers=writer.helpers,
        has_data=bool(writer.arrays),
        tries=recording.tries,
        gone=GONE,
        there=STILL_THERE,
    )
    files = {"repro.py": text.encode()}
    if writer.arrays:
        archive = io.BytesIO()
        np.savez_compressed(archive, **writer.arrays)
        files["repro.npz"] = archive.getvalue()
    return files


def _rounded_up(allowed: Array) -> Array:
    unit = 10.0 ** (np.floor(np.log10(allowed)) - 2)
    shorter = (
        np.array([float(f"{x:.3g}") for x in (np.ceil(allowed / unit) * unit).flat])
        if allowed.size <= LARGEST_LITERAL
        else None
    )
    return allowed if shorter is None else np.where(np.isfinite(allowed), shorter.reshape(allowed.shape), allowed)


def _literal(number: Any, dtype: str) -> str:
    """The shortest text that gives the same number in `dtype`."""
    value = number.item()
    if not isinstance(value, float) or not math.isfinite(value):
        return repr(value)
    with np.errstate(over="ignore"):
        candidates = (float(f"{value:.{digits}g}") for digits in range(1, 18))
        same = next((x for x in candidates if rounded(np.array([x]), dtype)[0] == value), value)
    return repr(same).removesuffix(".0")


def reproduces(finding: Finding, python: str | None, seconds: float) -> bool | None:
    """Runs the script, and tells the bug from any other way that it might fail. None if it could not be run."""
    try:
        status, said = _run_script(finding.files, python or sys.executable, seconds)
    except (OSError, subprocess.TimeoutExpired):
        return None
    signs = {"error": finding.fault().place.exception, "crash": "", "hang": "Timeout", "form": ""}
    return status != 0 and "Calling the backend" in said and signs.get(finding.symptom, STILL_THERE) in said


def _run_script(files: dict[str, bytes], python: str, seconds: float) -> tuple[int, str]:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        command = ["/bin/sh", "-c", WATCHED, "sh", python, str(Path(folder, "repro.py"))]
        log = Path(folder, "log")  # not a pipe, which a child of the script could hold open
        with (
            log.open("wb") as output,
            subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True
            ) as ran,
        ):
            status = ran.wait(seconds)
        return status, log.read_text(errors="replace")
