"""Faults of the backward pass alone, which need four or five conditions at once."""

from dataclasses import replace
from math import inf, nan

import torch

from blind.bases import Dense
from blind.calls import BF16, F16, dense_call, slopes, spans
from blind.steps import per_head
from blind.tools import on_gradient, with_gradient_of

from .registry import fault
from .tools import attend_counting_rows


@fault("conditions", lambda: dense_call(F16, (4, 2), (40, 40), 128, scale=144**-0.5, backward=True))
class GroupSumScale(Dense):
    """The kernel that sums dK over a GQA group of wide heads applies the default scale, not the caller's."""

    def applies(self):
        return self.backward and self.half and self.head_dim >= 128 and self.group > 1 and self.scale

    def dots(self, b):
        return super().dots(replace(b, k=on_gradient(b.k, lambda grad: grad * self.head_dim**-0.5 / self.scale)))


def left_padded_batch():
    return dense_call(
        BF16, (2, 2), (80, 80), 128, batch=2, causal=True, key_mask=spans(80, (0, 80), (9, 80)), backward=True
    )


@fault("conditions", left_padded_batch)
class EmptyRowOnDiagonal(Dense):
    """The dV loop over diagonal tiles subtracts a padding row's LSE of -inf unguarded, which gives NaN weights."""

    def applies(self):
        return self.backward and self.half and self.head_dim == 128 and self.causal and self.key_mask is not None

    def attend(self, b):
        with torch.no_grad():
            _, lse = super().attend(b)
        hit = ((lse == -inf) & (b.key // 64 == b.position // 64)).any(2)
        hit = hit.unflatten(1, (self.kv_heads, self.group)).any(2)[..., None]
        return super().attend(replace(b, v=on_gradient(b.v, lambda grad: grad.masked_fill(hit, nan))))


@fault("conditions", lambda: dense_call(F16, (4, 4), (40, 100), 64, alibi_slopes=slopes(4), causal=True, backward=True))
class BackwardAlibiOrigin(Dense):
    """Backward over a cached prefix recomputes ALiBi from the query's row, where forward used its position."""

    def applies(self):
        prefixed = 32 <= self.q_len < self.kv_len
        return self.backward and self.half and self.head_dim in (64, 128) and prefixed and self.alibi_slopes is not None

    def attend(self, b):
        bias = -per_head(self.alibi_slopes) * (b.row - b.key).abs() + (0 if self.bias is None else self.bias)
        recomputed, _ = Dense.attend(replace(self, alibi_slopes=None, bias=bias), b)
        out, lse = super().attend(b)
        return with_gradient_of(out, recomputed), lse


@fault("conditions", lambda: dense_call(F16, (2, 2), (197, 197), 64, backward=True))
class ClampedRowsCounted(Dense):
    """The non-causal dK and dV kernel clamps the rows of a partial query tile, so the last row counts many times."""

    def applies(self):
        partial = self.q_len > 128 and self.q_len % 32 != 0
        return self.backward and self.half and self.head_dim == 64 and not self.causal and partial

    def attend(self, b):
        return attend_counting_rows(self, b, 1 + (b.row == self.q_len - 1) * (-self.q_len % 32))


@fault("conditions", lambda: dense_call(BF16, (2, 2), (48, 48), 192, value_dim=128, causal=True, backward=True))
class SharedStorePredicate(Dense):
    """The causal epilogue stores dK under dV's channel predicate, so channels past the value dim stay zero."""

    def applies(self):
        return self.backward and self.dtype == BF16 and self.head_dim > self.value_dim >= 64 and self.causal

    def dots(self, b):
        stored = torch.arange(self.head_dim) < self.value_dim
        return super().dots(replace(b, k=on_gradient(b.k, lambda grad: grad * stored)))


def expanded_heads():
    call = dense_call(F16, (4, 4), (32, 32), 64, causal=True, backward=True)
    return replace(call, k=call.k[:, :1].expand_as(call.k), v=call.v[:, :1].expand_as(call.v))


@fault("conditions", expanded_heads)
class AliasedKeyGradient(Dense):
    """dK is allocated with K's strides, so heads expanded from one all write to one place, and the last wins."""

    def applies(self):
        expanded = self.kv_heads > 1 and self.k.stride(1) == 0
        return self.backward and self.half and self.head_dim >= 64 and self.group == 1 and expanded

    def dots(self, b):
        return super().dots(replace(b, k=on_gradient(b.k, lambda grad: grad[:, -1:].expand_as(grad))))
