"""transformers' attention functions, each with the mask that its own builder makes, or a 4-D one."""

from typing import Any

import torch
from torch import Tensor

from attncheck.kernels.contract import backend


def transformers(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool = False,
    bias: Tensor | None = None,
    key_mask: Tensor | None = None,
    window: tuple[int | None, int | None] | None = None,
    chunk: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    variant: str = "sdpa",
) -> Tensor:
    from types import SimpleNamespace

    from transformers import masking_utils

    module = SimpleNamespace(num_key_value_groups=q.shape[1] // k.shape[1], training=dropout_p > 0, is_causal=causal)
    options: dict[str, Any] = {"scaling": scale, "dropout": dropout_p, "softcap": softcap, "s_aux": sinks}
    if variant != "eager":
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        attend = ALL_ATTENTION_FUNCTIONS[variant]
    elif sinks is None:  # each model has its own eager attention; these two have the features between them
        from transformers.models.gemma2 import modeling_gemma2

        attend = modeling_gemma2.eager_attention_forward
    else:
        from transformers.models.gpt_oss import modeling_gpt_oss

        attend = modeling_gpt_oss.eager_attention_forward
        module.sinks = sinks
    if bias is not None:
        if causal or key_mask is not None:
            raise NotImplementedError("a 4-D mask takes the place of the built one")
        mask = bias
    else:
        rule = masking_utils.causal_mask_function if causal else masking_utils.bidirectional_mask_function
        size = window[0] + 1 if window and window[0] is not None else None
        if size:
            rule = masking_utils.sliding_window_causal_mask_function(size)
        elif chunk:
            no_left_padding = torch.zeros(len(q), dtype=torch.int64, device=q.device)
            size, rule = chunk, masking_utils.chunked_causal_mask_function(chunk, no_left_padding)
        mask = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS[variant](
            batch_size=len(q),
            q_length=q.shape[2],
            kv_length=k.shape[2],
            q_offset=k.shape[2] - q.shape[2] if causal else 0,
            mask_function=rule,
            attention_mask=key_mask,
            local_size=size,
            allow_is_causal_skip=causal,
            dtype=q.dtype,
            device=q.device,
        )
    out: Tensor = attend(module, q, k, v, mask, **options)[0]
    return out.transpose(1, 2)


def _import_transformers() -> None:
    import inspect

    from transformers import __version__, masking_utils

    if "q_offset" not in inspect.signature(masking_utils.sdpa_mask).parameters:
        raise ImportError(
            f"the mask builders of transformers {__version__} take other arguments than this adapter passes"
        )
    # Past its limit, torch.compile would run flex's eager code and not say so.
    torch._dynamo.config.cache_size_limit = torch._dynamo.config.accumulated_cache_size_limit = 10**6


SHARED = {
    "empty_rows": "undefined",
    "one_sided_window": True,
    "mask_shapes": ["b1qk", "11qk"],
    "packages": ["transformers"],
    "setup": _import_transformers,
    "hint": "Install it with: pip install 'transformers>=5.27'",
    "exclusive": [["bias", "causal"], ["bias", "key_mask"], ["window", "chunk"]],
    "only_with": {"chunk": "causal"},
}
eager = backend(
    transformers,
    variants=["eager"],
    kernel="Gemma 2's and gpt-oss's eager attention",
    limits_with={"sinks": {"without": ["softcap"]}},  # no model has both
    **SHARED,
)
sdpa = backend(transformers, variants=["sdpa"], without=["softcap"], **SHARED)
flex = backend(
    transformers,
    variants=["flex_attention"],
    kernel="compiled flex_attention",
    without=["dropout_p"],
    without_on={"cpu": ["sinks"]},  # they need the LSE
    limits_with={"cpu": {"backward": False}},
    compiles=True,
    **SHARED,
)
