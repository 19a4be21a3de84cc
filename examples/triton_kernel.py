"""A tutorial-style Triton kernel with the usual limits. Without a GPU it runs on Triton's interpreter.

pytest --backend triton_kernel:attention
"""

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import triton
import triton.language as tl

import attncheck

BLOCK = 128


@triton.jit
def forward(Q, K, V, Out, scale, length, DIM: tl.constexpr, BLOCK: tl.constexpr, CAUSAL: tl.constexpr):
    head = tl.program_id(1) * length * DIM
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    columns = tl.arange(0, DIM)[None, :]
    q = tl.load(Q + head + rows[:, None] * DIM + columns)
    peak = tl.full([BLOCK], float("-inf"), tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    out = tl.zeros([BLOCK, DIM], tl.float32)
    for start in range(0, length, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        scores = tl.dot(q, tl.trans(tl.load(K + head + keys[:, None] * DIM + columns))) * scale
        if CAUSAL:
            scores = tl.where(keys[None, :] <= rows[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, rescale = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        values = tl.load(V + head + keys[:, None] * DIM + columns)
        out = out * rescale[:, None] + tl.dot(weights.to(tl.float16), values)
        total, peak = total * rescale + tl.sum(weights, 1), new_peak
    tl.store(Out + head + rows[:, None] * DIM + columns, (out / total[:, None]).to(tl.float16))


def undeclared(q, k, v, *, scale, causal=False):
    """`attncheck discover triton_kernel:undeclared` prints the limits below from these asserts."""
    batch, heads, length, dim = q.shape
    assert q.dtype == torch.float16 and q.shape == k.shape == v.shape
    assert q.is_contiguous() and k.is_contiguous() and v.is_contiguous()
    assert length % BLOCK == 0 and dim in (16, 32, 64, 128)
    out = torch.empty_like(q)
    forward[(length // BLOCK, batch * heads)](q, k, v, out, scale, length, dim, BLOCK, causal)
    return out


attention = attncheck.backend(
    undeclared,
    dtypes=["float16"],
    head_dims=[16, 32, 64, 128],
    gqa=False,
    equal_lengths=True,
    equal_head_dims=True,
    length_multiple=BLOCK,
    contiguous=True,
    float32_scores=True,
)
