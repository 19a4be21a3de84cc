"""Loads the kernel's two files onto Triton's CPU interpreter, without the rest of vLLM."""

import linecache
import os
import sys
from enum import IntEnum
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch

from vllm_triton.fetch import fetched

FILES = ("triton_attention_helpers.py", "triton_unified_attention.py")  # the second imports the first
QUANT_MODES = "NONE FP8_PER_TENSOR INT8_PER_TOKEN_HEAD FP8_PER_TOKEN_HEAD INT4_PER_TOKEN_HEAD"
# An NVIDIA card for which the launcher has no special tuning.
PLATFORM = SimpleNamespace(
    fp8_dtype=lambda: torch.float8_e4m3fn,
    is_cuda=lambda: True,
    is_rocm=lambda: False,
    is_xpu=lambda: False,
    is_device_capability_family=lambda family: False,
)


def sources() -> dict[str, str]:
    folder = fetched("vllm") / "vllm/v1/attention/ops"
    return {file: (folder / file).read_text("utf-8") for file in FILES}


def load(texts: dict[str, str], label: str = "vllm") -> ModuleType:
    """The module that has `unified_attention`. Tracebacks show its files under `label`."""
    with mock.patch.dict(sys.modules, _rest_of_vllm()):
        for file, text in texts.items():
            path, module = f"{label}/{file}", ModuleType(f"vllm.v1.attention.ops.{file.removesuffix('.py')}")
            # The interpreter reads each function's source again, and must find this text.
            linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
            sys.modules[module.__name__] = module
            exec(compile(text, path, "exec"), vars(module))
    return module


def _rest_of_vllm() -> dict[str, SimpleNamespace]:
    os.environ["TRITON_INTERPRET"] = "1"
    with mock.patch.object(sys, "path", [str(fetched("triton")), *sys.path]):
        import triton
        import triton.language
        import triton.runtime.interpreter

    envs, logger = SimpleNamespace(VLLM_BATCH_INVARIANT=False), SimpleNamespace(debug_once=lambda message: None)
    return {
        "vllm": SimpleNamespace(envs=envs),
        "vllm.envs": envs,
        "vllm.logger": SimpleNamespace(init_logger=lambda name: logger),
        "vllm.platforms": SimpleNamespace(current_platform=PLATFORM),
        "vllm.triton_utils": SimpleNamespace(triton=triton, tl=triton.language),
        "vllm.v1.kv_cache_interface": SimpleNamespace(KVQuantMode=IntEnum("KVQuantMode", QUANT_MODES, start=0)),
    }
