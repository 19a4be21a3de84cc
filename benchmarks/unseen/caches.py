"""Faults in KV caches: split decoding, quantised storage, appends and mixed batches."""

from dataclasses import replace
from math import inf, nan

import torch

from blind.bases import Cache
from blind.calls import BF16, F16, FP8, cache_call
from blind.other import tokens_first
from blind.tools import round_down, round_up
from held_out.tools import visible_without_causal

from .registry import fault

SPLIT = 256  # keys


@fault(
    "serving",
    lambda: cache_call(
        BF16, (8, 1), 1, [450, 60], 64, page_size=16, causal=True, window=(127, 0), sinks=torch.linspace(3, 7, 8)
    ),
)
class SinkInSkippedSplit(Cache):
    """Only the first split adds the sink, and it exits early when it lies wholly behind the window."""

    def applies(self):
        return self.q_len == 1 and self.kv_len > SPLIT and self.left is not None and self.sinks is not None

    def attend(self, b):
        skipped = b.length - 1 - self.left >= SPLIT
        return Cache.attend(replace(self, sinks=None) if skipped else self, b)


@fault("serving", lambda: cache_call(F16, (4, 1), 4, [258, 100], 64, page_size=16, causal=True))
class DraftBeforeLastSplit(Cache):
    """When draft tokens straddle a split's start, the earlier ones see none of its keys, and it gives them 0 / 0."""

    def applies(self):
        return self.causal and 1 < self.q_len <= 8 and self.kv_len > SPLIT

    def attend(self, b):
        out, lse = super().attend(b)
        before = (b.position < round_down(b.length - 1, SPLIT)) & (b.length > SPLIT)
        return out.masked_fill(before, nan), lse


@fault("serving", lambda: cache_call(F16, (4, 2), 1, [600, 41, 0, 0], 32, page_size=16))
class PaddingRowMerged(Cache):
    """The split merge has no guard for a sequence without keys, such as pads a captured batch, and writes it NaN."""

    def applies(self):
        return self.q_len == 1 and self.kv_len > SPLIT and self.sinks is None

    def attend(self, b):
        out, lse = super().attend(b)
        return out if b.length else torch.full_like(out, nan), lse


def calibrated_values():
    call = cache_call(F16, (4, 2), 1, [40, 25], 64, page_size=16, storage=FP8)
    stretch = torch.finfo(FP8).max / call.v.float().nan_to_num().abs().max()
    call.options["v_scale"] /= stretch
    return replace(call, v=(call.v.float() * stretch).to(FP8))


@fault("serving", calibrated_values)
class TopExponentAsInfinity(Cache):
    """Decoding widens FP8 to float16 by IEEE's rules, so the top exponent, which holds 256 to 448, is not finite."""

    def applies(self):
        return self.fp8 and self.dtype == F16 and self.q_len == 1

    def read(self, store, scale, address):
        values = super().read(store, scale, address)
        return torch.where(super().read(store, None, address).abs() >= 256, values * inf, values)


def token_major_pages():
    call = cache_call(F16, (4, 2), 1, [21, 38], 32, page_size=16, append=True)
    return replace(call, k=tokens_first(call.k), v=tokens_first(call.v))


@fault("serving", token_major_pages)
class AppendAssumesHeadMajor(Cache):
    """The append uses the cache's page stride, but takes a page to be [head, token] when it is [token, head]."""

    def applies(self):
        token_major = all(x.stride()[1:] == (x.shape[3], self.kv_heads * x.shape[3], 1) for x in (self.k, self.v))
        return self.paged and self.appended and self.kv_heads > 1 and token_major

    def append(self):
        stores = self.k, self.v
        self.k, self.v = (x.as_strided(x.shape, (x.stride(0), x[0, 0].numel(), x.shape[3], 1)) for x in stores)
        super().append()
        self.k, self.v = stores


@fault("serving", lambda: cache_call(F16, (4, 2), 6, [70, 20], 32, page_size=16, append=True, window=(31, 0)))
class WindowBeforeAppend(Cache):
    """After an append of several tokens, the window's left edge still comes from the old length, so it is too wide."""

    def applies(self):
        return self.appended > 1 and self.left is not None

    def within_left(self, b):
        return super().within_left(replace(b, position=b.position - self.appended))


@fault("serving", lambda: cache_call(F16, (2, 1), [1, 40, 1, 1], [30, 40, 55, 9], 32, page_size=16, causal=True))
class PrefillStoresOverDecodes(Cache):
    """Prefill runs after the decodes and bounds its stores by the token total, so a last tile zeroes those after it."""

    def applies(self):
        return self.ragged and self.q_len > 16 and 1 in self.q_lens

    def attend(self, b):
        out, lse = super().attend(b)
        starts = self.cu_seqlens_q.tolist()
        ends = (starts[s] + round_up(n, 64) for s, n in enumerate(self.q_lens[: b.sequence]) if n > 16)
        overwritten = len(b.row) == 1 and starts[b.sequence] < max(ends, default=0)
        return torch.zeros_like(out) if overwritten else out, lse


@fault("serving", lambda: cache_call(F16, (2, 1), [1, 24, 20], [50, 24, 84], 32, page_size=16, causal=True))
class ContextOfFirstPrefill(Cache):
    """If the first prefill has no cached context, all prefills go to the kernel that attends to new tokens alone."""

    def applies(self):
        prefills = [(new, total) for new, total in zip(self.q_lens, self.k_lens, strict=True) if new > 16]
        return self.ragged and self.causal and len(prefills) > 1 and prefills[0][0] == prefills[0][1]

    def visible(self, b):
        visible = super().visible(b)
        return visible & (b.key >= b.length - len(b.row)) if len(b.row) > 16 else visible


@fault("serving", lambda: cache_call(F16, (2, 1), [38, 8], [70, 72], 32, page_size=16, shared=4, causal=True))
class CascadeOverQueries(Cache):
    """The shared prefix is attended without a causal mask, though one sequence's queries may still lie inside it."""

    def applies(self):
        if not (self.ragged and self.causal and self.batch > 1 and self.window is None):
            return False
        pages = int((self.block_table == self.block_table[0]).all(0).cumprod(0).sum())
        self.prefix = min(pages, min(self.k_lens) // self.page_size) * self.page_size
        return self.prefix >= 32

    def visible(self, b):
        return torch.where(b.key < self.prefix, visible_without_causal(self, b), super().visible(b))
