"""Sequences packed end to end."""

from math import nan

import torch

from ..kernel import Kernel
from ..registry import fault
from ..serving_kernel import ServingKernel
from ..tensors import on_gradient
from .positions import causal_top_left


@fault(cause="option_ignored", needs=("packed",))
class packed_boundaries_ignored(ServingKernel):
    def prepare(self, c):
        c.cu_seqlens = None


@fault(needs=("packed",))
class packed_sees_previous_sequences_last_key(ServingKernel):
    def sequence(self, c, queries, keys):
        return super().sequence(c, queries, slice(max(keys.start - 1, 0), keys.stop))


@fault(cause="option_ignored", needs=("packed",))
class packed_key_bounds_ignored_when_totals_match(ServingKernel):
    def prepare(self, c):
        if c.q_len == c.k.shape[2]:
            c.cu_seqlens_k = None


@fault(cause="top_left_causal", needs=("packed", "causal"))
class packed_causal_top_left(ServingKernel):
    def prepare(self, c):
        self.dense = Kernel() if c.cu_seqlens is None else causal_top_left()


@fault(cause="empty_rows_nan", needs=("packed", "empty_rows"), source="Dao-AILab/flash-attention#2568")
class packed_sequence_without_keys_nan(ServingKernel):
    def sequence(self, c, queries, keys):
        out, lse = super().sequence(c, queries, keys)
        return (out + nan if keys.start == keys.stop else out), lse


@fault(needs=("packed", "grads"), source="Dao-AILab/flash-attention#2568")
class packed_dk_unwritten_without_queries(ServingKernel):
    def prepare(self, c):
        if c.cu_seqlens is not None:
            unwritten = torch.zeros(c.k.shape[2], 1, dtype=torch.bool, device=c.k.device)
            for queries, keys in self.spans(c):
                unwritten[keys] = queries.start == queries.stop
            c.k = on_gradient(c.k, lambda dk: dk.masked_fill(unwritten, 1))


@fault(cause="key_dropped", needs=("packed",))
class packed_key_count_capped_by_first_sequence(ServingKernel):
    def sequence(self, c, queries, keys):
        longest = self.spans(c)[0][1].stop or c.k.shape[2]
        return super().sequence(c, queries, slice(keys.start, min(keys.stop, keys.start + longest)))


@fault(needs=("packed", "return_lse"))
class packed_lse_in_sequence_major_order(ServingKernel):
    def join(self, parts, dim):
        out, lse = super().join(parts, dim)
        return out, torch.cat([part.flatten() for _, part in parts]).view(lse.shape)
