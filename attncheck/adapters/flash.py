"""flash-attn 2: its CUDA kernels on a GPU, or its Triton kernels on Triton's CPU interpreter."""

from typing import Any

import torch
from torch import Tensor

from attncheck.harness.data.layouts import UNIT_STRIDE_ALIGNED
from attncheck.kernels.contract import backend


def flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    kv_lens: Tensor | None = None,
    kv_starts: Tensor | None = None,
    cache_rows: Tensor | None = None,
    block_table: Tensor | None = None,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_interleaved: bool = False,
    variant: str = "separate",
) -> Any:
    import flash_attn

    options: dict[str, Any] = {"causal": causal, "softmax_scale": scale}
    if window is not None:
        options["window_size"] = tuple(-1 if side is None else side for side in window)
    if softcap is not None:
        options["softcap"] = softcap
    if alibi_slopes is not None:
        options["alibi_slopes"] = alibi_slopes
    if dropout_p and (softcap or kv_lens is not None or variant == "kvcache"):
        raise NotImplementedError("flash-attn has no dropout with a soft cap or a cache")

    if kv_lens is not None or (variant == "kvcache" and cu_seqlens is None):
        if any(x.requires_grad for x in (q, k, v)):
            raise NotImplementedError("flash_attn_with_kvcache has no backward")
        if k.stride(-1) != 1 or v.stride(-1) != 1:
            raise NotImplementedError("a cache needs a last stride of 1")
        if q.is_cuda and k_new is not None and q.shape[-1] % 8:
            raise NotImplementedError("an append needs a head dim in multiples of 8")
        if rotary_cos is not None:
            if rotary_cos.shape[1] % 8 or not (causal or window or q.shape[1] == 1):
                raise NotImplementedError("rotary needs a width in multiples of 16, and causal or one query")
            options.update(rotary_cos=rotary_cos, rotary_sin=rotary_sin, rotary_interleaved=rotary_interleaved)
        options.update(cache_seqlens=kv_lens, cache_leftpad=kv_starts, cache_batch_idx=cache_rows)
        options.update(block_table=block_table, return_softmax_lse=return_lse)
        return flash_attn.flash_attn_with_kvcache(q, k, v, k_new, v_new, **options)

    options.update(dropout_p=dropout_p, return_attn_probs=return_lse)
    if variant == "qkvpacked" and (q.shape != k.shape or cu_seqlens_k is not None):
        raise NotImplementedError("packed QKV needs q, k and v of one shape")
    if cu_seqlens is not None:
        starts = cu_seqlens, cu_seqlens if cu_seqlens_k is None else cu_seqlens_k
        lengths = (*starts, *(int(each.diff().max()) for each in starts))
        if variant == "qkvpacked":
            result = flash_attn.flash_attn_varlen_qkvpacked_func(torch.stack([q, k, v], 2)[0], *lengths[::2], **options)
        elif variant == "kvpacked":
            result = flash_attn.flash_attn_varlen_kvpacked_func(q[0], torch.stack([k, v], 2)[0], *lengths, **options)
        else:
            result = flash_attn.flash_attn_varlen_func(q[0], k[0], v[0], *lengths, **options)
        return (result[0][None], result[1][None]) if return_lse else result[None]
    if variant == "qkvpacked":
        result = flash_attn.flash_attn_qkvpacked_func(torch.stack([q, k, v], 2), **options)
    elif variant == "kvpacked":
        result = flash_attn.flash_attn_kvpacked_func(q, torch.stack([k, v], 2), **options)
    else:
        result = flash_attn.flash_attn_func(q, k, v, **options)
    return result[:2] if return_lse else result


def _import_flash() -> None:
    import flash_attn  # noqa: F401


def _run_on_interpreter() -> None:
    import os

    os.environ.update(TRITON_INTERPRET="1", FLASH_ATTENTION_TRITON_AMD_ENABLE="TRUE")
    from flash_attn import flash_attn_interface

    for name in ("forward", "backward", "varlen_forward", "varlen_backward"):
        op = getattr(flash_attn_interface, f"_flash_attn_{name}")
        op.register_kernel("cpu")(op._init_fn)


SHARED = {
    "layout": "bshd",
    "equal_head_dims": True,
    "nan_safe_cache": True,
    "page_sizes": [256],
    "exclusive": [["dropout_p", "softcap"], ["dropout_p", "kv_lens"], ["backward", "kv_lens"]],
    "variants": ["separate", "kvcache", "kvpacked", "qkvpacked"],
    "accepts": lambda case: case.head_dim <= 256,
}
on_gpu = backend(
    flash,
    device="cuda",
    dtypes=["float16", "bfloat16"],
    layouts=[*UNIT_STRIDE_ALIGNED, "column_major", "every_other", "broadcast_all"],  # it copies the last three
    empty_lse="inf",
    lse_alibi="shifted",
    alibi_shapes=["h", "bh"],
    approx_tanh=True,
    packages=["flash-attn"],
    setup=_import_flash,
    kernel="flash-attn's GPU kernels",
    hint="On a GPU: pip install flash-attn --no-build-isolation. Without one, try --backend flash-interpreted.",
    **SHARED,
)
interpreted = backend(
    flash,
    device="cpu",
    dtypes=["float32", "float16"],  # the interpreter computes bfloat16 wrongly
    without=["alibi_slopes", "rotary_cos", "rotary_sin"],  # both insist on a CUDA tensor
    empty_lse="undefined",
    packages=["flash-attn", "triton"],
    setup=_run_on_interpreter,
    kernel="flash-attn's Triton kernels on the CPU interpreter, not its CUDA kernels",
    hint="docs/backends.md has the three pip commands that install it without CUDA.",
    **SHARED,
)
