"""Faults in KV caches: appends, quantised storage, block tables and mixed batches."""

from dataclasses import replace

import torch
import torch.nn.functional as F

from blind.bases import Cache
from blind.calls import BF16, F16, FP8, cache_call, ints
from blind.steps import per_head
from blind.tools import ceil_div, round_down, round_up

from .registry import fault
from .tools import visible_without_causal


def unlike_scales():
    call = cache_call(F16, (4, 2), 1, [20, 7], 64, page_size=16, storage=FP8, append=True)
    call.options["v_scale"] /= 2
    return call


@fault("serving", unlike_scales)
class AppendWithKeyScale(Cache):
    """The fused decode append quantises the new value with k_scale."""

    def applies(self):
        quantised = self.k_scale is not None and self.v_scale is not None
        return quantised and self.appended == 1 and self.v_new.dtype == self.dtype

    def prepare(self):
        self.v_new = self.v_new.float() * per_head(self.v_scale / self.k_scale)


@fault("serving", lambda: cache_call(F16, (2, 1), 11, [18, 3], 32, page_size=16, append=True, causal=True))
class AppendStoresPadding(Cache):
    """A long append masks its loads but stores whole groups of 8 tokens, which zeroes the slots after its end."""

    def applies(self):
        return self.appended > 8 and self.appended % 8 != 0

    def append(self):
        super().append()
        for s, end in enumerate(self.k_lens):
            stop = min(end + -self.appended % 8, round_up(end, self.page_size))
            page, offset = self.address(s, torch.arange(end, stop))
            for store in self.k, self.v:
                store[page, :, offset] = store.new_zeros(())


@fault("serving", lambda: cache_call(F16, (4, 2), 1, [300, 20], 32, page_size=16, append=True))
class KeyReadBeforeAppend(Cache):
    """In split decoding a group's first head appends the key, and the other heads read its slot without waiting."""

    def applies(self):
        return self.appended == 1 and self.group > 1 and self.kv_len > 256

    def prepare(self):
        slots = (self.address(s, torch.tensor([end - 1])) for s, end in enumerate(self.k_lens))
        self.stale = [self.read(self.k, self.k_scale, slot) for slot in slots]

    def dots(self, b):
        early = super().dots(replace(b, k=torch.cat([b.k[:, :, :-1], self.stale[b.sequence]], 2)))
        writes = torch.arange(self.heads).view(-1, 1, 1) % self.group == 0
        return torch.where(writes, super().dots(b), early)


@fault("serving", lambda: cache_call(F16, (2, 1), 1, [32, 21], 32, page_size=16, append=True))
class AppendToFullPage(Cache):
    """A decoded token goes to the last page in use, so when that page is full it overwrites the page's first slot."""

    def applies(self):
        return self.paged and self.page_size >= 16 and self.appended == 1

    def write_address(self, s, slots):
        page, _ = self.address(s, (slots - 1).clamp(min=0))
        return page, slots % self.page_size


def small_uncalibrated_values():
    call = cache_call(BF16, (4, 2), 1, [40, 25], 64, page_size=16, storage=FP8)
    call.options["v_scale"] = torch.ones(2)
    return replace(call, v=(call.v.float() / 1024).to(FP8))


@fault("serving", small_uncalibrated_values)
class SubnormalsFlushed(Cache):
    """FP8 is widened to bfloat16 by a shift and a multiply that flushes subnormals, so the smallest values read 0."""

    def applies(self):
        return self.fp8 and self.dtype == BF16

    def read(self, store, scale, address):
        stored = super().read(store, None, address)
        stored = stored.masked_fill(stored.abs() < torch.finfo(FP8).smallest_normal, 0)
        return stored if scale is None else stored * per_head(scale)


def preallocated_table():
    call = cache_call(F16, (2, 1), 1, [40, 35], 32, page_size=16)
    call.options["block_table"] = F.pad(call.options["block_table"], (0, 5))
    return call


@fault("serving", preallocated_table)
class DerivedTableWidth(Cache):
    """Decoding takes the block table to be as wide as the longest sequence needs, though engines allocate more."""

    def applies(self):
        if not self.paged or self.q_len != 1 or self.appended:
            return False
        self.width = ceil_div(self.kv_len, self.page_size)
        return self.width < self.block_table.shape[1]

    def prepare(self):
        self.block_table = self.block_table.flatten()[: self.batch * self.width].view(self.batch, self.width)


@fault(
    "serving",
    lambda: cache_call(F16, (2, 1), 1, [40, 45, 38], 32, page_size=16, table=ints([[1, 2, 3], [1, 2, 4], [5, 6, 7]])),
)
class PrefixOfFirstPair(Cache):
    """Cascade decoding finds the common prefix from the first two sequences, and gives its pages to all."""

    def applies(self):
        if not self.paged or self.batch < 3 or self.q_len != 1 or self.appended:
            return False
        common = int((self.block_table[0] == self.block_table[1]).cumprod(0).sum())
        self.pages = min(common, min(self.k_lens) // self.page_size)
        return self.pages * self.page_size >= 32

    def prepare(self):
        self.block_table = self.block_table.clone()
        self.block_table[1:, : self.pages] = self.block_table[0, : self.pages]


@fault(
    "serving",
    lambda: cache_call(F16, (2, 1), 1, [44], 32, page_size=16, table=ints([[2, 0, 1]]), causal=True, window=(31, 0)),
)
class PageZeroAsFreed(Cache):
    """The sliding-window kernel takes page 0 for the null page that marks freed entries, and skips it."""

    def applies(self):
        return self.paged and self.page_size >= 16 and self.left is not None

    def visible(self, b):
        page, _ = self.address(b.sequence, b.key)
        return super().visible(b) & (page > 0)


@fault("serving", lambda: cache_call(F16, (2, 1), 1, [200], 32, page_size=64, causal=True, window=(127, 0)))
class WindowTileInOnePage(Cache):
    """Decoding over large pages looks up one page for each key tile, though tiles start at the window's edge."""

    def applies(self):
        large = self.paged and self.page_size % 64 == 0
        return large and self.q_len == 1 and self.left is not None and not self.appended

    def address(self, s, slots):
        start = max(self.k_lens[s] - 1 - self.left, 0)
        page, _ = super().address(s, torch.where(slots < start, slots, start + round_down(slots - start, 64)))
        return page, slots % self.page_size


@fault("serving", lambda: cache_call(F16, (2, 1), [4, 1, 30, 1], [20, 50, 30, 9], 32, page_size=16, causal=True))
class DecodesAssumedFirst(Cache):
    """Beside a long prefill, decodes are counted and assumed to lead the batch, so that many skip the causal mask."""

    def applies(self):
        return self.ragged and self.causal and self.q_len > 16 and 1 in self.q_lens

    def visible(self, b):
        return visible_without_causal(self, b) if b.sequence < self.q_lens.count(1) else super().visible(b)


@fault(
    "serving", lambda: cache_call(F16, (2, 1), [24, 1], [90, 30], 32, page_size=16, gain=10, causal=True, softcap=30.0)
)
class ContextLoopUncapped(Cache):
    """Chunked prefill has one loop for the cached context and one for the chunk, and only the second caps scores."""

    def applies(self):
        return self.ragged and self.causal and self.softcap

    def capped(self, b, scores):
        context = b.length - len(b.row) if len(b.row) > 16 else 0
        return torch.where(b.key < context, scores, super().capped(b, scores))
