"""Faults that need production sizes: many heads, long sequences, large batches, wide windows."""

from dataclasses import replace

import torch

from .bases import Cache, Dense, Packed
from .calls import BF16, F16, cache_call, dense_call, ints, packed_call, slopes, spans
from .registry import fault
from .tools import ceil_div, dots_with_partial_gradient, round_down, tiled, with_gradient_of

PROCESSORS = 132  # the CTAs of a persistent kernel, one for each SM of an H100


def tile_ids(call, b, rows):
    """[B,Hq,Lq,1]: the place in the work queue of each row's query tile."""
    head = torch.arange(call.batch * call.heads).view(call.batch, call.heads, 1, 1)
    return head * ceil_div(call.q_len, rows) + b.row // rows


@fault("production", lambda: dense_call(F16, (4, 1), (1, 10000), 64))
class MergeOfOneWarp(Dense):
    """The split-KV merge sums denominators across one warp, so it misses the splits after the 32nd."""

    def applies(self):
        return self.q_len <= 4 and self.kv_len > 32 * 256

    def total(self, b, weights):
        return super().total(b, weights[..., : 32 * 256])


@fault("production", lambda: dense_call(F16, (32, 8), (300, 77), 32, batch=3))
class LastWaveDropped(Dense):
    """The persistent scheduler, used from two waves of tiles on, never runs a last wave that is partial."""

    def applies(self):
        self.tiles = self.batch * self.heads * ceil_div(self.q_len, 128)
        return self.q_len > 128 and self.tiles > 2 * PROCESSORS

    def visible(self, b):
        return super().visible(b) & (tile_ids(self, b, 128) < round_down(self.tiles, PROCESSORS))


