"""vLLM's unified Triton attention, called as its TRITON_ATTN backend does: on a GPU, or on Triton's interpreter."""

from typing import Any

import torch
from torch import Tensor

from attncheck.harness.data.layouts import UNIT_STRIDE
from attncheck.kernels.contract import backend

SEGMENTS = 16  # this and the next are from vLLM's triton_attn.py
LEAST_2D_GRID = 128


def vllm(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    block_table: Tensor,
    kv_lens: Tensor,
    scale: float,
    cu_seqlens_q: Tensor | None = None,
    causal: bool = False,
    window: tuple[int, int] | None = None,
    chunk: int | None = None,
    prefix_lens: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    variant: str = "auto",
) -> Tensor:
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention

    if cu_seqlens_q is None:
        cu_seqlens_q = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device) * q.shape[1]
    options: dict[str, Any] = {"window_size": (-1, -1), "q_descale": None, "k_descale": None, "v_descale": None}
    if window is not None:
        options["window_size"] = (window[0], 0 if causal else window[0])
    if chunk is not None:
        options.update(window_size=(chunk - 1, 0), chunk_lookback=0)
    if prefix_lens is not None:  # one range for each sequence, with both ends included
        last = (prefix_lens.minimum(kv_lens) - 1).clamp(min=0)
        options["mm_prefix_range"] = torch.stack([torch.zeros_like(last), last], 1)[:, None]
    if k_scale is not None and v_scale is not None:
        options.update(scale_options(k, k_scale, v_scale))
    tokens = q.flatten(0, 1)
    if variant == "auto":
        options.update(split_options(tokens, LEAST_2D_GRID // k.shape[2]))
    out = unwritten(tokens.shape, q.dtype, q.device)
    unified_attention(
        tokens,
        k,
        v,
        out,
        cu_seqlens_q=cu_seqlens_q,
        max_seqlen_q=int(cu_seqlens_q.diff().max()),
        seqused_k=kv_lens,
        max_seqlen_k=int(kv_lens.max()),
        softmax_scale=float(scale),
        causal=causal,
        block_table=torch.nn.functional.pad(block_table, (0, 1)),  # it is read a whole tile at a time
        softcap=softcap or 0,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        **options,
    )
    return out.view(q.shape)


def unwritten(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """vLLM uses torch.empty. NaN keeps a verdict from depending on what the allocator left there."""
    return torch.full(shape, torch.nan, dtype=dtype, device=device)


def scale_options(k: Tensor, k_scale: Tensor, v_scale: Tensor) -> dict[str, Any]:
    """vLLM has one scale for a whole float8 cache, or one for each token and head."""
    from vllm.v1.kv_cache_interface import KVQuantMode

    if k.dtype != torch.int8 and k_scale.shape == (1,):
        return {"kv_quant_mode": KVQuantMode.FP8_PER_TENSOR, "k_descale": k_scale, "v_descale": v_scale}
    k_scale, v_scale = (each[..., 0] if each.ndim == 4 else each.expand(k.shape[:3]) for each in (k_scale, v_scale))
    mode = KVQuantMode.INT8_PER_TOKEN_HEAD if k.dtype == torch.int8 else KVQuantMode.FP8_PER_TOKEN_HEAD
    return {"kv_quant_mode": mode, "k_scale_cache": k_scale, "v_scale_cache": v_scale}


def split_options(tokens: Tensor, threshold: int) -> dict[str, Any]:
    """The scratch of the 3-D path, sized as vLLM does without speculative decoding."""
    _, heads, dim = tokens.shape
    shape = (threshold, heads, SEGMENTS)
    return {
        "seq_threshold_3D": threshold,
        "num_par_softmax_segments": SEGMENTS,
        "softmax_segm_output": unwritten((*shape, 1 << (dim - 1).bit_length()), torch.float32, tokens.device),
        "softmax_segm_max": unwritten(shape, torch.float32, tokens.device),
        "softmax_segm_expsum": unwritten(shape, torch.float32, tokens.device),
    }


def isolate(capability: int) -> None:
    """Lets the kernel's files be imported without the engine round them, and its hundreds of dependencies."""
    import ast
    import enum
    import importlib.util
    import sys
    from pathlib import Path
    from types import SimpleNamespace
    from unittest.mock import Mock

    import triton.language

    package: Any = importlib.util.find_spec("vllm")
    root = Path(package.submodule_search_locations[0])
    interface = {name: getattr(enum, name) for name in enum.__all__}
    for node in ast.parse((root / "v1/kv_cache_interface.py").read_bytes()).body:
        if isinstance(node, ast.ClassDef) and node.name == "KVQuantMode":
            exec(ast.unparse(node), interface)
    platform = SimpleNamespace(
        fp8_dtype=lambda: torch.float8_e4m3fn,
        is_cuda=lambda: True,
        is_rocm=lambda: False,
        is_xpu=lambda: False,
        is_device_capability_family=lambda family: family // 10 == capability,
    )
    modules: dict[str, Any] = {
        "vllm": importlib.util.module_from_spec(package),  # its __init__.py is not run
        "vllm.envs": SimpleNamespace(VLLM_BATCH_INVARIANT=False),
        "vllm.logger": Mock(),
        "vllm.platforms": SimpleNamespace(current_platform=platform),
        "vllm.triton_utils": SimpleNamespace(triton=triton, tl=triton.language),
        "vllm.v1.kv_cache_interface": SimpleNamespace(**interface),
    }
    sys.modules.update(modules)
    importlib.import_module("vllm.v1.attention.ops.triton_unified_attention")


def _run_on_gpu() -> None:
    isolate(torch.cuda.get_device_capability()[0])


def _run_on_interpreter() -> None:
    import os

    os.environ["TRITON_INTERPRET"] = "1"
    isolate(capability=8)


SHARED = {
    "layout": "bshd",
    "head_dims": [32, 40, 64, 80, 96, 128, 192, 256],  # vLLM takes any from 32 up
    "page_sizes": [16, 32, 48, 64, 256],  # and any multiple of 16
    "backward": False,
    "equal_head_dims": True,
    "queries_within_keys": True,
    "symmetric_window": True,  # it has one size, of which causal masking hides the right side
    "freed_behind_window": True,
    "scale_shapes": ["head", "token"],
    "only_with": {"alibi_slopes": "causal", "chunk": "causal"},
    # A chunk takes the window's place. A prefix overrides both, and ALiBi is linear, so wrong for later keys.
    "exclusive": [["window", "chunk", "prefix_lens"], ["alibi_slopes", "prefix_lens"]],
    "variants": ["auto", "2d"],  # vLLM's own choice for a small batch, and what it runs for a large one
}
on_gpu = backend(
    vllm,
    device="cuda",
    dtypes=["bfloat16", "float16"],
    layouts=UNIT_STRIDE,
    packages=["vllm"],
    setup=_run_on_gpu,
    kernel="vLLM's unified Triton kernel, with its launch options for NVIDIA",
    hint="On a GPU: pip install --no-deps vllm. Without one, try --backend vllm-interpreted.",
    **SHARED,
)
ON_INTERPRETER = SHARED | {
    "device": "cpu",
    "dtypes": ["float32", "float16"],  # the interpreter computes bfloat16 wrongly
    "layouts": [name for name in UNIT_STRIDE if name != "huge_stride"],  # and ignores that strides are declared int64
    "kernel": "vLLM's unified Triton kernel on the CPU interpreter",
}
interpreted = backend(
    vllm,
    packages=["vllm", "triton"],
    setup=_run_on_interpreter,
    hint="Install it with: pip install --no-deps triton==3.7.1 vllm",
    **ON_INTERPRETER,
)
