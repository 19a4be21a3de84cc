"""Faults that need production sizes: many heads, long sequences, large batches, wide windows."""

from dataclasses import replace
from math import inf

import torch

from blind.bases import Cache, Dense, Packed
from blind.calls import BF16, F16, cache_call, dense_call, packed_call
from blind.production import PROCESSORS
from blind.steps import grouped_matmul
from blind.tools import ceil_div, on_gradient, round_down

from .registry import fault

PARTIAL_RESULTS = 4096  # the room in the split-KV workspace
ACCUMULATOR_FLOATS = 2**22  # a workspace of 16 MiB


@fault("production", lambda: packed_call(F16, (2, 1), [3 + s % 9 for s in range(300)], None, 32, causal=True))
class UnrolledSequenceSearch(Packed):
    """A tile's binary search for its sequence is unrolled to 8 steps, so past 256 sequences some miss and exit."""

    def applies(self):
        return self.batch > 2**8

    def visible(self, b):
        low, high = 0, self.batch
        for _ in range(8):
            middle = (low + high) // 2
            low, high = (middle, high) if middle <= b.sequence else (low, middle)
        return super().visible(b) & (low == b.sequence)


@fault("production", lambda: cache_call(F16, (32, 2), 1, [1600 - 20 * s for s in range(48)], 32, page_size=16))
class SplitsCutToWorkspace(Cache):
    """When the partial results would overflow the workspace, decoding runs fewer splits but does not lengthen them."""

    def applies(self):
        self.splits = max(PARTIAL_RESULTS // (self.batch * self.heads), 1)
        return self.q_len == 1 and 1 < self.splits < ceil_div(self.kv_len, 512)

    def visible(self, b):
        return super().visible(b) & (b.key < self.splits * 512)


@fault("production", lambda: cache_call(F16, (4, 1), [64, 1], [6100, 90], 64, page_size=16, gain=3, causal=True))
class CarriedMaximumAsLse(Cache):
    """Prefill merges a long context 2048 keys at a time, and carries the larger LSE forward, not the merged one."""

    def applies(self):
        return self.q_len > 16 and self.kv_len > 2 * 2048 and self.sinks is None

    def piece(self, b, start):
        keys = slice(start, start + 2048)
        return super().attend(replace(b, k=b.k[:, :, keys], v=b.v[:, :, keys], key=b.key[keys]))

    def attend(self, b):
        if len(b.row) <= 16:
            return super().attend(b)
        out, lse = self.piece(b, 0)
        carried = lse
        for start in range(2048, b.length, 2048):
            part, part_lse = self.piece(b, start)
            out = out.lerp(part, (part_lse - carried).sigmoid().nan_to_num(nan=0))
            lse, carried = torch.logaddexp(carried, part_lse), torch.maximum(carried, part_lse)
        return out, lse


@fault("production", lambda: dense_call(F16, (8, 8), (1024, 77), 40, batch=4))
class ResidentKeysOfOtherRow(Dense):
    """A persistent CTA keeps a single key tile loaded while the KV head is unchanged, even across batch rows."""

    def applies(self):
        self.tiles = ceil_div(self.q_len, 128)
        waves = self.batch > 1 and self.batch * self.heads * self.tiles > PROCESSORS
        return waves and self.q_len > 128 and 0 < self.kv_len <= 128 and not self.backward

    def dots(self, b):
        tile = torch.arange(self.batch * self.heads * self.tiles)
        row, head = tile // (self.heads * self.tiles), tile // self.tiles % self.heads // self.group
        for wave in tile.split(PROCESSORS)[1:]:
            before = wave - PROCESSORS
            row[wave] = torch.where(head[wave] == head[before], row[before], row[wave])
        row, head = (x.view(self.batch, self.heads, self.tiles) for x in (row, head))
        return torch.cat([q @ b.k[row[..., t], head[..., t]].mT for t, q in enumerate(b.q.split(128, 2))], 2)


def values_with_a_mean():
    call = dense_call(F16, (4, 1), (1, 20000), 64)
    return replace(call, v=call.v + 1)


@fault("production", values_with_a_mean)
class NormalisedWeightsFlushed(Dense):
    """The two-pass kernel for long decodes normalises weights before a float16 cast that flushes the subnormal ones."""

    def applies(self):
        return self.dtype == F16 and self.q_len <= 4 and self.kv_len > 8192 and not self.backward

    def attend(self, b):
        _, lse = super().attend(b)
        weights = (self.masked(b) - lse.masked_fill(lse == -inf, 0)).exp()
        return grouped_matmul(weights.masked_fill(weights < torch.finfo(F16).smallest_normal, 0), b.v), lse


@fault("production", lambda: dense_call(BF16, (24, 8), (1536, 64), 128, backward=True))
class DirtyQueryAccumulator(Dense):
    """Backward runs as many heads at once as fit the dQ workspace, and clears it only before the first launch."""

    def applies(self):
        return self.backward and self.batch * self.heads > 1 and self.q.numel() > ACCUMULATOR_FLOATS

    def dots(self, b):
        def accumulated(grad):
            launches = list(grad.flatten(0, 1).split(max(ACCUMULATOR_FLOATS // (self.q_len * self.head_dim), 1)))
            for i in range(1, len(launches)):
                launches[i] = launches[i] + launches[i - 1][: len(launches[i])]
            return torch.cat(launches).view(grad.shape)

        return super().dots(replace(b, q=on_gradient(b.q, accumulated)))


@fault("production", lambda: cache_call(F16, (4, 1), 1, [60000], 32, page_size=16, gain=3, window=(32768, 0)))
class WindowInSixteenBits(Cache):
    """The launch packs a window's sides into 16 bits each, so a left side of 32768 turns negative, or unbounded."""

    def applies(self):
        return self.left is not None and 2**15 <= self.left < self.kv_len

    def prepare(self):
        self.left = None if self.left & 2**15 else self.left % 2**16


@fault("production", lambda: cache_call(F16, (2, 1), 1, [10 + 7 * s % 40 for s in range(600)], 16, page_size=16))
class PageScanWithoutCarry(Cache):
    """Decoding flattens the block table by a scan of 512 sequences a block, which carries no sum to the next block."""

    def applies(self):
        return self.paged and self.q_len == 1 and self.batch > 512 and not self.appended

    def prepare(self):
        counts = ceil_div(self.kv_lens.long(), self.page_size)
        self.pages = self.block_table[torch.arange(self.block_table.shape[1]) < counts[:, None]].long()
        starts = counts.cumsum(0) - counts
        self.starts = starts - starts[round_down(torch.arange(self.batch), 512)]

    def address(self, s, slots):
        return self.pages[self.starts[s] + slots // self.page_size], slots % self.page_size
