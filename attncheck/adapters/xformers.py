"""xformers' memory_efficient_attention: as it dispatches, with each op forced, and on the CPU interpreter."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from attncheck.harness.data.layouts import UNIT_STRIDE_ALIGNED
from attncheck.kernels.contract import backend

Window = tuple[int, int] | None


def dense_bias(causal: bool, window: Window) -> Any:
    from xformers.ops.fmha import attn_bias as masks

    if window is None:
        return masks.LowerTriangularFromBottomRightMask() if causal else None
    if causal or window == (0, 0):
        return masks.LowerTriangularFromBottomRightLocalAttentionMask(window[0] + 1)
    return masks.LocalAttentionFromBottomRightMask(*window)


def packed_bias(queries: list[int], keys: list[int], causal: bool, window: Window, device: Any) -> Any:
    from xformers.ops.fmha import attn_bias as masks

    blocks = masks.BlockDiagonalMask.from_seqlens(queries, keys, device=device)
    if not causal and window is None:
        return blocks
    if not causal or any(q > k for q, k in zip(queries, keys, strict=True)):
        raise NotImplementedError("a packed window needs causal, and causal needs a key for every query")
    if window is None:
        return blocks.make_causal_from_bottomright()
    return blocks.make_local_attention_from_bottomright(window[0] + 1)


def cache_bias(
    queries: list[int], keys: list[int], room: int, causal: bool, window: Window, table: Any, device: Any
) -> Any:
    from xformers.ops.fmha import attn_bias as masks

    if window is not None:
        if table is not None:
            raise NotImplementedError("xformers has no paged mask with a window")
        if causal:
            local = masks.BlockDiagonalCausalLocalAttentionPaddedKeysMask
            return local.from_seqlens_local(queries, room, keys, window[0] + 1).to(device)
        return masks.BlockDiagonalLocalAttentionPaddedKeysMask.from_seqlens_local(queries, room, keys, *window).to(
            device
        )
    if table is not None:
        paged = (
            masks.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask if causal else masks.PagedBlockDiagonalPaddedKeysMask
        )
        return paged.from_seqlens(queries, keys, table, room, device=device)
    padded = masks.BlockDiagonalCausalWithOffsetPaddedKeysMask if causal else masks.BlockDiagonalPaddedKeysMask
    return padded.from_seqlens(queries, room, keys, device=device)


def gappy_bias(
    queries: list[int], starts: list[int], keys: list[int], causal: bool, window: Window, device: Any
) -> Any:
    from xformers.ops.fmha import attn_bias as masks

    if window is not None:
        raise NotImplementedError("xformers has no gappy mask with a window")
    gappy = masks.BlockDiagonalCausalWithOffsetGappyKeysMask if causal else masks.BlockDiagonalGappyKeysMask
    return gappy.from_seqlens(queries, starts, keys, device=device)


def xformers(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    bias: Tensor | None = None,
    window: Any = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    kv_lens: Tensor | None = None,
    kv_starts: Tensor | None = None,
    block_table: Tensor | None = None,
    variant: str = "dispatch",
) -> Any:
    from xformers.ops import fmha

    if return_lse and any(x is not None and x.requires_grad for x in (q, k, v, bias)):
        raise NotImplementedError("xformers returns an LSE only from its forward op, which has no backward")
    batch, q_len, heads, _ = q.shape
    room, kv_heads, queries = k.shape[1], k.shape[2], [q_len] * batch
    if window is not None:  # its masks have no open side
        window = tuple(q_len + room if side is None else side for side in window)
    if cu_seqlens_q is not None:
        queries = cu_seqlens_q.diff().tolist()
    if bias is not None:
        if causal or window or kv_lens is not None:
            raise NotImplementedError("xformers takes a tensor or a mask class, not both")
        attn_bias = bias.expand(batch, heads, q_len, room)
        if variant != "triton_splitk" and (attn_bias.stride(-1) != 1 or any(n % 8 for n in attn_bias.stride()[:-1])):
            # It asks callers to align the rows by slicing a longer tensor.
            attn_bias = torch.nn.functional.pad(attn_bias, (0, -room % 8)).contiguous()[..., :room]
    elif cu_seqlens is not None:
        starts = cu_seqlens if cu_seqlens_k is None else cu_seqlens_k
        queries, keys = cu_seqlens.diff().tolist(), starts.diff().tolist()
        if variant == "triton_splitk":
            attn_bias = gappy_bias(queries, starts.tolist(), keys, causal, window, q.device)
        else:
            attn_bias = packed_bias(queries, keys, causal, window, q.device)
    elif kv_lens is not None or (variant == "triton_splitk" and (causal or window)):
        keys = [room] * batch if kv_lens is None else kv_lens.tolist()
        if kv_starts is not None:
            firsts = [row * room + start for row, start in enumerate([*kv_starts.tolist(), 0])]
            keys = [end - start for end, start in zip(keys, kv_starts.tolist(), strict=True)]
            attn_bias = gappy_bias(queries, firsts, keys, causal, window, q.device)
        else:
            attn_bias = cache_bias(queries, keys, room, causal, window, block_table, q.device)
        q, k, v = (x.flatten(0, 1)[None] for x in (q, k, v))
    else:
        attn_bias = dense_bias(causal, window)
    if heads != kv_heads:
        q = q.unflatten(2, (kv_heads, -1))
        k, v = (x[:, :, :, None].expand(-1, -1, -1, heads // kv_heads, -1) for x in (k, v))
        if bias is not None:
            attn_bias = attn_bias.unflatten(1, (kv_heads, -1))

    module = None if variant == "dispatch" else getattr(fmha, variant)
    op = module and (module.FwOp, getattr(module, "BwOp", None))
    if module and any(x.requires_grad for x in (q, k, v)):  # xformers asks a forced op only about its forward pass
        for reason in module.BwOp.not_supported_reasons(fmha.Inputs(q, k, v, attn_bias, dropout_p, scale)):
            raise NotImplementedError(f"backward: {reason.partition(' (')[0]}")
    try:
        if not return_lse:
            return fmha.memory_efficient_attention(q, k, v, attn_bias, dropout_p, scale, op=op).reshape(
                batch, q_len, heads, -1
            )
        forward = fmha.memory_efficient_attention_forward_requires_grad
        out, lse = forward(q, k, v, attn_bias, dropout_p, scale, op=op and op[0])
    except ValueError as error:
        if "does not support inputs" not in str(error):
            raise
        reason = str(error).partition("is not supported because:")[2].strip()
        raise NotImplementedError(reason.partition(" (")[0].partition(": ")[0]) from None
    if len(lse) != len(q):
        raise NotImplementedError("this op pads the LSE of each packed sequence")
    lse = lse[..., : q.shape[1]].reshape(len(q), heads, -1, q_len).transpose(1, 2).reshape(batch, heads, q_len)
    return out.reshape(batch, q_len, heads, -1), lse


def _import_xformers() -> None:
    import xformers.ops

    if not hasattr(xformers.ops, "memory_efficient_attention"):
        raise ImportError("xformers 0.0.36 moved attention into the mslk package, whose PyPI release is empty")


def _import_for_gpu() -> None:
    _import_xformers()
    from xformers import _cpp_lib

    if error := _cpp_lib._cpp_library_load_exception:  # every op would then refuse every input
        raise ImportError(f"xformers cannot load its CUDA library, which must suit torch's CUDA: {error.__cause__}")


def _import_flash3() -> None:
    _import_for_gpu()
    from xformers.ops import fmha

    if not fmha.flash3.FwOp.is_available():
        raise ImportError("xformers finds no FlashAttention 3, which is built from flash-attn's hopper/ folder")


def _run_on_interpreter() -> None:
    import os

    # Without the second, a flash-attn that was built without CUDA breaks the import.
    os.environ.update(TRITON_INTERPRET="1", FLASH_ATTENTION_TRITON_AMD_ENABLE="TRUE")
    _import_xformers()
    from xformers.ops import fmha

    fmha.triton_splitk.FwOp.SUPPORTED_DEVICES.add("cpu")
    # With head dim 128 the op asks which GPU it is on, only to choose its launch options.
    torch.cuda.get_device_capability = lambda device=None: (8, 0)


SHARED = {
    "layout": "bshd",
    "packages": ["xformers"],
    "nan_safe_cache": True,
    "empty_lse": "undefined",
    "page_sizes": [256],
    "exclusive": [
        *(["backward", forward_only] for forward_only in ("return_lse", "gqa", "kv_lens")),
        *(["bias", mask_class] for mask_class in ("causal", "window", "kv_lens")),
        ["window", "block_table"],
        ["window", "kv_starts"],
    ],
}
ON_GPU = SHARED | {
    "device": "cuda",
    "setup": _import_for_gpu,
    "head_dims": range(8, 513, 8),
    "layouts": [*UNIT_STRIDE_ALIGNED, "misaligned"],  # it checks strides, but takes any address
    "hint": "On a GPU: pip install xformers==0.0.35. Without one, try --backend xformers-interpreted.",
}
HALF = {"dtypes": ["float16", "bfloat16"], "equal_head_dims": True, "head_dims": range(8, 257, 8)}
CAUSAL_WINDOW = {"only_with": {"window": "causal"}}
PACKED = {"queries_within_keys": True} | CAUSAL_WINDOW
# Without the flash-attn package, the flash op runs torch's copy of that kernel, which has no pages.
NO_PAGES = {} if find_spec("flash_attn") else {"cuda": {"without": ["block_table", "cu_seqlens_q"]}}
FLASH_LIMITS = NO_PAGES | {"cu_seqlens": PACKED, "kv_lens": CAUSAL_WINDOW}
SPLIT_K = {
    "variants": ["triton_splitk"],
    "head_dims": [16, 32, 64, 128, 256, 512],
    "backward": False,
    "without": ["dropout_p"],
    "page_sizes": [64, 128, 256],
    "limits_with": {
        "cu_seqlens": {"without": ["window"]},
        "causal": {"max_q_len": 16, "equal_queries": True},
        "window": {"max_q_len": 16},
    },
}

dispatched = backend(
    xformers,
    kernel="the op that xformers chooses",
    limits_with=FLASH_LIMITS | {"kv_lens": HALF | CAUSAL_WINDOW, "window": HALF},  # of which only flash has every form
    **ON_GPU,
)
cutlass = backend(
    xformers,
    variants=["cutlass"],
    kernel="xformers cutlass",
    without=["kv_starts", "block_table", "cu_seqlens_q"],
    only_with={"kv_lens": "causal", "window": "causal"},
    limits_with={
        "cu_seqlens": PACKED | {"without": ["return_lse"]},  # it pads the LSE of each sequence
        "kv_lens": {"without": ["return_lse", "window"]},
        "window": {"backward": False},
    },
    **ON_GPU,
)
flash = backend(
    xformers, variants=["flash"], kernel="xformers flash", without=["bias"], limits_with=FLASH_LIMITS, **ON_GPU | HALF
)
flash3 = backend(
    xformers,
    variants=["flash3"],
    kernel="xformers flash3",
    without=["bias", "dropout_p"],
    limits_with={"cu_seqlens": PACKED},
    **ON_GPU | HALF | {"setup": _import_flash3},
)
splitk = backend(xformers, kernel="xformers triton_splitk", **ON_GPU | HALF | SPLIT_K)
interpreted = backend(
    xformers,
    device="cpu",
    dtypes=["float16"],  # the interpreter computes bfloat16 wrongly
    equal_head_dims=True,
    layouts=[*UNIT_STRIDE_ALIGNED, "misaligned"],
    setup=_run_on_interpreter,
    kernel="xformers' Triton split-K kernel on the CPU interpreter, not its CUDA kernels",
    hint="Install it with: pip install --no-deps triton==3.7.1 xformers==0.0.35",
    **SHARED | SPLIT_K | {"packages": ["xformers", "triton"]},
)
