"""Puts any text of the kernel's two files behind the adapter of `vllm-interpreted`."""

import linecache
import sys
from types import ModuleType

import attncheck
from attncheck.adapters import vllm
from vllm_triton.fetch import fetched

FILES = ("triton_attention_helpers.py", "triton_unified_attention.py")  # the second imports the first


def sources() -> dict[str, str]:
    folder = fetched("vllm") / "vllm/v1/attention/ops"
    return {file: (folder / file).read_text("utf-8") for file in FILES}


def backend_of(texts: dict[str, str], label: str = "vllm"):
    """Tracebacks show the files under `label`."""
    sys.path[:0] = [str(fetched("triton")), str(fetched("vllm"))]
    vllm.interpreted.attncheck_spec.setup()
    for file, text in texts.items():
        path, module = f"{label}/{file}", ModuleType(f"vllm.v1.attention.ops.{file.removesuffix('.py')}")
        # The interpreter reads each function's source again, and must find this text.
        linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
        sys.modules[module.__name__] = module
        exec(compile(text, path, "exec"), vars(module))
    return attncheck.backend(vllm.vllm, **vllm.ON_INTERPRETER)
