"""flash-attn 2: its CUDA kernels on a GPU, or its Triton kernels on Triton's CPU interpreter."""

from typing import Any

import torch
from torch import Tensor

from attncheck.harness.data.layouts import UNIT_STRIDE, UNIT_STRIDE_ALIGNED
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
    cu_seqlens_q: Tensor | None = None,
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

    if cu_seqlens_q is not None and kv_lens is not None:
        cu_seqlens_k = torch.nn.functional.pad(kv_lens.cumsum(0, dtype=torch.int32), (1, 0))
        options.update(block_table=block_table, return_attn_probs=return_lse)
        result = flash_attn.flash_attn_varlen_func(q[0], k, v, *packing(cu_seqlens_q, cu_seqlens_k), **options)
        return (result[0][None], result[1][None]) if return_lse else result[None]
    if kv_lens is not None or variant in ("kvcache", "split"):
        if rotary_cos is not None:
            if not (causal or window or q.shape[1] == 1):
                raise NotImplementedError("without causal or a window, rotary puts all queries at one position")
            options.update(rotary_cos=rotary_cos, rotary_sin=rotary_sin, rotary_interleaved=rotary_interleaved)
        options.update(cache_seqlens=kv_lens, cache_leftpad=kv_starts, cache_batch_idx=cache_rows)
        options.update(block_table=block_table, return_softmax_lse=return_lse)
        if variant == "kvcache" and kv_lens is not None and len(kv_lens.unique()) == 1:
            options["cache_seqlens"] = int(kv_lens[0])
        if variant == "split":
            options["num_splits"] = 3
        return flash_attn.flash_attn_with_kvcache(q, k, v, k_new, v_new, **options)

    options.update(dropout_p=dropout_p, return_attn_probs=return_lse)
    if variant == "deterministic":
        options["deterministic"] = True
    if cu_seqlens is not None:
        lengths = packing(cu_seqlens, cu_seqlens if cu_seqlens_k is None else cu_seqlens_k)
        if variant == "qkvpacked":
            result = flash_attn.flash_attn_varlen_qkvpacked_func(torch.stack([q, k, v], 2)[0], *lengths[::2], **options)
        elif variant == "kvpacked":
            result = flash_attn.flash_attn_varlen_kvpacked_func(q[0], torch.stack([k, v], 2)[0], *lengths, **options)
        else:
            result = flash_attn.flash_attn_varlen_func(q[0], k[0], v[0], *lengths, **options)
        return (result[0][None], result[1][None]) if return_lse else result[None]
    if variant == "varlen":  # a plain batch as sequences of one length, which is how this call gets dropout
        rows = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
        tokens = (x.flatten(0, 1) for x in (q, k, v))
        lengths = rows * q.shape[1], rows * k.shape[1], q.shape[1], k.shape[1]
        result = flash_attn.flash_attn_varlen_func(*tokens, *lengths, **options)
        if return_lse:
            return result[0].unflatten(0, q.shape[:2]), result[1].unflatten(1, q.shape[:2]).transpose(0, 1)
        return result.unflatten(0, q.shape[:2])
    if variant == "qkvpacked":
        result = flash_attn.flash_attn_qkvpacked_func(torch.stack([q, k, v], 2), **options)
    elif variant == "kvpacked":
        result = flash_attn.flash_attn_kvpacked_func(q, torch.stack([k, v], 2), **options)
    else:
        result = flash_attn.flash_attn_func(q, k, v, **options)
    return result[:2] if return_lse else result


def packing(q_starts: Tensor, k_starts: Tensor) -> tuple[Tensor, Tensor, int, int]:
    return q_starts, k_starts, int(q_starts.diff().max()), int(k_starts.diff().max())


def _import_flash() -> None:
    import flash_attn  # noqa: F401


def _run_on_interpreter() -> None:
    import os

    os.environ.update(TRITON_INTERPRET="1", FLASH_ATTENTION_TRITON_AMD_ENABLE="TRUE")
    from flash_attn import flash_attn_interface

    for name in ("forward", "backward", "varlen_forward", "varlen_backward"):
        op = getattr(flash_attn_interface, f"_flash_attn_{name}")
        op.register_kernel("cpu")(op._init_fn)


CACHE_CALL = {"backward": False, "without": ["dropout_p", "cu_seqlens", "cu_seqlens_q"], "layouts": UNIT_STRIDE}
LIMITS_WITH = {
    "kv_lens": {"layouts": UNIT_STRIDE},
    "rotary_cos": {"head_dims": range(32, 257, 32)},  # so that half of it is a multiple of 16
    "kvcache": CACHE_CALL,
    "kvpacked": {"without": ["kv_lens"]},
    "qkvpacked": {"equal_lengths": True, "gqa": False, "without": ["kv_lens"]},
}
SHARED = {
    "layout": "bshd",
    "equal_head_dims": True,
    "nan_safe_cache": True,
    "page_sizes": [256],
    "exclusive": [
        ["dropout_p", "softcap"],
        ["dropout_p", "kv_lens"],
        ["backward", "kv_lens"],
    ],
}
on_gpu = backend(
    flash,
    device="cuda",
    dtypes=["float16", "bfloat16"],
    head_dims=[*range(8, 257, 8), 1, 4, 20, 33, 59, 111],  # it takes any up to 256, and pads to a multiple of 8
    layouts=[*UNIT_STRIDE_ALIGNED, "column_major", "every_other", "broadcast_all"],  # it copies the last three
    variants=["separate", "kvcache", "split", "kvpacked", "qkvpacked", "varlen", "deterministic"],
    limits_with=LIMITS_WITH
    | {
        "split": CACHE_CALL,
        "varlen": {"without": ["kv_lens", "cu_seqlens"]},
        "deterministic": {"without": ["kv_lens"]},
    },
    empty_lse="inf",
    lse_alibi="shifted",
    alibi_shapes=["h", "bh"],
    approx_tanh=True,
    packages=["flash-attn"],
    setup=_import_flash,
    kernel="flash-attn's GPU kernels",
    hint=(
        "On a GPU with nvcc: pip install ninja setuptools wheel && pip download --no-deps --no-build-isolation "
        "flash-attn && tar xf flash_attn-*.tar.gz && sed -i s/c++17/c++20/ flash_attn-*/setup.py && "
        "pip install --no-build-isolation ./flash_attn-*/ . Without one, try --backend flash-interpreted."
    ),
    **SHARED,
)
interpreted = backend(
    flash,
    device="cpu",
    dtypes=["float32", "float16"],  # the interpreter computes bfloat16 wrongly
    # The first two insist on a CUDA tensor, and the last needs the block table, which these kernels ignore.
    without=["alibi_slopes", "rotary_cos", "rotary_sin", "cu_seqlens_q"],
    variants=["separate", "kvcache", "kvpacked", "qkvpacked"],
    limits_with=LIMITS_WITH,
    accepts=lambda case: case.head_dim <= 256,
    empty_lse="undefined",
    packages=["flash-attn", "triton"],
    setup=_run_on_interpreter,
    kernel="flash-attn's Triton kernels on the CPU interpreter, not its CUDA kernels",
    hint="docs/backends.md has the three pip commands that install it without CUDA.",
    **SHARED,
)
