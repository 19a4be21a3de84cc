"""Value ranges and precision."""

from math import inf

import torch

from ..kernel import Kernel, row_max
from ..registry import fault
from ..tensors import on_gradient, rounded, with_gradient_of


@fault(needs=("logits",))
class maximum_not_subtracted(Kernel):
    def shift(self, c, top):
        return torch.zeros_like(top)


@fault(needs=("logits",))
class running_maximum_starts_at_zero(Kernel):
    def shift(self, c, top):
        return top.clamp(min=0)


@fault(needs=("logits",), source="flashinfer-ai/flashinfer#4401")
class running_maximum_starts_at_minus_50000(Kernel):
    def shift(self, c, top):
        return top.clamp(min=-5e4)


@fault(needs=("logits",))
class maximum_includes_hidden_keys(Kernel):
    def scores(self, c):
        s = super().scores(c)
        c.top_before_masking = row_max(s)
        return s

    def shift(self, c, top):
        return super().shift(c, torch.maximum(top, c.top_before_masking))


@fault(needs=("logits",))
class hidden_keys_score_minus_10000(Kernel):
    def hide(self, c, s):
        empty = row_max(super().hide(c, s)) == -inf
        return super().hide(c, s, fill=-1e4).masked_fill(empty, -inf)


@fault()
class mask_subtracts_1e4(Kernel):
    def hide(self, c, s):
        hidden = super().hide(c, s)
        return torch.where(hidden == -inf, s - 1e4, s).masked_fill(row_max(hidden) == -inf, -inf)


@fault(needs=("bias",))
class bias_staged_in_float16(Kernel):
    def add_bias(self, c, s):
        return s + rounded(c.bias.float(), torch.float16)


@fault(needs=("grads",))
class upstream_gradient_staged_in_float16(Kernel):
    def store(self, c, out):
        return on_gradient(out.to(c.dtype), lambda dout: dout.half().to(c.dtype) if c.dtype == torch.bfloat16 else dout)


@fault(needs=("logits",))
class logits_saturate_at_float16_max(Kernel):
    def logits(self, c, q, k):
        return super().logits(c, q, k).clamp(-65504, 65504)


@fault(needs=("dtype",))
class bfloat16_values_pass_through_float16(Kernel):
    """Values above 65,504 overflow, and those below 6e-5 lose precision."""

    def values(self, c):
        v = super().values(c)
        return with_gradient_of(v.half().float(), v) if c.dtype == torch.bfloat16 else v


@fault()
class nan_key_skipped(Kernel):
    """A comparison with NaN is false, so the key is taken for a hidden one."""

    def softmax(self, c, s):
        return super().softmax(c, torch.where(s > -inf, s, -inf))


@fault()
class nan_output_replaced_by_zero(Kernel):
    def store(self, c, out):
        return super().store(c, out.masked_fill(out.isnan(), 0))


@fault()
class epsilon_in_denominator(Kernel):
    def total(self, c, weights):
        total = super().total(c, weights)
        return total + 1e-4 * (total > 0)


@fault()
class small_weights_skipped(Kernel):
    def mix(self, c, p, v):
        return p.masked_fill(p < 1e-5 * row_max(p), 0) @ v


@fault(needs=("dtype",))
class float32_matmul_in_tf32(Kernel):
    """float16 has TF32's precision."""

    def logits(self, c, q, k):
        if c.dtype == torch.float32:
            q, k = rounded(q, torch.float16), rounded(k, torch.float16)
        return super().logits(c, q, k)


@fault(needs=("dtype",))
class weights_rounded_to_bfloat16(Kernel):
    """Fair for bfloat16 input, and too coarse for the other dtypes."""

    def mix(self, c, p, v):
        return rounded(p, torch.bfloat16) @ v


def running_sum_in(dtype, terms):
    """Add along the last axis, rounding after each step. Long rows go in 256 steps, to stay fast."""
    steps = terms.detach().split(-(-terms.shape[-1] // 256), -1)
    total = torch.zeros_like(terms[..., :1], dtype=dtype)
    for step in steps:
        total = (total + step.sum(-1, keepdim=True)).to(dtype)
    return total.float()


@fault(needs=("dtype", "kv_len"))
class denominator_accumulated_in_half(Kernel):
    def total(self, c, weights):
        exact = super().total(c, weights)
        if c.dtype == torch.float32 or c.kv_len == 0:
            return exact
        return with_gradient_of(running_sum_in(c.dtype, weights), exact)


@fault(needs=("dtype", "kv_len"))
class output_accumulated_in_half(Kernel):
    def mix(self, c, p, v):
        if c.dtype == torch.float32:
            return p @ v
        out, step = p.new_zeros(*p.shape[:-1], c.v_dim), max(4, c.kv_len // 256)
        for weights, values in zip(p.detach().split(step, -1), v.detach().split(step, -2), strict=True):
            out = (out + weights @ values).to(c.dtype)
        return with_gradient_of(out.float(), p @ v)
