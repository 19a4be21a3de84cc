"""SGLang's Triton kernels for extending and for decoding: on a GPU, or on Triton's interpreter."""

from typing import Any

import torch
from torch import Tensor

from attncheck.kernels.contract import backend

MOST_SPLITS = 8  # the default of --triton-attention-num-kv-splits


def sglang(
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
    prefix_lens: Tensor | None = None,
    tree_mask: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    variant: str = "extend",
) -> Any:
    from sglang.kernels.ops.attention.decode_attention import decode_attention_fwd
    from sglang.kernels.ops.attention.extend_attention import extend_attention_fwd

    options: dict[str, Any] = {"sm_scale": float(scale), "k_scale": 1.0, "v_scale": 1.0, "sinks": sinks}
    options.update(logit_cap=softcap or 0.0, page_size=k.shape[1])
    # SGLang indexes its cache by token.
    slots = (block_table.long()[:, :, None] * k.shape[1] + torch.arange(k.shape[1], device=q.device)).flatten(1)
    positions = torch.arange(slots.shape[1], device=q.device)
    tokens, k, v = (x.flatten(0, 1) for x in (q, k, v))
    out = unwritten(tokens, v.shape[-1], dtype=q.dtype)
    lse = unwritten(tokens) if return_lse else None

    if variant == "decode":
        cached = starts_of(kv_lens), slots[positions < kv_lens[:, None]]
        scratch = unwritten(tokens, MOST_SPLITS, v.shape[-1]), unwritten(tokens, MOST_SPLITS)
        splits = kv_lens % MOST_SPLITS + 1  # its scheduler may give a request any count
        decode_attention_fwd(tokens, k, v, out, *cached, *scratch, splits, MOST_SPLITS, lse_out=lse, **options)
    else:
        q_lens = torch.full_like(kv_lens, q.shape[1]) if cu_seqlens_q is None else cu_seqlens_q.diff()
        is_old = positions < (kv_lens - q_lens)[:, None]
        new = slots[~is_old & (positions < kv_lens[:, None])]
        options.update(custom_mask=None, mask_indptr=None, is_causal=causal, max_len_extend=int(q_lens.max()))
        if window is not None:
            options.update(sliding_window_size=window[0], window_kv_offsets=torch.zeros_like(kv_lens))
        if prefix_lens is not None:
            options["block_boundaries"] = torch.stack([prefix_lens, prefix_lens], 1)
        if tree_mask is not None:  # it takes the place of causal masking
            options.update(mask_options(tree_mask.tril() if causal else tree_mask, kv_lens))
        cached = starts_of(kv_lens - q_lens), slots[is_old]
        extend_attention_fwd(tokens, k[new], v[new], out, k, v, starts_of(q_lens), *cached, lse_extend=lse, **options)
    out = out.view(*q.shape[:3], -1)
    return out if lse is None else (out, lse.view(q.shape[:3]).transpose(1, 2))


def unwritten(tokens: Tensor, *more: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """SGLang uses torch.empty. NaN keeps a verdict from depending on what the allocator left there."""
    return tokens.new_full((*tokens.shape[:2], *more), torch.nan, dtype=dtype)


def starts_of(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))


def mask_options(tree_mask: Tensor, kv_lens: Tensor) -> dict[str, Tensor]:
    """Each request's mask spans all its keys, and they lie end to end."""
    queries = tree_mask.shape[1]
    masks = [
        torch.nn.functional.pad(tree, (keys - queries, 0), value=True).flatten()
        for tree, keys in zip(tree_mask, kv_lens.tolist(), strict=True)
    ]
    return {"custom_mask": torch.cat(masks), "mask_indptr": starts_of(kv_lens * queries).long()}


def isolate(capability: tuple[int, int]) -> None:
    """Lets the kernels' files be imported without the engine round them, and its hundreds of dependencies."""
    import importlib.util
    import sys
    from types import SimpleNamespace

    arch = SimpleNamespace(
        is_sm=lambda *version: capability[: len(version)] == version,
        is_sm_at_least=lambda *version: capability >= version,
    )
    for_rocm = dict.fromkeys(("is_hip", "is_gfx95_supported", "is_gfx1250_supported"), lambda: False)
    modules: dict[str, Any] = {
        "sglang.kernels.arch": SimpleNamespace(current_arch=lambda: arch),
        "sglang.srt.environ": SimpleNamespace(envs=None),  # only ROCm's paths read a setting
        "sglang.srt.utils": SimpleNamespace(get_device_core_count=None, **for_rocm),
    }
    sys.modules.update(modules)
    for name in ("sglang", "sglang.kernels", "sglang.kernels.ops", "sglang.kernels.ops.attention"):
        package: Any = importlib.util.find_spec(name)
        sys.modules[name] = importlib.util.module_from_spec(package)  # its __init__.py is not run
    importlib.import_module("sglang.kernels.ops.attention.extend_attention")


def _run_on_gpu() -> None:
    isolate(torch.cuda.get_device_capability())


def _run_on_interpreter() -> None:
    import os

    os.environ["TRITON_INTERPRET"] = "1"
    isolate(capability=(9, 0))


SHARED = {
    "layout": "bshd",
    "head_dims": [32, 64, 80, 96, 128, 192, 256],
    "page_sizes": [1, 16, 64],
    # Those in which the pages are one run of tokens, with a last stride of 1.
    "layouts": ["guarded", "packed", "wider_buffer", "more_heads", "odd_rows", "misaligned"],
    "backward": False,
    "queries_within_keys": True,
    "symmetric_window": True,  # it has one size, of which causal masking hides the right side
    "exclusive": [["prefix_lens", "window"], ["prefix_lens", "tree_mask"]],
    "variants": ["extend", "decode"],
    "limits_with": {
        "decode": {
            "max_q_len": 1,
            "without": ["cu_seqlens_q", "window", "prefix_lens", "tree_mask"],
            "exclusive": [["return_lse", "sinks"]],  # this kernel's LSE leaves sinks out, and the other's has them in
        }
    },
}
on_gpu = backend(
    sglang,
    device="cuda",
    dtypes=["bfloat16", "float16"],
    packages=["sglang"],
    setup=_run_on_gpu,
    kernel="SGLang's Triton kernels, with their launch options for NVIDIA",
    hint="On a GPU: pip install --no-deps sglang. Without one, try --backend sglang-interpreted.",
    **SHARED,
)
interpreted = backend(
    sglang,
    device="cpu",
    dtypes=["float32", "float16"],  # the interpreter computes bfloat16 wrongly
    packages=["sglang", "triton"],
    setup=_run_on_interpreter,
    kernel="SGLang's Triton kernels on the CPU interpreter",
    hint="docs/backends.md has the pip commands that install it without CUDA.",
    **SHARED,
)
