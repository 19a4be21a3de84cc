"""Calls `unified_attention` as vLLM's TRITON_ATTN backend does, and declares its limits."""

import torch

import attncheck

SEGMENTS, LEAST_2D_GRID = 16, 128  # as in vLLM's triton_attn.py

declared = attncheck.backend(
    layout="bshd",
    device="cpu",
    dtypes=["float32", "float16"],  # the interpreter computes bfloat16 wrongly
    head_dims=[32, 40, 64, 80, 96, 128, 192, 256],  # vLLM takes any from 32 up
    page_sizes=[16, 32, 48, 64, 256],  # and any multiple of 16
    # Those with a last stride of 1, but for "huge_stride": the interpreter ignores that strides are declared int64.
    layouts=[
        *("contiguous", "guarded", "transposed", "heads_first", "packed", "longer_buffer", "wider_buffer", "odd_rows"),
        *("more_heads", "misaligned", "overlapping", "broadcast_batch", "broadcast_heads", "broadcast_length"),
    ],
    backward=False,
    equal_head_dims=True,
    queries_within_keys=True,
    symmetric_window=True,  # it has one size, of which causal masking hides the right side
    freed_behind_window=True,
    scale_shapes=["head", "token"],
    only_with={"alibi_slopes": "causal", "chunk": "causal"},
    # A chunk takes the window's place. A prefix overrides both, and ALiBi is linear, so wrong for later keys.
    exclusive=[["window", "chunk", "prefix_lens"], ["alibi_slopes", "prefix_lens"]],
    variants=["auto", "2d"],  # vLLM's own choice for a small batch, and what it runs for a large one
    kernel="vLLM's unified Triton kernel on the CPU interpreter",
)


def around(kernel):
    @declared
    def attention(
        q,
        k,
        v,
        *,
        block_table,
        kv_lens,
        scale,
        cu_seqlens_q=None,
        causal=False,
        window=None,
        chunk=None,
        prefix_lens=None,
        softcap=None,
        alibi_slopes=None,
        sinks=None,
        k_scale=None,
        v_scale=None,
        variant="auto",
    ):
        if cu_seqlens_q is None:
            cu_seqlens_q = torch.arange(len(q) + 1, dtype=torch.int32) * q.shape[1]
        left = chunk - 1 if chunk else window[0] if window else -1
        tokens = q.flatten(0, 1)
        out = _unwritten(tokens.shape, q.dtype)
        kernel.unified_attention(
            tokens,
            k,
            v,
            out,
            cu_seqlens_q=cu_seqlens_q,
            max_seqlen_q=int(cu_seqlens_q.diff().max()),
            seqused_k=kv_lens,
            max_seqlen_k=int(kv_lens.max()),
            softmax_scale=float(scale),
            causal=causal,
            window_size=(left, 0 if causal else left),
            chunk_lookback=0 if chunk else -1,
            block_table=torch.nn.functional.pad(block_table, (0, 1)),  # it is read a whole tile at a time
            softcap=softcap or 0,
            alibi_slopes=alibi_slopes,
            sinks=sinks,
            mm_prefix_range=None if prefix_lens is None else _ranges(prefix_lens.minimum(kv_lens)),
            **_scales(kernel.KVQuantMode, k, k_scale, v_scale),
            **_scratch(tokens, LEAST_2D_GRID // k.shape[2] if variant == "auto" else 0),
        )
        return out.view(q.shape)

    return attention


def _unwritten(shape, dtype=torch.float32):
    """vLLM uses torch.empty. NaN keeps a verdict from depending on what the allocator left there."""
    return torch.full(shape, torch.nan, dtype=dtype)


def _ranges(prefix_lens):
    """One range for each sequence, with both ends included."""
    return torch.stack([torch.zeros_like(prefix_lens), (prefix_lens - 1).clamp(min=0)], 1)[:, None]


def _scales(modes, k, k_scale, v_scale):
    """vLLM has one scale for a whole float8 cache, or one for each token and head."""
    options = {"q_descale": None, "k_descale": None, "v_descale": None}
    if k_scale is None:
        return options
    if k.dtype != torch.int8 and k_scale.shape == (1,):
        return options | {"kv_quant_mode": modes.FP8_PER_TENSOR, "k_descale": k_scale, "v_descale": v_scale}
    k_scale, v_scale = (each[..., 0] if each.ndim == 4 else each.expand(k.shape[:3]) for each in (k_scale, v_scale))
    mode = modes.INT8_PER_TOKEN_HEAD if k.dtype == torch.int8 else modes.FP8_PER_TOKEN_HEAD
    return options | {"kv_quant_mode": mode, "k_scale_cache": k_scale, "v_scale_cache": v_scale}


def _scratch(tokens, threshold):
    """For the 3-D path, sized as vLLM does without speculative decoding."""
    _, heads, dim = tokens.shape
    shape = (threshold, heads, SEGMENTS)
    return {
        "seq_threshold_3D": threshold,
        "num_par_softmax_segments": SEGMENTS,
        "softmax_segm_output": _unwritten((*shape, 1 << (dim - 1).bit_length())),
        "softmax_segm_max": _unwritten(shape),
        "softmax_segm_expsum": _unwritten(shape),
    }
