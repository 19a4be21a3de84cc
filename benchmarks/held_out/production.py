"""Faults that need production sizes: many heads, long sequences, large batches, wide windows."""

from dataclasses import replace
from math import log

import torch

from blind.bases import Cache, Dense
from blind.calls import F16, cache_call, dense_call, noise
from blind.production import PROCESSORS
from blind.tools import ceil_div, dots_with_partial_gradient, round_down, round_up

from .registry import fault
from .tools import attend_counting_rows

GRID_LIMIT = 65535  # of a CUDA grid's y and z axes
EXACT_IN_FLOAT32 = 2**24


@fault("production", lambda: dense_call(F16, (71, 1), (1, 100), 64))
class GroupOverOneTile(Dense):
    """Decoding puts a GQA group in the rows of one 64-row tile, and a larger group's later tiles reload the first."""

    def applies(self):
        return self.q_len == 1 and self.group > 64

    def dots(self, b):
        head = torch.arange(self.heads)
        return super().dots(replace(b, q=b.q[:, round_down(head, self.group) + head % self.group % 64]))


@fault("production", lambda: dense_call(F16, (64, 4), (1, 16), 16, batch=1100))
class ClampedGrid(Dense):
    """Batch times heads is clamped to the grid's limit, and the kernel has no loop for what lies beyond."""

    def applies(self):
        return self.batch * self.heads > GRID_LIMIT

    def visible(self, b):
        program = torch.arange(self.batch * self.heads).view(self.batch, self.heads, 1, 1)
        return super().visible(b) & (program < GRID_LIMIT)


@fault("production", lambda: dense_call(F16, (4, 1), (1, 9000), 64))
class OverlappingSplits(Dense):
    """Past 16 splits of 512 keys the splits grow instead, and each one's start is rounded down into the one before."""

    def applies(self):
        return self.q_len <= 4 and self.kv_len > 16 * 512

    def scores(self, b):
        size = ceil_div(self.kv_len, 16)
        next_start = round_down(b.key, size) + size
        twice = (next_start < self.kv_len) & (b.key >= round_down(next_start, 64))
        return super().scores(b) + twice * log(2)


@fault("production", lambda: dense_call(F16, (1, 1), (4200, 4200), 16, mask=noise(4200, 4200) > 0))
class FloatMaskOffset(Dense):
    """A true division turns the offset into the mask to float32, which skips odd entries of a very large mask."""

    def applies(self):
        return self.mask is not None and self.mask.numel() > EXACT_IN_FLOAT32

    def prepare(self):
        flat = self.mask.flatten()
        rounded = torch.arange(EXACT_IN_FLOAT32, len(flat)).float().long().clamp(max=len(flat) - 1)
        self.mask = torch.cat([flat[:EXACT_IN_FLOAT32], flat[rounded]]).view(self.mask.shape)


@fault("production", lambda: dense_call(F16, (2, 2), (6144, 77), 40, backward=True))
class TreeOfQuerySlices(Dense):
    """Long cross-attention sums dK and dV over slices of 1024 queries in a tree that needs a power of two of them."""

    def applies(self):
        return self.backward and self.q_len > 2 * 1024 and self.kv_len <= 512

    def attend(self, b):
        summed = 2 ** (ceil_div(self.q_len, 1024).bit_length() - 1)
        return attend_counting_rows(self, b, (b.row // 1024 < summed).float())


@fault("production", lambda: dense_call(F16, (1, 1), (2150, 2150), 32, causal=True, backward=True))
class MiddleTileTwice(Dense):
    """Long causal backward pairs key tiles from both ends for balance, and an odd middle one adds to dQ twice."""

    def applies(self):
        self.tiles = ceil_div(self.kv_len, 128)
        return self.backward and self.causal and self.q_len >= 2048 and self.tiles % 2 == 1

    def dots(self, b):
        return dots_with_partial_gradient(self, b, "q", 1 + (b.key // 128 == self.tiles // 2))


@fault("production", lambda: cache_call(F16, (4, 1), 1, [4800], 32, page_size=48))
class ReciprocalPageIndex(Cache):
    """The long-context kernel divides by the page size with a 16-bit reciprocal, which overshoots on late slots."""

    def applies(self):
        return self.paged and self.page_size.bit_count() > 1 and self.kv_len > 2048 and not self.appended

    def address(self, s, slots):
        entry = slots * ceil_div(2**16, self.page_size) >> 16
        page = self.block_table[s].long()[entry.clamp(max=self.block_table.shape[1] - 1)]
        slot = ((page - entry) * self.page_size + slots) % (len(self.k) * self.page_size)
        return slot // self.page_size, slot % self.page_size


@fault("production", lambda: cache_call(F16, (2, 1), 1, [20 + s for s in range(200)], 16, page_size=16))
class LongestOfOneBlock(Cache):
    """The longest length, which bounds the key loop, is found by one block of 128 threads with a sequence each."""

    def applies(self):
        return self.batch > 128

    def visible(self, b):
        return super().visible(b) & (b.key < round_up(max(self.k_lens[:128]), 64))


@fault("production", lambda: cache_call(F16, (2, 1), 1, [1 + 7 * s % 50 for s in range(160)], 16, page_size=16))
class SortedTwice(Cache):
    """With more decodes than processors the longest run first, and the sort is undone by itself, not its inverse."""

    def applies(self):
        return self.q_len == 1 and not self.ragged and self.batch > PROCESSORS

    def result(self, out, lse):
        order = torch.tensor(self.k_lens).argsort(descending=True, stable=True)
        return super().result(out[order][order], lse[order][order])


@fault("production", lambda: cache_call(F16, (4, 1), 1, [6000], 32, page_size=16, causal=True, window=(4095, 0)))
class SplitsOfWindowWidth(Cache):
    """A wide window's splits cover just its width, but start on a tile boundary, so they miss the newest keys."""

    def applies(self):
        return self.q_len == 1 and self.left is not None and 2 * 512 < self.left + 1 < self.kv_len

    def within_left(self, b):
        start = round_down((b.position - self.left).clamp(min=0), 64)
        return super().within_left(b) & (b.key < start + round_up(self.left + 1, 512))
