"""flex_attention, eager and compiled. Its features are the caller's score_mod and mask_mod."""

from typing import Any

import torch
from torch import Tensor

from attncheck.kernels.contract import backend


def flex(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    kv_lens: Tensor | None = None,
    key_mask: Tensor | None = None,
    window: tuple[int | None, int | None] | None = None,
    chunk: int | None = None,
    prefix_lens: Tensor | None = None,
    tree_mask: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    return_lse: bool = False,
    variant: str = "eager",
) -> Any:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    shape = batch, heads, q_len, kv_len = (*q.shape[:3], k.shape[2])
    ends = torch.full((batch,), kv_len, device=q.device) if kv_lens is None else kv_lens
    left, right = window or (None, None)
    left, right = q_len + kv_len if left is None else left, q_len + kv_len if right is None else right
    mask, bias = (x if x is None else x.expand(shape) for x in (mask, bias))

    def score_mod(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        if softcap is not None:
            score = softcap * torch.tanh(score / softcap)
        if bias is not None:
            score = score + bias[b, h, i, j]
        if alibi_slopes is not None:
            score = score - alibi_slopes[h] * (i + ends[b] - q_len - j).abs()
        return score

    def mask_mod(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        ahead = j - (i + ends[b] - q_len)
        visible = (j < ends[b]) & (ahead >= -left) & (ahead <= (0 if causal else right))
        if prefix_lens is not None:
            visible = visible | ((j < prefix_lens[b]) & (ahead >= -left) & (ahead <= right))
        if chunk is not None:
            visible = visible & (j // chunk == (j - ahead) // chunk)
        if tree_mask is not None:
            column = j - (ends[b] - q_len)
            visible = visible & ((column < 0) | tree_mask[b, i, column.clamp(0, q_len - 1)])
        if mask is not None:
            visible = visible & mask[b, h, i, j]
        if key_mask is not None:
            visible = visible & key_mask[b, j]
        return visible

    options: dict[str, Any] = {"scale": scale, "enable_gqa": heads != k.shape[1], "return_lse": return_lse}
    if causal or window or chunk or any(x is not None for x in (mask, key_mask, kv_lens, tree_mask)):
        options["block_mask"] = create_block_mask(mask_mod, batch, heads, q_len, kv_len, device=q.device)
    if variant == "eager":
        return flex_attention(q, k, v, score_mod, **options)
    return torch.compile(flex_attention, dynamic=False, fullgraph=True)(q, k, v, score_mod, **options)


def _allow_recompiles() -> None:
    """Past its limit, torch.compile would run the eager code and not say so."""
    import torch._dynamo.config as config
    import torch.nn.attention.flex_attention  # noqa: F401

    config.cache_size_limit = config.accumulated_cache_size_limit = 10**6


SHARED = {
    "setup": _allow_recompiles,
    "compiles": True,  # even the unfused one is traced anew for each set of options
    "limits_with": {"cpu": {"backward": False}},
    "hint": "It needs torch 2.5 or newer.",
}
eager = backend(flex, variants=["eager"], kernel="flex_attention, unfused", **SHARED)
compiled = backend(
    flex,
    variants=["compiled"],
    kernel="flex_attention, compiled by Inductor",
    without_on={"cpu": ["return_lse"]},
    **SHARED,
)
