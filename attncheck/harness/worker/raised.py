"""What an exception from a backend means: a decline, a lack of memory, an error, or a device that is lost."""

import dis
import re
import traceback
from pathlib import Path
from types import TracebackType

import torch

from attncheck.harness.data.call import Place, Result

KEPT_AT_START, KEPT_AT_END = 200, 400  # characters of a long message, whose last line is often the useful one
REQUEST = re.compile(r"tried to allocate ([\d.]+) (bytes|[KMGTPE]iB)", re.IGNORECASE)
COMPILER_ERROR = re.compile(r"(?<=: )error: .{1,160}(?!\S)")  # a compiler's first complaint, among its warnings


def result_of(error: BaseException) -> Result:
    if _declines(error):
        return Result("declined", str(error).strip().partition("\n")[0][:160] or "NotImplementedError")
    frame = traceback.extract_tb(error.__traceback__)[-1]
    exception = type(error).__name__
    message = one_line(error) if str(error) else f"{exception}: {frame.line}"
    result = Result("error", message, Place(exception, line=f"{Path(frame.filename).name}:{frame.lineno}"))
    # torch's CPU allocator raises a plain RuntimeError.
    if isinstance(error, (MemoryError, torch.cuda.OutOfMemoryError)) or "can't allocate memory" in str(error):
        result.lacked_memory = True
        result.requested_bytes = _requested_bytes(str(error))
    return result


def device_fault(error: BaseException) -> Result | None:
    """`error` came from the plainest use of the device. Where the backend happened to notice it says nothing."""
    if result_of(error).lacked_memory:
        return None
    cause = str(error).strip().partition("\n")[0][:KEPT_AT_START]
    return Result("crash", f"leaves the device unusable: {cause}", Place(line=cause))


def one_line(error: BaseException) -> str:
    text = " ".join(str(error).split())
    if len(text) > KEPT_AT_START + KEPT_AT_END:
        # Whole words only: half of a path might keep half of a user's name.
        start = text[:KEPT_AT_START].rsplit(" ", 1)[0]
        end = text[-KEPT_AT_END:].split(" ", 1)[-1]
        complaint = COMPILER_ERROR.search(str(error))
        middle = [complaint[0]] if complaint and complaint[0] not in f"{start} {end}" else []
        text = " [...] ".join([start, *middle, end])
    return f"{type(error).__name__}: {text}"


def _declines(error: BaseException) -> bool:
    """Whether a `raise` statement outside torch made it. torch raises this class for ordinary mistakes too."""
    if not isinstance(error, NotImplementedError):
        return False
    innermost: TracebackType | None = error.__traceback__
    assert innermost
    while innermost.tb_next:
        innermost = innermost.tb_next
    frame = innermost.tb_frame
    by_a_statement = dis.opname[frame.f_code.co_code[innermost.tb_lasti]] == "RAISE_VARARGS"
    in_torch = Path(frame.f_code.co_filename).is_relative_to(Path(torch.__file__).parent)
    return by_a_statement and not in_torch


def _requested_bytes(message: str) -> float:
    """0 if the allocator does not say."""
    match = REQUEST.search(message)
    if match is None:
        return 0.0
    return float(float(match[1]) * 1024 ** "BKMGTPE".index(match[2][0].upper()))
