"""Rows with no visible key, and sequences of length 0 or 1."""

from math import inf, nan

import torch

from ..kernel import Kernel, row_max
from ..registry import fault
from ..tensors import on_gradient


def is_empty(lse):
    return lse == -inf


@fault(cause="empty_rows_nan", needs=("empty_rows",))
class empty_rows_nan(Kernel):
    def run(self, c):
        out, lse = super().run(c)
        return out.masked_fill(is_empty(lse), nan), lse


@fault(cause="empty_rows_mean", needs=("empty_rows",))
class empty_rows_average_values(Kernel):
    def softmax(self, c, s):
        p, lse = super().softmax(c, s)
        return p.masked_fill(is_empty(lse), 1 / max(c.kv_len, 1)), lse


@fault(cause="empty_rows_nan", needs=("empty_rows", "bias"))
class rows_emptied_by_bias_nan(Kernel):
    """The guard against empty rows looks at the masks and not at the scores."""

    def run(self, c):
        out, lse = super().run(c)
        unmasked = row_max(self.hide(c, out.new_zeros(c.score_shape))) == 0
        return out.masked_fill(is_empty(lse) & unmasked, nan), lse


@fault(cause="empty_rows_nan", needs=("empty_rows", "grads"))
class empty_rows_nan_in_dq(Kernel):
    def run(self, c):
        c.q = on_gradient(c.q, lambda dq: dq.masked_fill(is_empty(lse), nan))
        out, lse = super().run(c)
        return out, lse


@fault(cause="empty_rows_nan", needs=("empty_rows", "kv_lens"))
class zero_length_nan_unless_causal(Kernel):
    def store(self, c, out):
        if c.kv_lens is not None and not c.causal:
            out = out.masked_fill(self.length(c) == 0, nan)
        return super().store(c, out)


@fault(needs=("empty_rows", "kv_lens"))
class zero_length_reads_one_key(Kernel):
    def prepare(self, c):
        if c.kv_lens is not None:
            c.kv_lens = c.kv_lens.clamp(min=1)


@fault(needs=("kv_lens", "sinks"))
class one_token_sequence_skips_sink(Kernel):
    def sink(self, c):
        if c.sinks is None or c.kv_lens is None:
            return super().sink(c)
        return torch.where(self.length(c) == 1, -inf, super().sink(c))


@fault(needs=("empty_rows", "return_lse"), source="Dao-AILab/flash-attention#978")
class empty_rows_lse_plus_inf(Kernel):
    def store_lse(self, c, lse):
        return lse.masked_fill(is_empty(lse), inf)


@fault(needs=("empty_rows", "return_lse", "sinks"), source="ROCm/rocm-libraries#12229")
class empty_rows_lse_loses_sink(Kernel):
    def softmax(self, c, s):
        p, lse = super().softmax(c, s)
        return p, lse.masked_fill(is_empty(row_max(s)), -inf)
