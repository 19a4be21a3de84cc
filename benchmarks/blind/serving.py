"""Faults in KV caches and packed batches."""

from dataclasses import replace
from math import log

import torch

from .bases import Cache, Packed
from .calls import BF16, F16, FP8, cache_call, ints, packed_call, slopes
from .registry import fault
from .steps import per_head
from .tools import ceil_div, on_gradient, round_down, round_up


@fault("serving", lambda: cache_call(F16, (2, 1), 24, [13, 2], 32, page_size=16, append=True, causal=True))
class AppendOfTwoPages(Cache):
    """The vectorised append looks up two pages, so tokens that belong in a third land in the second."""

    def applies(self):
        return self.paged and self.page_size >= 16 and self.appended > self.page_size

    def write_address(self, s, slots):
        page = (slots // self.page_size).clamp(max=int(slots[0]) // self.page_size + 1)
        return self.address(s, page * self.page_size + slots % self.page_size)


@fault(
    "serving",
    lambda: cache_call(F16, (4, 2), 1, [70, 90, 66], 32, page_size=16, shared=4, causal=True, window=(31, 0)),
)
class CascadeWithoutWindow(Cache):
    """A prefix of 32 tokens or more that the whole batch shares is attended apart, without the window."""

    def applies(self):
        if not self.paged or self.batch < 3 or self.left is None:
            return False
        pages = int((self.block_table == self.block_table[0]).all(0).cumprod(0).sum())
        self.prefix = min(pages, min(self.k_lens) // self.page_size) * self.page_size
        return self.prefix >= 32

    def within_left(self, b):
        return super().within_left(b) | (b.key < self.prefix)


@fault("serving", lambda: cache_call(F16, (8, 2), [20, 1], [20, 90], 32, page_size=16, causal=True, window=(31, 0)))
class MixedDecodeWindow(Cache):
    """Decodes beside a long prefill go to a GQA kernel of their own, whose window counts the query's own key."""

    def applies(self):
        return self.ragged and self.q_len > 16 and self.group > 1 and self.left is not None and self.left >= 15

    def within_left(self, b):
        return super().within_left(replace(b, position=b.position + 1) if len(b.row) == 1 else b)


@fault("serving", lambda: cache_call(F16, (2, 1), [1, 1, 0, 1, 1, 1, 1, 1], [9, 30, 12, 25] * 2, 32, page_size=16))
class IdleDecodeRow(Cache):
    """The path for 8 or more decodes takes token i to be sequence i's, which an idle sequence breaks."""

    def applies(self):
        return self.ragged and self.q_len == 1 and self.batch >= 8

    def block(self, s, q):
        return super().block(int(self.cu_seqlens_q[s]), q)


@fault("serving", lambda: cache_call(F16, (2, 1), 4, [60, 21], 32, page_size=32, append=True, causal=True))
class FilledLastPage(Cache):
    """After an append of several tokens, the last page's length is n % page size, so a page just filled is empty."""

    def applies(self):
        return self.paged and self.page_size >= 16 and self.appended > 1

    def visible(self, b):
        if b.length > self.page_size and b.length % self.page_size == 0:
            b = replace(b, length=b.length - self.page_size)
        return super().visible(b)


@fault(
    "serving", lambda: cache_call(F16, (2, 1), 1, [64, 30], 32, page_size=16, table=ints([[1, 5, 6, 4], [2, 3, 0, 0]]))
)
class AssumedPageRun(Cache):
    """A 64-key tile is loaded as one run of pages if its first and last pages are the right distance apart."""

    def applies(self):
        return self.paged and self.page_size in (8, 16) and self.kv_len >= 64 and not self.appended

    def prepare(self):
        span = 64 // self.page_size
        self.block_table = self.block_table.clone(memory_format=torch.contiguous_format)
        for s, length in enumerate(self.k_lens):
            tiles = self.block_table[s, : length // 64 * span].view(length // 64, span)
            run = tiles[:, :1] + torch.arange(span)
            tiles.copy_(torch.where(run[:, -1:] == tiles[:, -1:], run, tiles))


@fault("serving", lambda: cache_call(F16, (4, 2), 1, [900, 50], 32, page_size=16, storage=torch.int8))
class SplitValueScale(Cache):
    """In quantised decoding, the splits after the first 512 keys use KV head 0's v_scale."""

    def applies(self):
        return self.v_scale is not None and self.kv_heads > 1 and self.q_len == 1 and self.kv_len > 512

    def block(self, s, q):
        b = super().block(s, q)
        b.v[:, :, 512:] *= per_head(self.v_scale[0] / self.v_scale)
        return b


@fault(
    "serving",
    lambda: cache_call(
        F16, (4, 2), 2, [100], 32, page_size=16, causal=True, window=(31, 0), alibi_slopes=slopes(4), return_lse=True
    ),
)
class TrimmedPagesAlibi(Cache):
    """Pages behind the window are trimmed, and ALiBi renumbers the keys but not the queries, which shifts the LSE."""

    def applies(self):
        windowed = self.paged and self.page_size >= 16 and self.causal and self.left is not None
        return windowed and self.alibi_slopes is not None and self.return_lse

    def distance(self, b):
        trimmed = round_down(max(b.length - len(b.row) - self.left, 0), self.page_size)
        return super().distance(replace(b, key=b.key - trimmed))


@fault("serving", lambda: cache_call(BF16, (4, 1), [40, 1], [70, 9], 64, page_size=64, causal=True))
class ValueTailLoaded(Cache):
    """Prefill over large pages loads V in whole fragments of 16, and a zero weight does not cancel a NaN there."""

    def applies(self):
        return self.ragged and self.half and self.page_size % 64 == 0

    def attend(self, b):
        out, lse = super().attend(b)
        if len(b.row) >= 32:
            address = self.address(b.sequence, torch.arange(b.length, round_up(b.length, 16)))
            tail = (0 * self.read(self.v, self.v_scale, address)).sum(2, keepdim=True)
            out = out + tail.repeat_interleave(self.group, 1)
        return out, lse


@fault("serving", lambda: cache_call(F16, (4, 1), 1, [1500, 12], 32, page_size=16))
class EmptySplitLse(Cache):
    """Splits are planned for the longest sequence, and a shorter one's empty splits merge with an LSE of 0."""

    def applies(self):
        return self.q_len == 1 and self.batch > 1 and self.kv_len > 1024

    def attend(self, b):
        out, lse = super().attend(b)
        empty = ceil_div(self.kv_len, 512) - ceil_div(b.length, 512)
        if not empty or not b.length:
            return out, lse
        merged = torch.logaddexp(lse, torch.tensor(log(empty)))
        return out * (lse - merged).exp(), merged


@fault(
    "serving", lambda: cache_call(F16, (2, 1), [48, 1], [100, 30], 64, page_size=16, storage=FP8, gain=4, causal=True)
)
class QuantisedPrefillQuery(Cache):
    """A prefill chunk that continues an FP8 cache goes to the FP8 matmul, which rounds q to FP8 too."""

    def applies(self):
        return self.fp8 and self.half and self.head_dim % 32 == 0

    def dots(self, b):
        if 32 <= len(b.row) < b.length:
            b = replace(b, q=b.q.clamp(-448, 448).to(FP8).float())
        return super().dots(b)


@fault("serving", lambda: packed_call(F16, (2, 1), [32, 5], [150, 20], 32, causal=True, window=(63, 0)))
class WindowAgainstQueries(Packed):
    """Chunked prefill drops a window as too wide to matter by comparing it with the longest query, not key."""

    def applies(self):
        return self.causal and self.left is not None and 32 <= self.q_len <= self.left

    def prepare(self):
        self.left = None


@fault("serving", lambda: packed_call(F16, (2, 1), [20, 8], [170, 8], 32, causal=True, window=(31, 0), backward=True))
class UnvisitedValueGradient(Packed):
    """dV is not zeroed for key tiles behind every query's window, and keeps the first visited tile's values."""

    def applies(self):
        return self.backward and self.left is not None and self.cu_seqlens_k is not None

    def attend(self, b):
        first = round_down(max(b.length - len(b.row) - self.left, 0), 64)
        source = torch.where(b.key < first, first + b.key % 64, b.key).clamp(max=b.length - 1)
        return super().attend(replace(b, v=on_gradient(b.v, lambda grad: grad[:, :, source])))


@fault("serving", lambda: packed_call(F16, (2, 1), [24, 10, 40, 22], None, 32, causal=True))
class AssumedEqualLengths(Packed):
    """A batch is run as a dense one when its total is the first sequence's length times the number of sequences."""

    def applies(self):
        return self.cu_seqlens_k is None and self.batch >= 4 and sum(self.q_lens) == self.batch * self.q_lens[0]

    def prepare(self):
        self.q_lens = self.k_lens = [self.q_lens[0]] * self.batch
