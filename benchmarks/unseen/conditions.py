"""Forward faults on specialised paths, which need four or five conditions at once."""

from dataclasses import replace
from math import inf, nan

import torch
import torch.nn.functional as F

from blind.bases import Dense
from blind.calls import BF16, F16, dense_call, noise, slopes, spans
from blind.other import tokens_first
from blind.steps import row_max

from .registry import fault


@fault("conditions", lambda: dense_call(F16, (8, 8), (48, 48), 80, causal=True, scale=1 / 80, alibi_slopes=slopes(8)))
class SlopeOverDefaultScale(Dense):
    """Causal prefill adds ALiBi before scaling, and divides the slope by the default scale, not the caller's."""

    def applies(self):
        prefill = self.half and self.causal and self.q_len > 16
        return prefill and self.alibi_slopes is not None and self.scale

    def prepare(self):
        self.alibi_slopes = self.alibi_slopes * self.scale * self.head_dim**0.5


@fault("conditions", lambda: dense_call(BF16, (10, 2), (1, 128), 128, causal=True, chunk=64))
class ChunkOfNextToken(Dense):
    """Grouped decoding finds the chunk from the length, not the position, so a chunk's last token sees no key."""

    def applies(self):
        return self.half and self.head_dim == 128 and self.group > 1 and self.q_len == 1 and self.chunk is not None

    def within_chunk(self, b):
        return b.key // self.chunk == b.length // self.chunk


@fault("conditions", lambda: dense_call(F16, (8, 2), (1, 100), 128, causal=True, window=(31, 0)))
class GroupRowsAsPositions(Dense):
    """Decoding swaps a GQA group into the query axis despite a window, so each head's window starts elsewhere."""

    def applies(self):
        return self.half and self.head_dim >= 64 and self.group >= 4 and self.q_len == 1 and self.left is not None

    def within_left(self, b):
        row = torch.arange(self.heads).view(1, -1, 1, 1) % self.group
        return super().within_left(replace(b, position=b.length - self.group + row))


def projected_heads():
    call = dense_call(F16, (4, 4), (70, 70), 96, causal=True)
    return replace(call, q=tokens_first(call.q), k=tokens_first(call.k), v=tokens_first(call.v))


@fault("conditions", projected_heads)
class NeighbourHeadChannels(Dense):
    """Prefill copies adjacent heads as one axis, so the padding up to 128 channels holds the next head's q and k."""

    def applies(self):
        adjacent = self.kv_heads > 1 and all(
            x.stride(1) == self.head_dim and x.stride(3) == 1 for x in (self.q, self.k)
        )
        return self.half and 64 < self.head_dim < 128 and self.q_len >= 64 and adjacent

    def dots(self, b):
        # Past the last head, the copy fills with zeros.
        q, k = (F.pad(x.detach()[:, 1:, :, : 128 - self.head_dim], (0, 0, 0, 0, 0, 1)) for x in (b.q, b.k))
        return super().dots(b) + super().dots(replace(b, q=q, k=k))


@fault("conditions", lambda: dense_call(BF16, (4, 2), (48, 48), 256, window=(15, 0)))
class ZeroLookaheadUnset(Dense):
    """Prefill for the widest heads tests the window's right side with > 0, so without `causal` a 0 is unbounded."""

    def applies(self):
        return self.half and self.head_dim > 128 and self.q_len > 16 and self.right == 0 and not self.causal

    def prepare(self):
        self.right = None


@fault("conditions", lambda: dense_call(F16, (2, 2), (80, 80), 64, batch=2, key_mask=spans(80, (0, 80), (30, 80))))
class PaddingAsLength(Dense):
    """The encoder kernel takes lengths, which the host counts from the key mask as if padding were on the right."""

    def applies(self):
        encoder = not self.causal and self.q_len == self.kv_len >= 64
        return self.half and self.head_dim in (64, 128) and encoder and self.key_mask is not None

    def prepare(self):
        self.key_mask = torch.arange(self.kv_len) < self.key_mask.sum(-1, keepdim=True)


def additive_window():
    behind = torch.arange(160)[:, None] - torch.arange(160)
    bias = torch.where((behind >= 0) & (behind < 32), 0, -inf).to(BF16)
    return dense_call(BF16, (2, 2), (160, 160), 128, bias=bias)


@fault("conditions", additive_window)
class UnguardedBiasTile(Dense):
    """The guard for a maximum of -inf is compiled in only with masks, so a first tile that a bias hides gives NaN."""

    def applies(self):
        masks = self.causal or any(x is not None for x in (self.window, self.chunk, self.mask, self.key_mask))
        biased = self.bias is not None and not masks and self.sinks is None
        return self.dtype == BF16 and self.head_dim >= 64 and self.kv_len > 64 and biased

    def peak(self, scores):
        return super().peak(scores).masked_fill(row_max(scores[..., :64]) == -inf, nan)


def relative_position_bias():
    bias = noise(48, 48, 4).to(BF16).permute(2, 0, 1)[None]  # as an embedding lookup leaves it
    return dense_call(BF16, (4, 4), (48, 48), 64, bias=bias)


@fault("conditions", relative_position_bias)
class BiasWithoutKeyStride(Dense):
    """The non-causal kernel takes no stride for a bias's key axis, which misreads one whose heads are innermost."""

    def applies(self):
        strided = self.bias is not None and self.bias.dim() > 1 and self.bias.stride(-1) > 1
        return self.half and self.head_dim == 64 and not self.causal and self.q_len > 16 and strided

    def prepare(self):
        self.bias = self.bias.as_strided(self.bias.shape, (*self.bias.stride()[:-1], 1))
