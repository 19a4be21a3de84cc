"""torch.nn.functional.scaled_dot_product_attention: as it dispatches, and with each kernel forced."""

from typing import Any

import torch
from torch import Tensor

from attncheck.harness.data.layouts import UNIT_STRIDE
from attncheck.kernels.contract import Spec, backend

NO_KERNEL = ("No available kernel", "No viable backend", "No execution plans support")


def sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    key_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    variant: str = "dispatch",
) -> Tensor:
    from torch.nn.functional import scaled_dot_product_attention

    options: dict[str, Any] = {"scale": scale, "dropout_p": dropout_p}
    if causal + (mask is not None) + (bias is not None) + (key_mask is not None) > 1:
        raise NotImplementedError("SDPA takes only one of is_causal and attn_mask")
    if q.shape[1] != k.shape[1]:
        if torch.__version__ < "2.5":
            raise NotImplementedError("enable_gqa needs torch 2.5")
        options["enable_gqa"] = True
    if causal and (q.shape[2] == k.shape[2] or variant == "top_left"):
        options["is_causal"] = True
    elif causal:
        from torch.nn.attention.bias import causal_lower_right

        options["attn_mask"] = causal_lower_right(q.shape[2], k.shape[2])
    elif key_mask is not None:
        options["attn_mask"] = key_mask[:, None, None, :]
    elif mask is not None:
        options["attn_mask"] = mask
    elif bias is not None:
        options["attn_mask"] = bias
    if variant in ("dispatch", "top_left"):
        return scaled_dot_product_attention(q, k, v, **options)

    from torch.nn.attention import SDPBackend, sdpa_kernel

    try:
        with sdpa_kernel(getattr(SDPBackend, variant)):
            return scaled_dot_product_attention(q, k, v, **options)
    except RuntimeError as error:
        if any(words in str(error) for words in NO_KERNEL):
            raise NotImplementedError(f"{variant} does not take this input") from None
        raise


DTYPES = ["float32", "float16", "bfloat16", "float64"]
HALF = ["float16", "bfloat16"]
ONE_MASK = {"exclusive": [["causal", "mask", "bias", "key_mask"]]}
LOWER_RIGHT = {"causal": {"queries_within_keys": True}}  # with more queries, causal_lower_right warns of NaN
ON_GPU = ONE_MASK | {
    "device": "cuda",
    "layouts": UNIT_STRIDE,
    "float32_bias": False,
    "limits_with": LOWER_RIGHT,
    "hint": "On a CPU, try --backend sdpa-flash or sdpa-math.",
}

dispatched = backend(sdpa, dtypes=DTYPES, limits_with=LOWER_RIGHT, **ONE_MASK)
top_left = backend(sdpa, dtypes=DTYPES, variants=["top_left"], causal="top_left", **ONE_MASK)
math = backend(sdpa, dtypes=DTYPES, variants=["MATH"], limits_with=LOWER_RIGHT, **ONE_MASK)
flash = backend(
    sdpa,
    dtypes=DTYPES,
    variants=["FLASH_ATTENTION"],
    equal_head_dims=True,
    layouts=UNIT_STRIDE,
    bias_gradient=False,
    mask_shapes=[shape for shape in Spec.mask_shapes if len(shape) != 3],
    without_on={"cpu": ["dropout_p"], "cuda": ["mask", "bias", "key_mask"]},
    limits_with=LOWER_RIGHT | {"cuda": {"dtypes": HALF, "head_dims": range(1, 257)}},
    **ONE_MASK,
)
efficient = backend(
    sdpa,
    variants=["EFFICIENT_ATTENTION"],
    head_dims=range(8, 513, 8),
    gqa=torch.__version__ >= "2.14",
    mask_shapes=[shape for shape in Spec.mask_shapes if shape.endswith("k")],
    **ON_GPU,
)
cudnn = backend(
    sdpa,
    dtypes=HALF,
    variants=["CUDNN_ATTENTION"],
    head_dims=range(8, 129, 8),
    bias_gradient=False,
    mask_shapes=[shape for shape in Spec.mask_shapes if len(shape) in (2, 4) and shape.endswith("k")],
    **ON_GPU,
)
