"""Causal masks, windows and ALiBi: everything that depends on where a query sits."""

import torch

from ..kernel import Kernel
from ..registry import fault


@fault(cause="option_ignored", needs=("causal",))
class causal_ignored(Kernel):
    def prepare(self, c):
        c.causal = False


@fault(cause="top_left_causal", needs=("causal",))
class causal_top_left(Kernel):
    def in_past(self, c):
        return c.j <= c.i


@fault(cause="top_left_causal", needs=("causal",), source="microsoft/onnxruntime#29020")
class causal_top_left_in_decode(Kernel):
    def in_past(self, c):
        return c.j <= c.i if c.q_len == 1 else super().in_past(c)


@fault(cause="top_left_causal", needs=("causal", "empty_rows"))
class causal_offset_never_negative(Kernel):
    def in_past(self, c):
        return c.j <= torch.maximum(self.position(c), c.i)


@fault(cause="causal_off_by_one", needs=("causal",))
class causal_sees_next_key(Kernel):
    def in_past(self, c):
        return c.j <= self.position(c) + 1


@fault(cause="causal_off_by_one", needs=("causal",))
class causal_hides_diagonal(Kernel):
    def in_past(self, c):
        return c.j < self.position(c)


@fault(needs=("causal", "kv_lens"))
class causal_aligned_to_cache_capacity(Kernel):
    def in_past(self, c):
        return c.j <= c.i + c.kv_len - c.q_len


@fault(cause="option_ignored", needs=("causal", "window"))
class window_replaces_causal(Kernel):
    def prepare(self, c):
        c.causal = c.causal and c.window is None


@fault(cause="window_off_by_one", needs=("window",), source="huggingface/transformers#39408")
class window_left_one_long(Kernel):
    def in_window(self, c, left, right):
        return super().in_window(c, None if left is None else left + 1, right)


@fault(cause="window_off_by_one", needs=("window",), source="microsoft/unilm#1612")
class window_left_one_short(Kernel):
    def in_window(self, c, left, right):
        return super().in_window(c, None if left is None else left - 1, right)


@fault(cause="window_off_by_one", needs=("window",))
class window_right_exclusive(Kernel):
    def in_window(self, c, left, right):
        return super().in_window(c, left, right and right - 1)


@fault(cause="window_sides_swapped", needs=("window",))
class window_sides_swapped(Kernel):
    def in_window(self, c, left, right):
        return super().in_window(c, right, left)


@fault(needs=("window",))
class window_left_zero_means_unbounded(Kernel):
    def in_window(self, c, left, right):
        return super().in_window(c, left or None, right)


@fault(needs=("window",))
class window_right_dropped_when_past_key_count(Kernel):
    """With more queries than keys, such a window still hides something from the first queries."""

    def in_window(self, c, left, right):
        return super().in_window(c, left, None if right is None or right >= c.kv_len else right)


@fault(cause="option_ignored", needs=("window",), source="EricLBuehler/mistral.rs#2094")
class window_ignored_in_decode(Kernel):
    def prepare(self, c):
        if c.q_len == 1:
            c.window = None


@fault(cause="option_ignored", needs=("alibi",))
class alibi_ignored(Kernel):
    def prepare(self, c):
        c.alibi_slopes = None


@fault(needs=("alibi",))
class alibi_rewards_future_keys(Kernel):
    def distance(self, c):
        return self.position(c) - c.j


@fault(needs=("alibi",))
class alibi_top_left(Kernel):
    def distance(self, c):
        return (c.i - c.j).abs()


@fault(needs=("alibi", "causal"), source="vllm-project/vllm#945")
class alibi_one_too_far_when_causal(Kernel):
    """A whole row moves by the same amount, so only the LSE or a sink can show it."""

    def distance(self, c):
        return super().distance(c) + int(c.causal)


@fault(needs=("alibi",))
class alibi_slope_of_kv_head(Kernel):
    def prepare(self, c):
        if c.alibi_slopes is not None:
            c.alibi_slopes = c.alibi_slopes[self.kv_head(c)]


@fault(needs=("window",))
class window_stored_in_16_bits(Kernel):
    def in_window(self, c, left, right):
        return super().in_window(c, left and left % 2**16, right)
