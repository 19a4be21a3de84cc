"""The real nn.MultiheadAttention, with projections that only copy, on each of its three paths."""

from typing import Any

import torch
from torch import Tensor

from attncheck.kernels.contract import backend


@backend(
    layout="bshd",
    mask_true="blocked",
    gqa=False,
    equal_head_dims=True,
    mask_shapes=["bhqk", "qk"],
    exclusive=[["causal", "mask", "bias"]],
    variants=["training", "need_weights", "fast_path"],
    max_width=512,  # beyond it the projections would take most of the time
    limits_with={
        "fast_path": {"equal_lengths": True, "backward": False, "without": ["bias", "dropout_p"], "max_width": 128}
    },
)
def mha(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    key_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    variant: str = "training",
) -> Tensor:
    options: dict[str, Any] = {"need_weights": variant == "need_weights"}
    if causal + (mask is not None) + (bias is not None) > 1:
        raise NotImplementedError("nn.MultiheadAttention takes one attn_mask")
    if causal:
        hidden = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool, device=q.device)
        options.update(attn_mask=hidden.triu(k.shape[1] - q.shape[1] + 1), is_causal=q.shape[1] == k.shape[1])
    elif mask is not None:
        options["attn_mask"] = mask
    elif bias is not None:
        options["attn_mask"] = bias
    if key_mask is not None:
        options["key_padding_mask"] = ~key_mask
    heads, width, copies = q.shape[2], q.shape[2] * q.shape[3], 1
    inputs = [x.flatten(2) for x in (q, k, v)]
    projection = torch.eye(width).repeat(3, 1)
    if variant == "fast_path":
        # It wants one input and an even head count: q, k and v lie side by side, and each head runs 4 times.
        copies = 4
        inputs = [torch.cat([*inputs, inputs[0]], -1)] * 3
        projection = torch.eye(4 * width).view(4, 1, width, -1)[:3].expand(-1, 4, -1, -1).flatten(0, 2)
    if "attn_mask" in options and options["attn_mask"].ndim == 4:
        options["attn_mask"] = options["attn_mask"].repeat(1, copies, 1, 1).flatten(0, 1)
    module = torch.nn.MultiheadAttention(width * copies, heads * copies, dropout_p, batch_first=True)
    module.requires_grad_(False).train(variant != "fast_path")
    module.in_proj_weight.copy_(projection)
    module.out_proj.weight.copy_(torch.eye(width * copies))
    with torch.set_grad_enabled(torch.is_grad_enabled() and variant != "fast_path"):
        out: Tensor = module.to(q.device, q.dtype)(*inputs, **options)[0]
    return out[..., :width].reshape(q.shape)
