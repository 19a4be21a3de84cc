"""The scale, the soft cap, the bias and sinks."""

from math import inf, log

import torch

from ..kernel import Kernel
from ..registry import fault


@fault(cause="option_ignored", needs=("scale",))
class scale_ignored(Kernel):
    def prepare(self, c):
        c.scale = None


@fault(cause="wrong_scale")
class default_scale_without_root(Kernel):
    def scale(self, c):
        return 1 / c.head_dim if c.scale is None else c.scale


@fault(cause="wrong_scale")
class default_scale_from_v_dim(Kernel):
    def scale(self, c):
        return c.v_dim**-0.5 if c.scale is None else c.scale


@fault(cause="wrong_scale", needs=("head_dim",))
class default_scale_from_padded_head_dim(Kernel):
    def scale(self, c):
        if c.scale is None and c.head_dim > 32:
            return (c.head_dim + -c.head_dim % 32) ** -0.5
        return super().scale(c)


@fault(cause="option_ignored", needs=("scale",))
class scale_zero_means_default(Kernel):
    def prepare(self, c):
        c.scale = c.scale or None


@fault(cause="wrong_scale", needs=("scale",))
class scale_loses_its_sign(Kernel):
    """What comes of giving q and k the scale's square root each."""

    def scale(self, c):
        return abs(super().scale(c))


@fault(needs=("scale", "causal"))
class causal_mask_applied_before_scale(Kernel):
    def hide(self, c, s):
        s = super().hide(c, s)
        return torch.where(self.in_past(c), s, -inf * self.scale(c)) if c.causal else s


@fault(cause="option_ignored", needs=("softcap",))
class softcap_ignored(Kernel):
    def prepare(self, c):
        c.softcap = None


@fault(cause="softcap_after_bias", needs=("softcap", "bias"), source="onnx/onnx#7865")
class softcap_after_bias(Kernel):
    def cap(self, c, s):
        return super().cap(c, s) if c.bias is None else s

    def add_bias(self, c, s):
        s = super().add_bias(c, s)
        return s if c.softcap is None else super().cap(c, s)


@fault(needs=("softcap",))
class softcap_clamps(Kernel):
    def cap(self, c, s):
        return s.clamp(-c.softcap, c.softcap)


@fault(needs=("softcap", "logits"))
class softcap_tanh_overflows(Kernel):
    """tanh written as (exp(2x) - 1) / (exp(2x) + 1) is inf / inf from x = 44.4."""

    def cap(self, c, s):
        return super().cap(c, s).masked_fill((2 * s / c.softcap).exp().isinf(), torch.nan)


@fault(cause="bias_scaled", needs=("bias",))
class bias_added_before_scale(Kernel):
    def add_bias(self, c, s):
        bias = c.bias.float()
        return s + torch.where(bias.isinf(), bias, bias * self.scale(c))


@fault(cause="option_ignored", needs=("bias",), source="ml-explore/mlx#2068")
class bias_ignored_in_decode(Kernel):
    def add_bias(self, c, s):
        # The product keeps the bias in the graph, so its gradient is wrong rather than missing.
        return s + 0 * c.bias.float().nan_to_num() if c.q_len == 1 else super().add_bias(c, s)


@fault(cause="option_ignored", needs=("bias", "alibi"))
class bias_replaces_alibi(Kernel):
    def prepare(self, c):
        if c.bias is not None:
            c.alibi_slopes = None


@fault(cause="option_ignored", needs=("sinks",))
class sinks_ignored(Kernel):
    def sink(self, c):
        return None


@fault(needs=("sinks",), source="ROCm/rocm-libraries#12227")
class sinks_scaled_like_scores(Kernel):
    def sink(self, c):
        return None if c.sinks is None else super().sink(c) * self.scale(c)


@fault(needs=("sinks", "kv_len"), keys=257, source="ROCm/rocm-libraries#12229")
class sink_counted_in_both_splits(Kernel):
    def prepare(self, c):
        if c.sinks is not None and c.kv_len > 256:
            c.sinks = c.sinks + log(2)


@fault(needs=("sinks",), source="sgl-project/sgl-kernel-xpu#254")
class sink_shared_by_group_in_decode(Kernel):
    def prepare(self, c):
        if c.sinks is not None and c.q_len == 1:
            c.sinks = c.sinks[self.kv_head(c) * c.group]


@fault(needs=("sinks", "softcap"))
class sinks_soft_capped(Kernel):
    def prepare(self, c):
        if c.sinks is not None and c.softcap is not None:
            c.sinks = self.cap(c, c.sinks)


@fault(cause="option_ignored", needs=("softcap",))
class softcap_truncated_to_integer_when_tested(Kernel):
    def cap(self, c, s):
        return super().cap(c, s) if int(c.softcap) else s


@fault(needs=("head_dim", "v_dim"))
class scores_use_only_v_dims_when_latent(Kernel):
    def logits(self, c, q, k):
        width = c.v_dim if c.head_dim > c.v_dim >= 128 else None
        return super().logits(c, q[..., :width], k[..., :width])


@fault(needs=("sinks",))
class sink_of_zero_taken_for_none(Kernel):
    def sink(self, c):
        sink = super().sink(c)
        return sink if sink is None else sink.masked_fill(sink == 0, -torch.inf)
