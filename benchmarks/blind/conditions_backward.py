"""Faults of the backward pass alone, which need four or five conditions at once."""

from dataclasses import replace

import torch

from .bases import Dense, Packed
from .calls import BF16, F16, dense_call, noise, packed_call
from .registry import fault
from .steps import per_head
from .tools import dots_with_partial_gradient, on_gradient, round_down, round_up, with_gradient_of


@fault("conditions", lambda: dense_call(F16, (2, 1), (96, 96), 256, gain=6, causal=True, softcap=20.0, backward=True))
class DiagonalCapGradient(Dense):
    """For head dims over 128, the backward loop over diagonal tiles leaves out the soft cap's derivative."""

    def applies(self):
        return self.backward and self.half and self.head_dim > 128 and self.causal and self.softcap and self.q_len > 32

    def capped(self, b, scores):
        capped = super().capped(b, scores)
        return torch.where(b.key // 32 == b.position // 32, with_gradient_of(capped, scores), capped)


@fault(
    "conditions",
    lambda: dense_call(F16, (2, 2), (20, 77), 64, batch=2, bias=noise(1, 2, 20, 77).to(F16), backward=True),
)
class BiasRowStride(Dense):
    """Backward reads a bias that the batch shares as if its rows were padded to a multiple of 8."""

    def applies(self):
        if self.bias is None or self.bias.shape[-2:] != (self.q_len, self.kv_len):
            return False
        shared = self.batch > 1 and (self.bias.dim() < 4 or self.bias.shape[0] == 1)
        uneven = self.kv_len > 64 and self.kv_len % 8 != 0
        return self.backward and self.half and self.head_dim >= 64 and shared and uneven

    def attend(self, b):
        index = (b.row * round_up(self.kv_len, 8) + b.key) % (self.q_len * self.kv_len)
        out, lse = super().attend(b)
        recomputed, _ = Dense.attend(replace(self, bias=self.bias.flatten(-2)[..., index]), b)
        return with_gradient_of(out, recomputed), lse


@fault("conditions", lambda: dense_call(BF16, (7, 1), (40, 40), 128, causal=True, backward=True))
class GroupTailKeyGradient(Dense):
    """The sum of dK over a GQA group is unrolled by four, with no loop for the heads left over."""

    def applies(self):
        uneven = self.group > 4 and self.group % 4 != 0
        return self.backward and self.half and self.head_dim == 128 and self.causal and uneven

    def dots(self, b):
        summed = torch.arange(self.heads) % self.group < round_down(self.group, 4)
        return dots_with_partial_gradient(self, b, "k", per_head(summed))


@fault("conditions", lambda: dense_call(F16, (2, 2), (128, 128), 80, causal=True, backward=True))
class DeltaOfFirstChannels(Dense):
    """For head dims between 64 and 128, the causal backward sums dO * O over the first 64 channels only."""

    def applies(self):
        return self.backward and self.half and 64 < self.value_dim < 128 and self.causal and self.q_len >= 128

    def normalised(self, mixed, total):
        return torch.cat([mixed[..., :64] / total, mixed[..., 64:] / total.detach()], -1)


@fault(
    "conditions",
    lambda: dense_call(BF16, (4, 1), (48, 48), 64, causal=True, window=(15, 0), sinks=torch.ones(4), backward=True),
)
class SavedLseWithoutSink(Dense):
    """The windowed bfloat16 GQA kernel saves an LSE without the sink, so backward's weights are too large."""

    def applies(self):
        windowed = self.dtype == BF16 and self.head_dim == 64 and self.group > 1 and self.left is not None
        return self.backward and windowed and self.sinks is not None

    def attend(self, b):
        out, lse = super().attend(b)
        keys_share = -(per_head(self.sinks) - lse).detach().expm1()
        keys_share = torch.where(keys_share > 0, keys_share, 1)
        return on_gradient(out, lambda grad: grad / keys_share), lse


@fault("conditions", lambda: packed_call(BF16, (4, 2), [70, 9], [150, 9], 128, causal=True, backward=True))
class TopLeftKeyGradient(Packed):
    """The packed GQA dK kernel finds a key tile's first query tile as if the causal mask were top-left."""

    def applies(self):
        shaped = self.half and self.head_dim == 128 and self.group > 1 and self.q_len > 64
        return self.backward and shaped and self.causal and self.cu_seqlens_k is not None

    def dots(self, b):
        return dots_with_partial_gradient(self, b, "k", b.row // 64 >= b.key // 64)
