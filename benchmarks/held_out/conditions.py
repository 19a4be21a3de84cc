"""Forward faults on specialised paths, which need four or five conditions at once."""

from dataclasses import replace
from math import inf, log

import torch

from blind.bases import Dense
from blind.calls import BF16, F16, F32, dense_call, noise, slopes
from blind.steps import grouped_matmul, row_max
from blind.tools import round_down, tiled

from .registry import fault
from .tools import visible_without_causal


@fault(
    "conditions", lambda: dense_call(F16, (4, 2), (24, 24), 256, gain=12, softcap=30.0, bias=4 * noise(24, 24).half())
)
class BiasInsideCap(Dense):
    """The GQA kernel for the widest heads starts its accumulator from the bias, which so goes through the soft cap."""

    def applies(self):
        return self.half and self.head_dim > 128 and self.group > 1 and self.softcap and self.bias is not None

    def capped(self, b, scores):
        bias = self.bias.float().nan_to_num(neginf=0)
        return super().capped(b, scores + bias) - bias  # the caller adds the bias back


@fault("conditions", lambda: dense_call(F16, (2, 2), (128, 150), 128, causal=True))
class OneMaskingStep(Dense):
    """Only a query tile's last key tile gets the causal mask, though after a prefix the diagonal crosses two."""

    def applies(self):
        return self.half and self.head_dim == 128 and self.causal and 64 <= self.q_len < self.kv_len

    def visible(self, b):
        last_row = (round_down(b.row, 64) + 63).clamp(max=self.q_len - 1)
        last_tile = round_down(b.position - b.row + last_row, 64)
        return visible_without_causal(self, b) & ((b.key <= b.position) | (b.key < last_tile))


@fault("conditions", lambda: dense_call(F16, (8, 2), (1, 70), 64, gain=3, return_lse=True))
class SwappedLseAxes(Dense):
    """Decoding swaps a GQA group into the query axis, and swaps the output back but not the LSE."""

    def applies(self):
        swapped = self.half and self.q_len == 1 and self.group > 1 and self.kv_heads > 1
        return swapped and self.return_lse

    def result(self, out, lse):
        return super().result(out, lse.unflatten(1, (self.kv_heads, self.group)).transpose(1, 2).flatten(1, 2))


@fault("conditions", lambda: dense_call(BF16, (2, 2), (81, 81), 72, gain=2))
class HalfFragmentDropped(Dense):
    """The encoder kernel steps through channels 16 at a time, and skips the last 8 of a head dim such as 72."""

    def applies(self):
        uneven = self.head_dim > 64 and self.head_dim % 16 == 8
        return self.half and uneven and not self.causal and self.q_len >= 64

    def dots(self, b):
        return super().dots(replace(b, q=b.q[..., :-8], k=b.k[..., :-8]))


def position_bias():
    bias = slopes(8).view(1, 8, 1, 1) * torch.arange(400)
    return dense_call(BF16, (8, 8), (32, 400), 64, causal=True, bias=bias)


@fault("conditions", position_bias)
class NarrowedBias(Dense):
    """Causal bfloat16 prefill stages a float32 bias in a shared-memory tile of the inputs' dtype."""

    def applies(self):
        wide_bias = self.bias is not None and self.bias.dtype == F32
        return self.dtype == BF16 and wide_bias and self.head_dim >= 64 and self.causal and self.q_len > 16

    def prepare(self):
        self.bias = self.bias.to(BF16)


@fault("conditions", lambda: dense_call(BF16, (8, 1), (130, 130), 64, causal=True, sinks=torch.linspace(1, 6, 8)))
class SinkInWrongBase(Dense):
    """The grouped prefill kernel works in base 2, and feeds the sink to exp2 without the factor log2(e)."""

    def applies(self):
        return self.half and self.head_dim == 64 and self.group > 1 and self.q_len > 64 and self.sinks is not None

    def prepare(self):
        self.sinks = self.sinks * log(2)


@fault("conditions", lambda: dense_call(F16, (4, 2), (5, 100), 128, causal=True, window=(31, 0)))
class DraftWindowStart(Dense):
    """The kernel that verifies draft tokens starts loading keys at the last token's window, not the first's."""

    def applies(self):
        drafts = self.half and self.head_dim >= 128 and self.group > 1 and 1 < self.q_len <= 8
        return drafts and self.left is not None

    def within_left(self, b):
        return super().within_left(replace(b, position=b.position - b.row + self.q_len - 1))


@fault("conditions", lambda: dense_call(BF16, (8, 1), (1, 50), 192, value_dim=128))
class LatentValuesAssumed(Dense):
    """Decoding with one KV head and keys wider than values is taken for MLA, which reads V from K's first channels."""

    def applies(self):
        latent = self.kv_heads == 1 and self.group >= 8 and self.head_dim > self.value_dim >= 64
        return self.half and latent and self.q_len <= 2 and not self.backward

    def prepare(self):
        self.v = self.k[..., : self.value_dim]


def front_of_static_cache():
    call = dense_call(F16, (8, 2), (1, 64), 64)
    return replace(call, k=call.k[:, :, :40], v=call.v[:, :, :40])


@fault("conditions", front_of_static_cache)
class DerivedHeadStride(Dense):
    """Grouped decoding derives K's head stride from its length, which is wrong for the front of a longer buffer."""

    def applies(self):
        sliced = self.k.stride()[2:] == (self.head_dim, 1) and self.k.stride(1) > self.kv_len * self.head_dim
        return self.half and self.q_len == 1 and self.group > 1 and self.kv_heads > 1 and sliced

    def prepare(self):
        self.k = self.k.as_strided(self.k.shape, (self.k.stride(0), self.kv_len * self.head_dim, self.head_dim, 1))


@fault("conditions", lambda: dense_call(F16, (4, 2), (8, 200), 256, gain=2))
class UpperChannelsNotRescaled(Dense):
    """Inference with short queries shares a wide output between two warpgroups, and only the first rescales its sum."""

    def applies(self):
        return self.half and self.value_dim > 128 and self.q_len <= 16 and self.kv_len > 64 and not self.backward

    def attend(self, b):
        out, lse = super().attend(b)
        scores, middle = self.masked(b), self.value_dim // 2
        running = tiled(scores, 64, -inf).amax(-1).cummax(-1).values[..., b.key // 64]
        weights = (scores - running + row_max(scores) - lse).exp().masked_fill(scores == -inf, 0)
        return torch.cat([out[..., :middle], grouped_matmul(weights, b.v[..., middle:])], -1), lse
