"""Forward faults on specialised paths, which need four or five conditions at once."""

from dataclasses import replace
from math import inf, log

import torch

from .bases import Cache, Dense
from .calls import BF16, F16, F32, FP8, cache_call, dense_call, ints, slopes, spans
from .registry import fault
from .steps import per_head, row_max
from .tools import ceil_div, round_down, round_up, tiled, with_gradient_of


@fault("conditions", lambda: dense_call(BF16, (8, 2), (1, 90), 128, alibi_slopes=slopes(8)))
class GroupedDecodeSlope(Dense):
    """Decoding folds a GQA group into the query axis, and the whole group gets its first head's ALiBi slope."""

    def applies(self):
        folded = self.half and self.head_dim == 128 and self.q_len == 1 and self.group >= 4
        return folded and self.alibi_slopes is not None

    def prepare(self):
        self.alibi_slopes = self.alibi_slopes[round_down(torch.arange(self.heads), self.group)]


@fault("conditions", lambda: dense_call(F16, (2, 2), (130, 200), 64, window=(24, 24)))
class LookaheadLastTile(Dense):
    """With a two-sided window and unequal lengths, the end of a query tile's key range is rounded down, not up."""

    def applies(self):
        local = self.left is not None and self.right and not self.causal
        return self.half and self.head_dim == 64 and local and 64 < self.q_len < self.kv_len

    def within_right(self, b):
        last_position = b.position - b.row % 64 + 63
        end = round_down(last_position + min(self.right, self.kv_len) + 1, 64)
        return super().within_right(b) & (b.key < end)


@fault("conditions", lambda: dense_call(F16, (2, 2), (64, 128), 64, batch=2, kv_lens=ints([128, 75])))
class EvenTilesLength(Dense):
    """The non-causal path for whole tiles checks kv_lens only once for each fragment of 8 keys."""

    def applies(self):
        even = self.q_len % 64 == 0 and self.kv_len % 128 == 0
        return self.half and self.head_dim in (64, 128) and even and not self.causal and self.kv_lens is not None

    def visible(self, b):
        return super().visible(replace(b, length=round_up(b.length, 8)))


@fault("conditions", lambda: dense_call(BF16, (2, 2), (40, 40), 192, value_dim=128, gain=3, causal=True))
class PaddedDimScale(Dense):
    """Causal prefill with keys wider than values takes the default scale from the padded head dim."""

    def applies(self):
        wide = self.head_dim > max(self.value_dim, 64)
        return self.half and wide and self.causal and self.q_len > 16 and self.scale is None

    def prepare(self):
        self.scale = round_up(self.head_dim, 128) ** -0.5


@fault("conditions", lambda: dense_call(BF16, (8, 1), (1, 600), 64, sinks=torch.linspace(3, 7, 8)))
class SinkInEverySplit(Dense):
    """Grouped decoding splits the keys, and every split adds the sink to its denominator."""

    def applies(self):
        split = self.half and self.head_dim == 64 and self.group >= 4 and self.q_len <= 4 and self.kv_len > 256
        return split and self.sinks is not None

    def prepare(self):
        self.sinks = self.sinks + log(ceil_div(self.kv_len, 256))


@fault("conditions", lambda: dense_call(F16, (7, 1), (5, 24), 128, causal=True))
class FoldedRowCarry(Dense):
    """Draft tokens and a GQA group share 16-row tiles, and a row's token index loses the carry between tiles."""

    def applies(self):
        folded = self.half and self.head_dim in (64, 128) and 1 < self.q_len <= 16
        return folded and self.causal and 16 % self.group != 0

    def visible(self, b):
        folded = b.row * self.group + torch.arange(self.heads).view(1, -1, 1, 1) % self.group
        token = round_down(folded, 16) // self.group + folded % 16 // self.group
        return super().visible(replace(b, position=b.position - b.row + token))


@fault("conditions", lambda: dense_call(BF16, (2, 1), (48, 100), 128, causal=True, chunk=64))
class TileInOneChunk(Dense):
    """A chunk of whole tiles is looked up once for each query tile, though a cached prefix shifts the tiles."""

    def applies(self):
        aligned = self.chunk is not None and self.chunk % 32 == 0
        return self.half and self.head_dim >= 64 and aligned and self.causal and self.q_len < self.kv_len

    def within_chunk(self, b):
        return b.key >= round_down(b.position - b.row % 32, self.chunk)


@fault("conditions", lambda: dense_call(F16, (4, 2), (4, 80), 256, gain=8, softcap=30.0, return_lse=True))
class UncappedLse(Dense):
    """The short-query kernel for wide heads builds its LSE from the row maximum before the soft cap."""

    def applies(self):
        short = self.half and self.head_dim >= 128 and self.q_len <= 16 and self.group > 1
        return short and self.softcap and self.return_lse

    def attend(self, b):
        out, lse = super().attend(b)
        top = row_max(torch.where(self.visible(b), self.scaled(b), -inf)).nan_to_num(neginf=0)
        return out, lse + (top - self.capped(b, top))


@fault("conditions", lambda: dense_call(F32, (4, 2), (128, 128), 64, gain=3))
class TruncatedFloatInputs(Dense):
    """Non-causal float32 GQA prefill goes to tensor cores, which cut q and k to TF32."""

    def applies(self):
        shaped = self.head_dim in (64, 128) and self.q_len >= 128 and self.group > 1
        return self.dtype == F32 and shaped and not self.causal

    def dots(self, b):
        q, k = (with_gradient_of((x.detach().view(torch.int32) & -(2**13)).view(F32), x) for x in (b.q, b.k))
        return super().dots(replace(b, q=q, k=k))


@fault(
    "conditions",
    lambda: dense_call(F16, (4, 2), (96, 96), 64, batch=2, causal=True, key_mask=spans(96, (40, 96), (0, 96))),
)
class PaddingOfFirstRow(Dense):
    """Causal GQA skips the leading tiles of padding, and counts them in batch row 0 for every row."""

    def applies(self):
        padded = self.key_mask is not None and self.batch > 1 and self.kv_len > 32
        return self.half and self.head_dim >= 64 and self.group > 1 and self.causal and padded

    def visible(self, b):
        first_tile = tiled(self.key_mask[0], 32).any(-1).int().argmax()
        return super().visible(b) & (b.key >= 32 * first_tile)


@fault("conditions", lambda: dense_call(F16, (4, 4), (128, 128), 64, window=(16, 16), alibi_slopes=slopes(4)))
class SignedLocalAlibi(Dense):
    """The local encoder kernel shares the causal ALiBi code, which takes no absolute value for keys ahead."""

    def applies(self):
        local = self.left is not None and self.right and not self.causal
        encoder = self.half and self.head_dim in (32, 64) and self.q_len == self.kv_len >= 64
        return encoder and local and self.alibi_slopes is not None

    def distance(self, b):
        return b.position.float() - b.key.float()


@fault(
    "conditions",
    lambda: cache_call(BF16, (4, 2), 1, [70, 33], 128, page_size=16, storage=FP8, gain=3, softcap=30.0),
)
class KeyScaleAfterCap(Cache):
    """Grouped FP8 decoding with wide heads applies k_scale after the soft cap."""

    def applies(self):
        quantised = self.fp8 and self.k_scale is not None
        return quantised and self.head_dim >= 128 and self.group > 1 and self.q_len == 1 and self.softcap

    def capped(self, b, scores):
        scale = per_head(self.k_scale.repeat_interleave(self.group))
        return scale * super().capped(b, scores / scale)
