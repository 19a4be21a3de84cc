"""torch's two ways to attend over a packed batch: varlen_attn, and SDPA on nested tensors."""

from typing import Any

import torch
from torch import Tensor

from attncheck.harness.data.layouts import UNIT_STRIDE_ALIGNED
from attncheck.kernels.contract import backend


def _import_varlen() -> None:
    from torch.nn.attention.varlen import varlen_attn  # noqa: F401


@backend(
    layout="bshd",
    device="cuda",
    dtypes=["float16", "bfloat16"],
    head_dims=range(8, 257, 8),
    equal_head_dims=True,
    layouts=UNIT_STRIDE_ALIGNED,
    positive_scale=True,
    empty_lse="undefined",  # it runs FlashAttention or cuDNN, which differ
    setup=_import_varlen,
    hint="It needs torch 2.11 or newer on a GPU. On a CPU, try --backend nested.",
)
def varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens: Tensor,
    cu_seqlens_k: Tensor,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    return_lse: bool = False,
) -> Any:
    from torch.nn.attention.varlen import AuxRequest, varlen_attn

    left, right = (-1 if side is None else side for side in window or (None, None))
    options: dict[str, Any] = {"scale": scale, "window_size": (left, 0 if causal else right)}
    if q.shape[2] != k.shape[2]:
        if torch.__version__ < "2.12":
            raise NotImplementedError("varlen_attn has no enable_gqa in this torch")
        options["enable_gqa"] = True
    longest_q, longest_k = (int(starts.diff().max()) for starts in (cu_seqlens, cu_seqlens_k))
    packed = (q[0], k[0], v[0], cu_seqlens, cu_seqlens_k, longest_q, longest_k)
    if return_lse:
        out, lse = varlen_attn(*packed, return_aux=AuxRequest(lse=True), **options)
        return out[None], lse[None]
    result: Any = varlen_attn(*packed, **options)
    return result[None]


@backend(
    layout="bshd",
    gqa=False,
    contiguous=True,
    # With other lengths, the kernel that it takes for half precision is lower-right, and the other one top-left.
    limits_with={"causal": {"equal_lengths": True}},
    without_on={"cpu": ["causal"]},  # SDPA refuses is_causal for nested tensors there
    empty_sequences=False,
)
def nested(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens: Tensor,
    cu_seqlens_k: Tensor,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    from torch.nested import nested_tensor_from_jagged
    from torch.nn.functional import scaled_dot_product_attention

    q_offsets, kv_offsets = cu_seqlens.long(), cu_seqlens_k.long()
    pairs = ((q, q_offsets), (k, kv_offsets), (v, kv_offsets))
    q, k, v = (nested_tensor_from_jagged(x[0], offsets).transpose(1, 2) for x, offsets in pairs)
    return scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale).transpose(1, 2).values()[None]
