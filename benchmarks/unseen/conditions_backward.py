"""Faults of the backward pass alone, which need four or five conditions at once."""

from dataclasses import replace
from math import inf, nan

import torch

from blind.bases import Dense
from blind.calls import BF16, F16, dense_call, ints
from blind.steps import grouped_matmul
from blind.tools import dots_with_partial_gradient, on_gradient, round_down, round_up, with_gradient_of

from .registry import fault


@fault("conditions", lambda: dense_call(F16, (2, 2), (200, 200), 128, causal=True, window=(63, 0), backward=True))
class UnmirroredWindow(Dense):
    """The dK kernel finds a key tile's range of queries without swapping the sides of an uneven window."""

    def applies(self):
        uneven = self.left is not None and self.right is not None and self.left != self.right
        return self.backward and self.half and self.head_dim == 128 and self.q_len > 128 and uneven

    def dots(self, b):
        ahead = b.position - b.row % 64 - round_down(b.key, 128)  # from the key tile's start to the query tile's
        return dots_with_partial_gradient(self, b, "k", (ahead + 63 >= -self.left) & (ahead - 127 <= self.right))


@fault("conditions", lambda: dense_call(BF16, (4, 2), (40, 40), 256, causal=True, backward=True))
class InterleavedGroupSum(Dense):
    """The widest heads write dV for each query head, and the host sums it as [group, KV head], not the reverse."""

    def applies(self):
        return self.backward and self.half and self.value_dim > 128 and self.group > 1 and self.kv_heads > 1

    def attend(self, b):
        v = with_gradient_of(b.v.repeat_interleave(self.group, 1), b.v.repeat(1, self.group, 1, 1))
        return super().attend(replace(b, v=v))


@fault(
    "conditions",
    lambda: dense_call(BF16, (4, 2), (80, 80), 128, causal=True, window=(31, 0), softcap=50.0, backward=True),
)
class CapSlopeAfterMask(Dense):
    """On a window's edge tile, backward takes 1 - tanh^2 from scores masked to -inf, and 0 times that is NaN."""

    def applies(self):
        return self.backward and self.half and self.head_dim >= 128 and self.softcap and self.left is not None

    def capped(self, b, scores):
        edge = b.position - min(self.left, self.kv_len)
        hidden = (b.key < edge) & (b.key >= round_down(edge, 64))
        return on_gradient(super().capped(b, scores), lambda grad: grad.masked_fill(hidden, nan))


@fault("conditions", lambda: dense_call(F16, (2, 2), (128, 77), 64, batch=2, kv_lens=ints([77, 20]), backward=True))
class UnusedValueGradient(Dense):
    """The cross-attention dV kernel masks its last tile by the padded length, so unused values get a gradient."""

    def applies(self):
        cross = not self.causal and self.q_len > self.kv_len
        return self.backward and self.half and self.head_dim == 64 and cross and self.kv_lens is not None

    def attend(self, b):
        out, lse = super().attend(b)
        with torch.no_grad():
            unused = (b.key >= b.length) & (b.key < round_up(b.length, 64)) & (lse > -inf)
            # The clamp keeps junk keys from overflowing into the forward result.
            weights = torch.where(unused, (self.scores(b) - lse).clamp(max=30).exp(), 0)
        leak = grouped_matmul(weights, b.v)
        return out + (leak - leak.detach()), lse
