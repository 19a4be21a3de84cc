"""The calls that serving engines make: ragged queries, masks by position, freed slots, and finer scales."""

import torch

from ..engine_kernel import EngineKernel
from ..registry import fault


@fault(cause="queries_padded_to_longest", needs=("ragged",))
class ragged_positions_from_longest_query_count(EngineKernel):
    def position(self, c, b, queries, n):
        longest = queries if c.cu_seqlens_q is None else int(c.cu_seqlens_q.diff().max())
        return super().position(c, b, queries, n) + queries - longest


@fault(cause="top_left_causal", needs=("ragged",))
class ragged_prefill_ignores_its_context(EngineKernel):
    def position(self, c, b, queries, n):
        return super().position(c, b, queries, n if c.cu_seqlens_q is None or queries == 1 else queries)


@fault(needs=("ragged",))
class ragged_idle_sequence_shifts_the_block_table(EngineKernel):
    def page(self, c, b, index):
        idle_before = 0 if c.cu_seqlens_q is None else int((c.cu_seqlens_q.diff()[:b] == 0).sum())
        return super().page(c, b - idle_before, index)


@fault(cause="queries_split_evenly", needs=("ragged",))
class ragged_split_evenly_when_it_divides(EngineKernel):
    def prepare(self, c):
        if c.cu_seqlens_q is not None and c.q_len % len(c.kv_lens) == 0:
            c.cu_seqlens_q = torch.arange(0, c.q_len + 1, c.q_len // len(c.kv_lens))


@fault(needs=("ragged", "q_len"), keys=17)
class ragged_query_tile_runs_into_next_sequence(EngineKernel):
    def run(self, c):
        out, lse = super().run(c)
        for span in self.query_spans(c)[:-1] if c.cu_seqlens_q is not None else ():
            if span.stop - span.start > 16 and span.stop < c.q_len:
                out = out.index_fill(2, torch.tensor([span.stop], device=out.device), 0)
        return out, lse


@fault(needs=("ragged",))
class ragged_shared_page_is_read_only_once(EngineKernel):
    def live_slots(self, c, b, queries):
        j = super().live_slots(c, b, queries)
        if c.cu_seqlens_q is None or b == 0:
            return j
        return j[self.page(c, b, j // c.k.shape[2]) != c.block_table[0, 0]]


@fault(cause="option_ignored", needs=("prefix",))
class prefix_lens_ignored(EngineKernel):
    def prepare(self, c):
        c.prefix_lens = None


@fault(cause="prefix_off_by_one", needs=("prefix",))
class prefix_one_long(EngineKernel):
    def prefix(self, c, b):
        return super().prefix(c, b) + 1


@fault(cause="first_batch_row", needs=("prefix", "batch"))
class prefix_from_first_batch_row(EngineKernel):
    def prefix(self, c, b):
        return super().prefix(c, 0)


@fault(needs=("prefix", "window"))
class prefix_exempt_from_window_too(EngineKernel):
    def in_window(self, c, b, j, position):
        inside = super().in_window(c, b, j, position)
        return inside if c.prefix_lens is None else inside | (j < self.prefix(c, b))


@fault(needs=("prefix", "kv_len"), keys=33)
class prefix_lost_in_tiles_past_the_diagonal(EngineKernel):
    def in_past(self, c, b, j, position):
        return super().in_past(c, b, j, position) & (j // 32 <= (position // 32).clamp(min=0))


@fault(cause="option_ignored", needs=("tree",))
class tree_mask_ignored_when_causal(EngineKernel):
    def prepare(self, c):
        c.tree_mask = None if c.causal else c.tree_mask


@fault(cause="tree_transposed", needs=("tree",))
class tree_mask_transposed(EngineKernel):
    def tree(self, c, b):
        return super().tree(c, b).mT


@fault(cause="first_batch_row", needs=("tree", "batch"))
class tree_mask_from_first_batch_row(EngineKernel):
    def tree(self, c, b):
        return super().tree(c, 0)


@fault(needs=("tree",))
class tree_mask_at_end_of_padded_cache(EngineKernel):
    def in_tree(self, c, b, j, n):
        return super().in_tree(c, b, j, n if c.block_table is not None else c.k.shape[2])


@fault(needs=("tree", "q_len"), keys=33)
class tree_mask_packed_in_32_bits(EngineKernel):
    def tree(self, c, b):
        return super().tree(c, b)[..., self.arange(c, c.q_len) % 32]


@fault(needs=("quantised",))
class token_scales_from_start_of_their_page(EngineKernel):
    def token_scales(self, c, scale, b, slots):
        return super().token_scales(c, scale, b, slots if c.block_table is None else slots - slots % scale.shape[2])


@fault(needs=("quantised",))
class v_takes_the_token_scales_of_k(EngineKernel):
    def prepare(self, c):
        if c.k_scale is not None and c.k_scale.ndim == 4:
            c.v_scale = c.k_scale


@fault(needs=("quantised", "layout"))
class token_scales_of_v_assumed_contiguous(EngineKernel):
    def prepare(self, c):
        if c.v_scale is not None and c.v_scale.ndim == 4:
            _, heads, slots, _ = c.v_scale.shape
            c.v_scale = c.v_scale.as_strided(c.v_scale.shape, (heads * slots, slots, 1, 1))


@fault(cause="first_batch_row", needs=("alibi", "batch"))
class slopes_from_first_batch_row(EngineKernel):
    def slopes(self, c, b):
        return super().slopes(c, 0)


@fault(needs=("window", "freed"), source="vllm-project/vllm#30887")
class freed_slots_read_with_weight_zero(EngineKernel):
    def live_slots(self, c, b, queries):
        return self.slots(c, b)


@fault(needs=("window", "freed"))
class freed_slots_read_from_start_of_tile(EngineKernel):
    def live_slots(self, c, b, queries):
        live, j = super().live_slots(c, b, queries), self.slots(c, b)
        return j[j >= live[0] // 16 * 16] if len(live) else live


@fault(cause="option_ignored", needs=("chunk",))
class chunk_ignored_in_decode(EngineKernel):
    def prepare(self, c):
        c.chunk = None if c.q_len == 1 else c.chunk


@fault(cause="chunk_slides", needs=("chunk",))
class chunk_as_sliding_window(EngineKernel):
    def in_chunk(self, c, b, j, position):
        return j > position - c.chunk


@fault(cause="top_left_causal", needs=("chunk",))
class chunk_of_query_index(EngineKernel):
    def in_chunk(self, c, b, j, position):
        return super().in_chunk(c, b, j, position - position[:1])


@fault(needs=("chunk",))
class chunk_counted_from_end_of_row(EngineKernel):
    def in_chunk(self, c, b, j, position):
        last = position[-1:] if len(position) else 0
        return super().in_chunk(c, b, last - j, last - position)


@fault(needs=("chunk", "kv_len"), keys=18)
class chunk_rounded_up_to_whole_tiles(EngineKernel):
    def prepare(self, c):
        if c.chunk is not None and c.chunk > 16:
            c.chunk += -c.chunk % 16