@fault("production", lambda: dense_call(F16, (32, 8), (128, 160), 32, batch=3, kv_lens=ints([130, 160, 160])))
class StaleTileLength(Dense):
    """A persistent CTA masks each later tile with the kv_lens entry of the tile that it ran before."""

    def applies(self):
        self.tiles_per_row = self.heads * ceil_div(self.q_len, 64)
        return self.kv_lens is not None and self.q_len >= 64 and self.batch * self.tiles_per_row > PROCESSORS

    def visible(self, b):
        tile = tile_ids(self, b, 64)
        before = torch.where(tile >= PROCESSORS, tile - PROCESSORS, tile)
        return super().visible(replace(b, length=self.kv_lens[before // self.tiles_per_row]))


@fault("production", lambda: dense_call(F16, (2, 1), (2, 40000), 32, causal=True))
class ShortCausalDistance(Dense):
    """The causal test keeps the distance to a key in 16 bits, so keys over 32767 back seem to lie ahead."""

    def applies(self):
        return self.causal and self.kv_len > 2**15

    def visible(self, b):
        return super().visible(b) & (b.position.short() - b.key.short() >= 0)


@fault("production", lambda: dense_call(BF16, (2, 1), (4, 8192), 64, gain=0.5))
class NarrowDenominator(Dense):
    """The long-context bfloat16 kernel keeps its running denominator in bfloat16, where it stops growing."""

    def applies(self):
        return self.dtype == BF16 and self.kv_len >= 4096

    def total(self, b, weights):
        running = torch.zeros(weights.shape[:-1], dtype=BF16)
        for part in tiled(weights.detach(), 16).sum(-1).unbind(-1):
            running = (running + part).to(BF16)
        return with_gradient_of(running.float()[..., None], super().total(b, weights))


@fault("production", lambda: dense_call(F16, (8, 8), (4, 5000), 32, causal=True, alibi_slopes=slopes(8)))
class HalfPrecisionPositions(Dense):
    """ALiBi converts positions to float16 before it subtracts them, which is exact only up to 2048."""

    def applies(self):
        return self.dtype == F16 and self.alibi_slopes is not None and self.kv_len > 2048

    def distance(self, b):
        position, key = (x.clamp(max=65504).half() for x in (b.position, b.key))
        return super().distance(replace(b, position=position, key=key))


@fault("production", lambda: dense_call(BF16, (96, 8), (2, 20), 32, sinks=torch.linspace(-2, 6, 96)))
class SinkTableWraps(Dense):
    """Sinks are staged in a table of 64, so later heads read an earlier head's."""

    def applies(self):
        return self.sinks is not None and self.heads > 64

    def prepare(self):
        self.sinks = self.sinks[torch.arange(self.heads) % 64]


@fault("production", lambda: cache_call(F16, (2, 1), 1, [5 + s // 16 for s in range(300)], 32, page_size=16))
class ByteSequenceIndex(Cache):
    """The decode plan holds a sequence's index in one byte, so from the 257th on they get another's length."""

    def applies(self):
        return self.q_len == 1 and self.batch > 256

    def block(self, s, q):
        self.k_lens[s] = self.k_lens[s % 256]
        return super().block(s, q)


@fault("production", lambda: dense_call(F16, (2, 1), (64, 3000), 64, causal=True, window=(2047, None)))
class WideWindowEdge(Dense):
    """The loop for windows of 16 tiles or more skips the tiles behind the window, but does not mask the edge one."""

    def applies(self):
        return self.left is not None and 16 * 64 <= self.left + 1 < self.kv_len

    def within_left(self, b):
        return b.key >= round_down(b.position - self.left, 64)


@fault("production", lambda: dense_call(F16, (1, 1), (256, 2400), 32, backward=True))
class QueryGradientSlots(Dense):
    """Deterministic backward has 16 slots for partial dQ, and a later key tile overwrites its slot."""

    def applies(self):
        return self.backward and self.q_len >= 256 and self.kv_len > 16 * 128

    def dots(self, b):
        last_key = b.position if self.causal else b.length - 1
        return dots_with_partial_gradient(self, b, "q", b.key // 128 + 16 > last_key // 128)


@fault("production", lambda: dense_call(F16, (20, 4), (512, 512), 32, causal=True))
class SwizzleRemainder(Dense):
    """Causal tiles are swizzled over 8 heads, and a partial section's longest tile loads q from the section before."""

    def applies(self):
        return self.causal and self.q_len >= 512 and self.heads > 16 and self.heads % 8 != 0

    def dots(self, b):
        left_over = torch.arange(self.heads).view(-1, 1, 1) >= round_down(self.heads, 8)
        longest = b.row >= round_down(self.q_len - 1, 128)
        return super().dots(replace(b, q=torch.where(left_over & longest, b.q.roll(8, 1), b.q)))


@fault("production", lambda: dense_call(F16, (2, 1), (4, 5000), 32, key_mask=spans(5000, (0, 4500))))
class FullTileBits(Dense):
    """The flags for key tiles without padding are one 64-bit word, so tile 64 reads tile 0's flag."""

    def applies(self):
        return self.key_mask is not None and self.kv_len > 64 * 64

    def prepare(self):
        full = tiled(self.key_mask, 64).all(-1)
        self.key_mask = self.key_mask | full[:, torch.arange(self.kv_len) // 64 % 64]


@fault("production", lambda: cache_call(F16, (2, 1), 1, [2048] * 36, 16, page_size=64))
class ShortSlotIndex(Cache):
    """A token's slot in the page pool is computed in 16 bits, and wraps in pools of over 65536 tokens."""

    def applies(self):
        return self.paged and len(self.k) * self.page_size > 2**16

    def address(self, s, slots):
        page, offset = super().address(s, slots)
        slot = (page * self.page_size + offset) % 2**16
        return slot // self.page_size, slot % self.page_size


@fault("production", lambda: cache_call(F16, (4, 1), 1, [2300, 40], 64, page_size=16))
class StalePageEntry(Cache):
    """The block table is staged 128 entries at a time, and the first is prefetched before each refill lands."""

    def applies(self):
        return self.paged and self.page_size >= 16 and self.kv_len > 128 * self.page_size and not self.appended

    def prepare(self):
        entry = torch.arange(self.block_table.shape[1])
        self.block_table = self.block_table[:, torch.where((entry > 0) & (entry % 128 == 0), entry - 128, entry)]


@fault("production", lambda: packed_call(F16, (2, 1), [70 + s for s in range(40)], None, 32, causal=True))
class SchedulerGroupBoundary(Packed):
    """The scheduler scans 31 sequences a warp, and counts only one tile for the first of each later group."""

    def applies(self):
        return self.batch > 31 and self.q_len > 64

    def visible(self, b):
        visible = super().visible(b)
        return visible & (b.row < 64) if b.sequence and b.sequence % 31 == 0 else visible


@fault("production", lambda: dense_call(F16, (1, 1), (2200, 2200), 32, causal=True, window=(255, 0)))
class SlicedWindowOffset(Dense):
    """Long prefill is launched 2048 rows at a time, and the window's left edge forgets the slice's offset."""

    def applies(self):
        return self.q_len > 2048 and self.left is not None

    def within_left(self, b):
        return super().within_left(replace(b, position=b.position - round_down(b.row, 2048)))
