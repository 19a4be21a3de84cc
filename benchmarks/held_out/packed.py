"""Faults in packed batches."""

from dataclasses import replace

import torch

from blind.bases import Packed
from blind.calls import F16, packed_call
from blind.steps import Block
from blind.tools import on_gradient, round_down, round_up

from .registry import fault


@fault("serving", lambda: packed_call(F16, (2, 2), [21, 70], None, 64))
class AlignedKeyStart(Packed):
    """The unmasked kernel rounds a long sequence's first key down to a multiple of 8, into the sequence before."""

    def applies(self):
        return self.half and not self.causal and self.left is None and self.right is None

    def attend(self, b):
        if b.length < 64:
            return super().attend(b)
        start = sum(self.k_lens[: b.sequence])
        keys = slice(round_down(start, 8), start + b.length)
        return super().attend(Block.of(b.q, self.k[:, :, keys], self.v[:, :, keys], sequence=b.sequence))


@fault("serving", lambda: packed_call(F16, (2, 1), [100, 4], [100, 150], 32, causal=True))
class DiagonalOfLongest(Packed):
    """The causal key loop ends at the diagonal of the batch's longest lengths, too early for a short continuation."""

    def applies(self):
        return self.causal and self.cu_seqlens_k is not None and self.batch > 1

    def visible(self, b):
        end = round_down(b.row, 64) + 64 + max(self.kv_len - self.q_len, 0)
        return super().visible(b) & (b.key < round_up(end, 64))


@fault("serving", lambda: packed_call(F16, (2, 1), [40, 1, 23], None, 32, causal=True, backward=True))
class SingleTokenSkipped(Packed):
    """Backward returns early for a sequence of one token, which is right for dQ and dK but leaves dV at zero."""

    def applies(self):
        return self.backward and self.cu_seqlens_k is None and self.q_len > 1

    def attend(self, b):
        return super().attend(replace(b, v=on_gradient(b.v, torch.zeros_like)) if b.length == 1 else b)
