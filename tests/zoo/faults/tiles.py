"""Tile edges, splits and indices that overflow."""

from math import inf, nan

import torch
from torch.nn.functional import pad

from ..kernel import Kernel, row_max, zero_if_empty
from ..registry import fault


def in_tiles(s, size, fill=-inf):
    """[..., Lk] as [..., tiles, size]."""
    return pad(s, (0, -s.shape[-1] % size), value=fill).unflatten(-1, (-1, size))


def hidden_tiles(s, size):
    return row_max(in_tiles(s, size)).squeeze(-1) == -inf


@fault(cause="key_dropped", needs=("kv_len",), keys=65)
class partial_key_tile_dropped(Kernel):
    def rules(self, c):
        return [*super().rules(c), c.j < max(64, c.kv_len // 64 * 64)]


@fault(cause="key_dropped", needs=("kv_len",), keys=129)
class lone_key_in_last_tile_dropped(Kernel):
    def rules(self, c):
        yield from super().rules(c)
        if c.kv_len > 128 and c.kv_len % 128 == 1:
            yield c.j < c.kv_len - 1


@fault(cause="key_dropped", needs=("kv_lens", "kv_len"), keys=33)
class cache_ending_on_tile_edge_loses_last_key(Kernel):
    def in_cache(self, c):
        n = self.length(c)
        return c.j < n - ((n % 32 == 0) & (n < c.kv_len)).int()


@fault(needs=("kv_len",), keys=255)
class one_padding_key_in_denominator(Kernel):
    def softmax(self, c, s):
        p, lse = super().softmax(c, pad(s, (0, 1)) if c.kv_len % 256 == 255 and not c.causal else s)
        return p[..., : c.kv_len], lse


@fault(needs=("q_len",))
class lone_query_in_last_tile_unwritten(Kernel):
    def store(self, c, out):
        if c.q_len > 64 and c.q_len % 64 == 1:
            out = out.masked_fill(c.i == c.q_len - 1, 0)
        return super().store(c, out)


@fault(cause="key_dropped", needs=("causal", "kv_len"), keys=33)
class causal_skips_tile_that_starts_on_diagonal(Kernel):
    """A key tile is skipped when its first key is the last one that the query tile can see."""

    def in_past(self, c):
        last_query = (c.i % 32 == 31) | (c.i == c.q_len - 1)
        skipped = last_query & (c.j == self.position(c)) & (c.j % 32 == 0) & (c.j > 0)
        return super().in_past(c) & ~skipped


@fault(cause="causal_off_by_one", needs=("causal", "kv_len"), keys=64)
class causal_tile_taken_as_full_one_key_early(Kernel):
    def in_past(self, c):
        leaked = (c.i % 64 == 0) & (c.j % 64 == 63) & (c.j == self.position(c) + 1)
        return super().in_past(c) | leaked


@fault(cause="window_off_by_one", needs=("window", "kv_len"), keys=65)
class window_of_whole_tiles_one_short(Kernel):
    def in_window(self, c, left, right):
        return super().in_window(c, left - 1 if left and left % 64 == 0 else left, right)


@fault(needs=("mask", "kv_len"), keys=32)
class mask_tile_judged_by_its_ends(Kernel):
    def prepare(self, c):
        if c.mask is not None and c.mask.shape[-1] >= 32:
            tiled = in_tiles(c.mask, 32, fill=False)
            c.mask = (tiled | (tiled[..., :1] & tiled[..., -1:])).flatten(-2)[..., : c.kv_len]


class HiddenFirstTile(Kernel):
    """The running maximum is still -inf after the first tile, and exp(-inf - -inf) is NaN."""

    tile: int

    def attend(self, c, s, v):
        out, lse = super().attend(c, s, v)
        return out.masked_fill((row_max(s[..., : self.tile]) == -inf) & (row_max(s) > -inf), nan), lse


@fault(needs=("kv_len",), keys=17)
class nan_after_16_hidden_keys(HiddenFirstTile):
    tile = 16


@fault(needs=("kv_len",), keys=513, source="flashinfer-ai/flashinfer#1178")
class nan_after_512_hidden_keys(HiddenFirstTile):
    tile = 512


@fault(needs=("mask", "kv_len"), keys=129)
class loop_stops_at_masked_tile(Kernel):
    """After its first visible tile, a row takes the next hidden one for the end."""

    def hide(self, c, s):
        s = super().hide(c, s)
        if c.mask is None or c.kv_len <= 128:
            return s
        hidden = hidden_tiles(s, 64)
        stopped = (hidden & ((~hidden).cumsum(-1) > 0)).cumsum(-1) > 0
        return s.masked_fill(stopped[..., c.j // 64], -inf)


@fault(needs=("kv_lens", "kv_len"), keys=257, source="flashinfer-ai/flashinfer#4401")
class empty_split_merges_as_nan(Kernel):
    def store(self, c, out):
        if c.kv_lens is not None and c.q_len <= 4:
            n, last_split = self.length(c), (c.kv_len - 1) // 256 * 256
            out = out.masked_fill((n > 0) & (n <= last_split), nan)
        return super().store(c, out)


@fault(needs=("kv_len",), keys=129)
class output_not_rescaled_for_new_maximum(Kernel):
    def attend(self, c, s, v):
        if c.kv_len <= 128:
            return super().attend(c, s, v)
        _, lse = self.softmax(c, s)
        running_max = row_max(in_tiles(s, 128)).squeeze(-1).cummax(-1).values[..., c.j // 128]
        p = (s - zero_if_empty(running_max)).exp() * (row_max(s) - zero_if_empty(lse)).exp()
        return self.mix(c, self.dropout(c, p) if c.dropout_p else p, v), lse


@fault(cause="key_dropped", needs=("kv_len",), keys=1025)
class split_remainder_dropped(Kernel):
    def rules(self, c):
        yield from super().rules(c)
        if c.kv_len > 1024:
            yield c.j < c.kv_len // 4 * 4


@fault(needs=("causal", "kv_len"), keys=32769)
class causal_position_wraps_in_int16(Kernel):
    def in_past(self, c):
        return c.j <= self.position(c).to(torch.int16)


@fault(needs=("kv_len",), keys=65537)
class value_index_wraps_at_65536(Kernel):
    def values(self, c):
        v = super().values(c)
        return v[:, :, c.j % 65536] if c.kv_len > 65536 else v


@fault(needs=("q_len",))
class queries_past_2048_unwritten(Kernel):
    def store(self, c, out):
        return super().store(c, out.masked_fill(c.i >= 2048, 0))


@fault(needs=("causal", "dtype", "kv_len"), keys=258)
class causal_indices_compared_in_bfloat16(Kernel):
    def in_past(self, c):
        if c.dtype != torch.bfloat16:
            return super().in_past(c)
        return c.j.to(c.dtype) <= self.position(c).to(c.dtype)
