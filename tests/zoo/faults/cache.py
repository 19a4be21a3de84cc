"""KV caches: left padding, row indices, pages, appending, rotary embedding and quantised storage."""

import torch

from ..registry import fault
from ..serving_kernel import ServingKernel


@fault(cause="option_ignored", needs=("kv_starts",))
class kv_starts_ignored(ServingKernel):
    def start(self, c, b):
        return 0


@fault(cause="first_batch_row", needs=("kv_starts",))
class kv_starts_from_first_batch_row(ServingKernel):
    def start(self, c, b):
        return super().start(c, 0)


@fault(cause="key_dropped", needs=("kv_starts", "kv_len"), keys=18)
class kv_starts_rounded_up_past_first_tile(ServingKernel):
    def start(self, c, b):
        start = super().start(c, b)
        return start + -start % 16 if start > 16 else start


@fault(cause="option_ignored", needs=("cache_rows",))
class cache_rows_ignored(ServingKernel):
    def prepare(self, c):
        c.cache_rows = None


@fault(needs=("cache_rows", "append"))
class append_ignores_cache_rows(ServingKernel):
    def destination(self, c, b):
        rows, offsets = super().destination(c, b)
        return (rows if c.cache_rows is None else torch.full_like(rows, b)), offsets


@fault(needs=("paged",))
class pages_assumed_consecutive(ServingKernel):
    def page(self, c, b, index):
        return (super().page(c, b, torch.zeros_like(index)) + index) % len(c.k)


@fault(cause="first_batch_row", needs=("paged",))
class block_table_from_first_batch_row(ServingKernel):
    def page(self, c, b, index):
        return super().page(c, 0, index)


@fault(needs=("paged", "kv_len"), keys=9)
class page_index_wraps_after_8_pages(ServingKernel):
    def page(self, c, b, index):
        return super().page(c, b, index % 8)


@fault(needs=("paged",), source="vllm-project/vllm#936")
class last_page_tail_times_zero(ServingKernel):
    def values(self, c, b, slots):
        v, end = super().values(c, b, slots), self.end(c, b)
        if c.block_table is None:
            return v
        tail = end + torch.arange(-end % c.k.shape[2], device=slots.device)
        return v + (0 * super().values(c, b, tail)).sum(2, keepdim=True)


@fault(needs=("paged",))
class page_after_full_last_page_times_zero(ServingKernel):
    def values(self, c, b, slots):
        v, end, page_size = super().values(c, b, slots), self.end(c, b), c.k.shape[2]
        if c.block_table is None or end % page_size or end == page_size * c.block_table.shape[1]:
            return v
        return v + 0 * super().values(c, b, slots[-1:] + 1)


@fault(cause="key_dropped", needs=("append",))
class appended_keys_not_attended(ServingKernel):
    def end(self, c, b):
        return int(c.kv_lens[b])


@fault(needs=("append",))
class append_writes_to_a_copy_of_v(ServingKernel):
    def prepare(self, c):
        if c.k_new is not None:
            c.v = c.v.clone()


@fault(needs=("append",))
class append_advances_kv_lens(ServingKernel):
    def run(self, c):
        result = super().run(c)
        if c.k_new is not None:
            c.kv_lens += c.q_len
        return result


@fault(needs=("append",))
class append_clears_the_next_slot(ServingKernel):
    def append(self, c, b):
        super().append(c, b)
        if c.block_table is None and self.end(c, b) < c.k.shape[2]:
            rows, offsets = self.destination(c, b)
            c.k[rows[-1], :, offsets[-1] + 1] = 0


@fault(needs=("append", "paged"))
class append_stays_on_its_first_page(ServingKernel):
    def destination(self, c, b):
        rows, offsets = super().destination(c, b)
        return rows[:1].expand_as(rows), offsets


@fault(needs=("append", "rotary"))
class rotary_positions_start_at_zero(ServingKernel):
    def rotary_positions(self, c, b):
        return super().rotary_positions(c, b) - c.kv_lens[b]


@fault(needs=("append", "rotary"))
class rotary_position_frozen_unless_causal(ServingKernel):
    def rotary_positions(self, c, b):
        positions = super().rotary_positions(c, b)
        return positions if c.causal else positions[:1]


@fault(needs=("append", "rotary", "kv_starts"))
class rotary_positions_moved_by_left_padding(ServingKernel):
    def rotary_positions(self, c, b):
        return super().rotary_positions(c, b) - self.start(c, b)


@fault(cause="option_ignored", needs=("append", "rotary", "head_dim"))
class rotary_interleaved_ignored(ServingKernel):
    def prepare(self, c):
        c.rotary_interleaved = False


@fault(needs=("append", "rotary", "head_dim"))
class partial_rotary_pairs_across_whole_head(ServingKernel):
    def rotary_pairs(self, c, half):
        if c.rotary_interleaved:
            return super().rotary_pairs(c, half)
        middle = c.q.shape[-1] // 2
        return slice(0, half), slice(middle, middle + half)


@fault(needs=("append", "rotary"))
class cache_keeps_unrotated_keys(ServingKernel):
    """This call's output is right; the next call's will not be."""

    def row(self, c, b):
        result = super().row(c, b)
        if c.rotary_cos is not None:
            self.write(c, c.k, b, c.k_new[b])
        return result


@fault(cause="option_ignored", needs=("quantised",), source="flashinfer-ai/flashinfer#4979")
class cache_scales_ignored(ServingKernel):
    def prepare(self, c):
        c.k_scale = c.v_scale = None


@fault(cause="option_ignored", needs=("quantised", "paged"), source="sgl-project/sglang#24198")
class paged_prefill_ignores_cache_scales(ServingKernel):
    def prepare(self, c):
        if c.block_table is not None and c.q_len > 1:
            c.k_scale = c.v_scale = None


@fault(cause="first_head", needs=("quantised",))
class v_scale_from_first_head(ServingKernel):
    def prepare(self, c):
        if c.v_scale is not None:
            c.v_scale = c.v_scale[:1]


@fault(needs=("quantised",))
class int8_cache_read_as_unsigned(ServingKernel):
    def dequantise(self, stored, scale):
        return super().dequantise(stored.view(torch.uint8) if stored.dtype == torch.int8 else stored, scale)


@fault(needs=("quantised",))
class float8_cache_read_with_fnuz_bias(ServingKernel):
    """The fnuz format's exponent bias is one higher, which halves every value."""

    def dequantise(self, stored, scale):
        return super().dequantise(stored, scale) / (2 if stored.dtype == torch.float8_e4m3fn else 1)
