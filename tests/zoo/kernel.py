"""A correct kernel for the whole dense contract, in steps small enough to break one at a time."""

from dataclasses import dataclass, replace
from functools import cached_property, reduce
from math import inf
from operator import and_

import torch
from torch import Tensor

from .tensors import with_gradient_of


@dataclass
class Call:
    """One call's arguments, and the sizes that follow from them."""

    q: Tensor
    k: Tensor
    v: Tensor
    causal: bool = False
    scale: float | None = None
    mask: Tensor | None = None
    bias: Tensor | None = None
    kv_lens: Tensor | None = None
    key_mask: Tensor | None = None
    window: tuple[int | None, int | None] | None = None
    softcap: float | None = None
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    dropout_p: float = 0.0

    def __post_init__(self):
        self.batch, self.heads, self.q_len, self.head_dim = self.q.shape
        _, self.kv_heads, self.kv_len, self.v_dim = self.v.shape
        self.group = self.heads // self.kv_heads
        self.dtype = self.q.dtype
        self.score_shape = (self.batch, self.heads, self.q_len, self.kv_len)

    def arange(self, n):
        return torch.arange(n, device=self.q.device)

    @cached_property
    def i(self):
        """Query indices, as a column."""
        return self.arange(self.q_len)[:, None]

    @cached_property
    def j(self):
        """Key indices, as a row."""
        return self.arange(self.kv_len)

    @cached_property
    def noise(self):
        """Dropout's random numbers, drawn once so that both passes can share them."""
        return torch.rand(self.score_shape, device=self.q.device)


def row_max(s):
    if s.shape[-1] == 0:
        return s.new_full((*s.shape[:-1], 1), -inf)
    return s.detach().amax(-1, keepdim=True)


def zero_if_empty(top):
    """A shift that is safe to subtract: -inf minus -inf would be NaN."""
    return top.masked_fill(top == -inf, 0)


def normalise(weights, total, shift):
    """Divide by the row sums and take the LSE, with no NaN in either pass where a sum is 0."""
    empty = total == 0
    total = total.masked_fill(empty, 1)
    return weights / total, (shift + total.log()).masked_fill(empty, -inf)


class Kernel:
    """Steps take the Call as `c`; scores `s` and weights `p` are [B,Hq,Lq,Lk], and `lse` is [B,Hq,Lq,1]."""

    precision = torch.float32

    def __call__(
        self, q, k, v, *, causal=False, scale=None, mask=None, bias=None, kv_lens=None, key_mask=None,
        window=None, softcap=None, alibi_slopes=None, sinks=None, dropout_p=0.0, return_lse=False,
    ):  # fmt: skip
        c = Call(
            q, k, v, causal, scale, mask, bias, kv_lens, key_mask, window, softcap, alibi_slopes, sinks,
            dropout_p,
        )  # fmt: skip
        self.prepare(c)
        out, lse = self.run(c)
        out = self.store(c, out)
        return (out, self.store_lse(c, lse.detach().squeeze(-1).float())) if return_lse else out

    def prepare(self, c):
        """A place to tamper with the arguments."""

    def run(self, c):
        return self.attend(c, self.hide(c, self.scores(c)), self.values(c))

    def store(self, c, out):
        return out.to(c.dtype)

    def store_lse(self, c, lse):
        return lse

    # Loading

    def kv_head(self, c):
        return c.arange(c.heads) // c.group

    def for_each_query_head(self, c, x):
        return x.to(self.precision).index_select(1, self.kv_head(c))

    def queries(self, c):
        return c.q.to(self.precision)

    def keys(self, c):
        return self.for_each_query_head(c, c.k)

    def values(self, c):
        return self.for_each_query_head(c, c.v)

    # Scores

    def scores(self, c):
        s = self.logits(c, self.queries(c), self.keys(c))
        if c.softcap is not None:
            s = self.cap(c, s)
        if c.bias is not None:
            s = self.add_bias(c, s)
        if c.alibi_slopes is not None:
            s = s - c.alibi_slopes[:, None, None] * self.distance(c).to(self.precision)
        return s

    def scale(self, c):
        return c.head_dim**-0.5 if c.scale is None else c.scale

    def logits(self, c, q, k):
        return (q @ k.mT) * self.scale(c)

    def cap(self, c, s):
        return c.softcap * torch.tanh(s / c.softcap)

    def add_bias(self, c, s):
        return s + c.bias.to(self.precision)

    def distance(self, c):
        return (self.position(c) - c.j).abs()

    # Visibility

    def length(self, c):
        return c.kv_len if c.kv_lens is None else c.kv_lens[:, None, None, None]

    def position(self, c):
        return c.i + (self.length(c) - c.q_len)

    def in_cache(self, c):
        return c.j < self.length(c)

    def in_past(self, c):
        return c.j <= self.position(c)

    def in_window(self, c, left, right):
        ahead = c.j - self.position(c)
        if left is None:
            return torch.ones_like(ahead, dtype=torch.bool) if right is None else ahead <= right
        return ahead >= -left if right is None else (ahead >= -left) & (ahead <= right)

    def rules(self, c):
        """Boolean tensors that broadcast to the scores; a key is visible where all are True."""
        if c.kv_lens is not None:
            yield self.in_cache(c)
        if c.key_mask is not None:
            yield c.key_mask[:, None, None, :]
        if c.causal:
            yield self.in_past(c)
        if c.window is not None:
            yield self.in_window(c, *c.window)
        if c.mask is not None:
            yield c.mask

    def hide(self, c, s, fill=-inf):
        rules = list(self.rules(c))
        return torch.where(reduce(and_, rules), s, fill) if rules else s

    # Weights and output

    def attend(self, c, s, v):
        p, lse = self.softmax(c, s)
        if c.dropout_p:
            p = self.dropout(c, p)
        return self.mix(c, p, v), lse

    def sink(self, c):
        return None if c.sinks is None else c.sinks.to(self.precision)[:, None, None]

    def shift(self, c, top):
        return zero_if_empty(top)

    def total(self, c, weights):
        return weights.sum(-1, keepdim=True)

    def softmax(self, c, s):
        sink, top = self.sink(c), row_max(s)
        shift = self.shift(c, top if sink is None else torch.maximum(top, sink.detach()))
        weights = (s - shift).exp()
        total = self.total(c, weights)
        return normalise(weights, total if sink is None else total + (sink - shift).exp(), shift)

    def kept(self, c):
        return c.noise >= c.dropout_p

    def dropout(self, c, p):
        return p * self.kept(c) * (1 / (1 - c.dropout_p) if c.dropout_p < 1 else 0)

    def mix(self, c, p, v):
        return p @ v


class BackwardOnly(Kernel):
    """Steps overridden in a subclass, `prepare` aside, spoil the gradients and leave the output right."""

    def prepare_backward(self, c):
        """A place to tamper with the arguments that the backward pass sees."""

    def run(self, c):
        with torch.no_grad():
            out, lse = Kernel().run(c)
        if not any(x is not None and x.requires_grad for x in (c.q, c.k, c.v, c.bias, c.sinks)):
            return out, lse
        saved = replace(c)
        if c.dropout_p:
            saved.noise = c.noise
        self.prepare_backward(saved)
        return with_gradient_of(out, super().run(saved)[0]), lse
