"""What a process has changed that a fresh import of a backend would not have: patches, and torch's switches."""

import functools
import sys
from collections.abc import Iterable
from typing import Any

import torch

from attncheck.harness.worker.source import is_installed

PLAIN_VALUES = (bool, int, float, str, type(None), torch.dtype)


@functools.cache
def _is_users(module: str) -> bool:
    """Whether a loaded module is the user's own code, and no installed library."""
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    ours = module.partition(".")[0] in ("attncheck", "torch", "__main__")
    return isinstance(file, str) and not ours and not is_installed(file)


def users_modules() -> list[str]:
    return [name for name in list(sys.modules) if _is_users(name)]


def snapshot(modules: Iterable[str]) -> dict[str, dict[str, str]]:
    """A description of each module's globals, which is equal between processes that have changed none."""
    switches = {
        "default dtype": torch.get_default_dtype(),
        "matmul precision": _matmul_precision(),
        "deterministic mode": torch.are_deterministic_algorithms_enabled(),
        "autocast": torch._C._is_any_autocast_enabled(),
        "choice of SDPA kernels": [
            getattr(torch.backends.cuda, f"{kernel}_sdp_enabled")()
            for kernel in ("flash", "mem_efficient", "math", "cudnn")
        ],
        "MultiheadAttention fast path": torch.backends.mha.get_fastpath_enabled(),
    }
    spaces = {"PyTorch": switches} | {name: vars(sys.modules[name]) for name in modules if name in sys.modules}
    return {
        name: {key: _described(value, 3) for key, value in space.items() if not key.startswith("__")}
        for name, space in spaces.items()
    }


def _matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # how torch says that it was set for one kind of device
        return "mixed"


def first_difference(fresh: dict[str, dict[str, str]]) -> str | None:
    """What this process has changed, given a fresh one's snapshot."""
    for module, here in snapshot(fresh).items():
        for name, value in fresh[module].items():
            if here.get(name, value) != value:
                return f"{module}'s {name}"
    return None


def _described(value: Any, depth: int) -> str:
    if isinstance(value, PLAIN_VALUES):
        return repr(value)
    kind = type(value)
    name = getattr(value, "__qualname__", None) if callable(value) else None
    if isinstance(value, dict):
        parts = [item for pair in value.items() for item in pair]
    elif isinstance(value, (list, tuple)):
        parts = list(value)
    elif _is_users((value if isinstance(value, type) else kind).__module__):  # a config, or a class
        parts = [part for key, part in getattr(value, "__dict__", {}).items() if not key.startswith("__")]
    else:
        parts = []
    return f"{name or kind.__qualname__}({', '.join(_described(part, depth - 1) for part in parts[:200] if depth)})"
