"""FlashAttention 4, the CuTe DSL kernels."""

from typing import Any

import torch
from torch import Tensor

from attncheck.harness.data.layouts import UNIT_STRIDE_ALIGNED
from attncheck.kernels.contract import backend


def _import_flash4() -> None:
    import flash_attn.cute  # noqa: F401


@backend(
    layout="bshd",
    device="cuda",
    dtypes=["bfloat16", "float16"],
    head_dims=range(8, 129, 8),
    layouts=UNIT_STRIDE_ALIGNED,
    page_sizes=[128],
    finite_pages=True,
    exclusive=[["backward", "block_table"]],
    variants=["plain", "split", "deterministic"],
    limits_with={
        "backward": {"equal_head_dims": True},  # Hopper's kernel asserts it with GQA
        "split": {"backward": False},
        "deterministic": {"without": ["block_table"]},
    },
    approx_tanh=True,
    compiles=True,
    packages=["flash-attn-4"],
    setup=_import_flash4,
    kernel="FlashAttention 4",
    hint="On a Hopper or newer GPU: pip install --pre flash-attn-4, in an environment without flash-attn 2.",
)
def flash4(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    kv_lens: Tensor | None = None,
    block_table: Tensor | None = None,
    variant: str = "plain",
) -> Any:
    from flash_attn.cute import flash_attn_func, flash_attn_varlen_func

    if any(x.requires_grad for x in (q, k, v)) and torch.cuda.get_device_capability(q.device) < (9, 0):
        raise NotImplementedError("its backward pass needs a Hopper or newer GPU")
    options: dict[str, Any] = {"causal": causal, "softmax_scale": scale, "return_lse": return_lse}
    options.update(window_size=window or (None, None), softcap=softcap or 0.0, learnable_sink=sinks)
    # 0 leaves the count to it. Hopper's kernels refuse any above 1.
    options.update(num_splits=0 if variant == "split" else 1, deterministic=variant == "deterministic")
    if cu_seqlens_q is not None:
        options.update(cu_seqlens_q=cu_seqlens_q, seqused_k=kv_lens, page_table=block_table)
        out, lse = flash_attn_varlen_func(q.squeeze(0), k, v, **options)
        return (out.unsqueeze(0), lse.unsqueeze(0)) if return_lse else out.unsqueeze(0)
    if cu_seqlens is not None:
        keys = cu_seqlens if cu_seqlens_k is None else cu_seqlens_k
        q, k, v = (x.squeeze(0) for x in (q, k, v))
        out, lse = flash_attn_varlen_func(q, k, v, cu_seqlens_q=cu_seqlens, cu_seqlens_k=keys, **options)
        return (out.unsqueeze(0), lse.unsqueeze(0)) if return_lse else out.unsqueeze(0)
    if kv_lens is not None:
        out, lse = flash_attn_varlen_func(q, k, v, seqused_k=kv_lens, page_table=block_table, **options)
    else:
        out, lse = flash_attn_func(q, k, v, **options)
    return (out, lse) if return_lse else out
