"""Correct attention in float32, cut into steps so that a fault can replace just one."""

from dataclasses import dataclass
from math import inf

import torch
from torch import Tensor

UNBOUNDED = 2**40


@dataclass
class Block:
    """The work done in one go: a whole dense batch, or one sequence of a packed or cached one."""

    q: Tensor  # float32 [B,Hq,Lq,Dk]
    k: Tensor  # float32 [B,Hkv,Lk,Dk]
    v: Tensor  # float32 [B,Hkv,Lk,Dv]
    row: Tensor  # [Lq,1]
    key: Tensor  # [Lk]
    position: Tensor  # broadcasts to [B,Hq,Lq,1]
    length: Tensor | int  # the keys in use; broadcasts like position
    sequence: int

    @classmethod
    def of(cls, q, k, v, length=None, sequence=0):
        row, key = torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])
        length = len(key) if length is None else length
        return cls(q.float(), k.float(), v.float(), row, key, row + (length - len(row)), length, sequence)


def per_head(values):
    """Shapes one value for each head to broadcast over [B,H,L,D]."""
    return values.float().reshape(1, -1, 1, 1)


def grouped_matmul(a, b):
    """[B,Hq,M,N] @ [B,Hkv,N,P], without copying b for each query head."""
    batch, heads, rows, inner = a.shape
    folded = a.reshape(batch, b.shape[1], heads // b.shape[1] * rows, inner)
    return (folded @ b).reshape(batch, heads, rows, b.shape[3])


def row_max(scores):
    if scores.shape[-1] == 0:
        return scores.new_full((*scores.shape[:-1], 1), -inf)
    return scores.detach().amax(-1, keepdim=True)


@dataclass
class Attention:
    """One call. Subclasses add `run`, and set `batch`, `q_len` and `kv_len` (the longest, where they vary)."""

    q: Tensor
    k: Tensor
    v: Tensor
    causal: bool = False
    scale: float | None = None
    mask: Tensor | None = None
    bias: Tensor | None = None
    kv_lens: Tensor | None = None
    key_mask: Tensor | None = None
    window: tuple | None = None
    chunk: int | None = None
    softcap: float | None = None
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    return_lse: bool = False

    def __post_init__(self):
        self.dtype = self.q.dtype
        self.half = self.dtype in (torch.float16, torch.bfloat16)
        self.heads, self.kv_heads = self.q.shape[1], self.k.shape[1]
        self.group = self.heads // self.kv_heads
        self.head_dim, self.value_dim = self.q.shape[3], self.v.shape[3]
        self.left, self.right = self.window or (None, None)
        self.backward = torch.is_grad_enabled() and any(x.requires_grad for x in (self.q, self.k, self.v))

    def applies(self):
        """Whether the call is dispatched to this class. If not, it goes to the correct kernel."""
        return True

    def prepare(self):
        """Host-side work on the arguments, before the launch. Must not write to the caller's tensors."""

    def dots(self, b):
        return grouped_matmul(b.q, b.k.transpose(2, 3))

    def scaled(self, b):
        return self.dots(b) * (self.head_dim**-0.5 if self.scale is None else self.scale)

    def capped(self, b, scores):
        return self.softcap * torch.tanh(scores / self.softcap)

    def distance(self, b):
        return (b.position.float() - b.key.float()).abs_()

    def scores(self, b):
        scores = self.scaled(b)
        if self.softcap:
            scores = self.capped(b, scores)
        if self.bias is not None:
            scores = scores + self.bias.float()
        if self.alibi_slopes is not None:
            scores = torch.addcmul(scores, per_head(self.alibi_slopes), self.distance(b), value=-1)
        return scores

    def within_left(self, b):
        return b.key >= b.position - min(self.left, UNBOUNDED)

    def within_right(self, b):
        return b.key <= b.position + min(self.right, UNBOUNDED)

    def within_chunk(self, b):
        return b.key // self.chunk == b.position // self.chunk

    def visible(self, b):
        visible = b.key < b.length
        if self.key_mask is not None:
            visible = visible & self.key_mask[:, None, None, :]
        if self.causal:
            visible = visible & (b.key <= b.position)
        if self.left is not None:
            visible = visible & self.within_left(b)
        if self.right is not None:
            visible = visible & self.within_right(b)
        if self.chunk is not None:
            visible = visible & self.within_chunk(b)
        if self.mask is not None:
            visible = visible & self.mask
        return visible

    def masked(self, b):
        return torch.where(self.visible(b), self.scores(b), -inf)

    def peak(self, scores):
        """What is taken from each row's scores before the exponential."""
        peak = row_max(scores)
        if self.sinks is not None:
            peak = torch.maximum(peak, per_head(self.sinks.detach()))
        return peak.masked_fill(peak == -inf, 0)

    def weights(self, scores, peak):
        return (scores - peak).exp_()

    def total(self, b, weights):
        """The keys' share of the softmax denominator."""
        return weights.sum(-1, keepdim=True)

    def normalised(self, mixed, total):
        return mixed / total

    def attend(self, b):
        """The output [B,Hq,Lq,Dv] and the LSE [B,Hq,Lq,1], both in float32."""
        scores = self.masked(b)
        peak = self.peak(scores)
        weights = self.weights(scores, peak)
        total = self.total(b, weights)
        if self.sinks is not None:
            total = total + (per_head(self.sinks) - peak).exp()
        empty = total == 0
        total = total.masked_fill(empty, 1)
        out = self.normalised(grouped_matmul(weights, b.v), total)
        return out, (peak + total.log()).masked_fill(empty, -inf)

    def result(self, out, lse):
        out = out.to(self.dtype)
        return (out, lse.squeeze(-1)) if self.return_lse else out
