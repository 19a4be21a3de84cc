"""llama.cpp's ggml_flash_attn_ext on the CPU, through ctypes."""

import ctypes
import functools
import os
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from attncheck.harness.data.layouts import UNIT_STRIDE
from attncheck.kernels.contract import backend

TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 30}
PRECISION_F32 = 10  # llama.cpp asks for it in every model


class Context(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


class GgmlTensor(ctypes.Structure):
    _fields_ = (
        ("type", ctypes.c_int),
        ("buffer", ctypes.c_void_p),
        ("sizes", ctypes.c_int64 * 4),
        ("strides", ctypes.c_size_t * 4),
        ("operation", ctypes.c_int32 * 18),
        ("sources", ctypes.c_void_p * 12),
        ("data", ctypes.c_void_p),
    )


@functools.cache
def library() -> Any:
    os.environ.setdefault("GGML_NO_BACKTRACE", "1")  # or a failed assertion starts a debugger
    folder = Path(os.environ.get("ATTNCHECK_GGML") or Path(sys.prefix, "lib")).expanduser().absolute()
    ctypes.CDLL(str(folder / "libggml-base.so"))
    lib = ctypes.CDLL(str(folder / "libggml-cpu.so"))
    for name in ("new_tensor", "flash_attn_ext"):
        getattr(lib, f"ggml_{name}").restype = ctypes.POINTER(GgmlTensor)
    for name in ("init", "new_graph", "get_data"):
        getattr(lib, f"ggml_{name}").restype = ctypes.c_void_p
    lib.ggml_version.restype = ctypes.c_char_p
    return lib


def pointed_at(tensor: Any, x: Tensor) -> Any:
    tensor.contents.data = x.data_ptr()
    if library().ggml_get_data(tensor) != x.data_ptr():
        raise RuntimeError("this release of ggml lays its tensors out in a way that the adapter does not know")
    return tensor


def view_of(context: Any, x: Tensor) -> Any:
    """The same memory. ggml lists the axes from the last one back."""
    tensor = library().ggml_new_tensor(context, TYPES[x.dtype], x.ndim, (ctypes.c_int64 * 4)(*x.shape[::-1]))
    for axis, stride in enumerate(x.stride()[::-1]):
        if x.shape[-1 - axis] > 1:
            tensor.contents.strides[axis] = stride * x.element_size()
    return pointed_at(tensor, x)


def _load() -> dict[str, str]:
    return {"ggml": library().ggml_version().decode()}


def one_mask(q: Tensor, k: Tensor, causal: bool, mask: Tensor | None, bias: Tensor | None) -> Tensor:
    """ggml has no other way to hide a key than this tensor, which is float16 and contiguous."""
    queries, keys = q.shape[2], k.shape[2]
    added = torch.zeros(1, 1, queries, keys, dtype=torch.float16)
    if bias is not None:
        added = added + bias
    if mask is not None:
        added = added.where(mask, -torch.inf)
    if causal:
        added = added.where(torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries), -torch.inf)
    return added.contiguous()


@backend(
    device="cpu",
    layouts=UNIT_STRIDE,
    backward=False,
    limits_with={"bias": {"dtypes": ["float16"]}},  # as its mask is
    float32_bias=False,
    variants=["1 thread", "2 threads"],  # with several, it splits a long cache between them
    setup=_load,
    kernel="ggml_flash_attn_ext on the CPU, with F32 precision",
    hint="Set ATTNCHECK_GGML to the folder that holds llama.cpp's libggml-base.so and libggml-cpu.so.",
)
def ggml(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool = False,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    variant: str = "1 thread",
) -> Tensor:
    lib, added = library(), None
    if causal or mask is not None or bias is not None:
        added = one_mask(q, k, causal, mask, bias)
    # Whatever K and V are stored as, q and the output are float32.
    queries = q if q.dtype == torch.float32 else q.float().contiguous()
    out = torch.full((len(q), q.shape[2], q.shape[1], v.shape[3]), torch.nan)
    context = ctypes.c_void_p(lib.ggml_init(Context(2**26 + 8 * out.nbytes, None, True)))
    try:
        inputs = [x if x is None else view_of(context, x) for x in (queries, k, v, added)]
        node = lib.ggml_flash_attn_ext(context, *inputs, *map(ctypes.c_float, (scale, 0, softcap or 0)))
        lib.ggml_flash_attn_ext_set_prec(node, PRECISION_F32)
        if sinks is not None:
            lib.ggml_flash_attn_ext_add_sinks(node, view_of(context, sinks))
        graph = ctypes.c_void_p(lib.ggml_new_graph(context))
        lib.ggml_build_forward_expand(graph, pointed_at(node, out))
        if status := lib.ggml_graph_compute_with_ctx(context, graph, int(variant[0])):
            raise RuntimeError(f"ggml ended with status {status}")
    finally:
        lib.ggml_free(context)
    return out.transpose(1, 2).to(q.dtype)
