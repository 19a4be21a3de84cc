"""Correct kernels that round differently. A finding against any of them is a false alarm."""

from collections.abc import Callable
from math import e, inf, log, log2

import torch
from torch.nn.functional import pad

from .engine_kernel import AlibiByKeyIndex, EngineKernel, SinksLeftOutOfLse
from .kernel import Call, Kernel, normalise, row_max, zero_if_empty
from .serving_kernel import ServingKernel
from .tensors import on_gradient, rounded, with_gradient_of

LOG2_E = log2(e)


def tiles(length, smallest, most):
    """Slices that cover `length`. They grow with it, so that Python loops stay short."""
    size = smallest
    while size * most < length:
        size *= 2
    return [slice(start, start + size) for start in range(0, max(length, 1), size)]


def softmax_with_lse(s):
    shift = zero_if_empty(row_max(s))
    weights = (s - shift).exp()
    return normalise(weights, weights.sum(-1, keepdim=True), shift)


class Eager(Kernel):
    """As model code does it: every intermediate tensor, and its gradient, is in the input dtype."""

    def logits(self, c, q, k):
        return rounded((q @ k.mT).to(c.dtype).float() * self.scale(c), c.dtype)

    def cap(self, c, s):
        squashed = rounded(torch.tanh(rounded(s / c.softcap, c.dtype)), c.dtype)
        return rounded(squashed * c.softcap, c.dtype)

    def add_bias(self, c, s):
        return rounded(s + c.bias, torch.promote_types(c.dtype, c.bias.dtype))

    def mix(self, c, p, v):
        return p.to(c.dtype).float() @ v


class Float64Inside(Kernel):
    precision = torch.float64


class PrescaledQ(Kernel):
    def logits(self, c, q, k):
        return rounded(q * self.scale(c), c.dtype) @ k.mT


class Fused(Kernel):
    """Softmax, dropout and the product with V in one step. A sink is one more key, whose value is 0."""

    def attend(self, c, s, v):
        if c.sinks is not None:
            s = torch.cat([s, self.sink(c).expand(*s.shape[:-1], 1)], -1)
            v = pad(v, (0, 0, 0, 1))
        keep = s.new_ones(()).expand(s.shape)
        if c.dropout_p:
            keep = pad(self.dropout(c, keep[..., : c.kv_len]), (0, s.shape[-1] - c.kv_len))
        return self.fused(c, s, keep, v)

    def fused(self, c, s, keep, v):
        p, lse = softmax_with_lse(s)
        return (p * keep) @ v, lse


class ManualSoftmax(Fused):
    """The subtraction, exp, sum and division each round to the input dtype."""

    def fused(self, c, s, keep, v):
        shift = zero_if_empty(row_max(s))
        weights = rounded(rounded(s - shift, c.dtype).exp(), c.dtype)
        p, _ = normalise(weights, rounded(weights.sum(-1, keepdim=True), c.dtype), shift)
        return (rounded(p, c.dtype) * keep) @ v, s.detach().logsumexp(-1, keepdim=True)


class Exp2(Fused):
    def fused(self, c, s, keep, v):
        s = s * LOG2_E
        shift = zero_if_empty(row_max(s))
        weights = (s - shift).exp2()
        return normalise((weights * keep) @ v, weights.sum(-1, keepdim=True), shift * log(2))


class OnlineSoftmax(Fused):
    def exp(self, x):
        return x.exp()

    def accumulate(self, c, out, weights, v):
        return out + weights @ v

    def fused(self, c, s, keep, v):
        top = s.new_full((*s.shape[:-1], 1), -inf)
        total, out = torch.zeros_like(top), s.new_zeros(*s.shape[:-1], c.v_dim)
        for tile in tiles(s.shape[-1], smallest=16, most=8):
            previous, top = top, torch.maximum(top, row_max(s[..., tile]))
            shift = zero_if_empty(top)
            rescale, weights = self.exp(previous - shift), self.exp(s[..., tile] - shift)
            total = total * rescale + weights.sum(-1, keepdim=True)
            out = self.accumulate(c, out * rescale, weights * keep[..., tile], v[:, :, tile])
        return normalise(out, total, shift)


class SplitKV(Fused):
    def fused(self, c, s, keep, v):
        outs, lses = [], []
        for split in tiles(s.shape[-1], smallest=4, most=6):
            out, lse = super().fused(c, s[..., split], keep[..., split], v[:, :, split])
            outs.append(out)
            lses.append(lse)
        _, merged = softmax_with_lse(torch.cat(lses, -1))
        shift = zero_if_empty(merged)
        return sum(out * (lse - shift).exp() for out, lse in zip(outs, lses, strict=True)), merged


class _Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, forward, c, ds_dtype, s, keep, v):
        out, lse = forward(c, s, keep, v)
        ctx.dtype, ctx.ds_dtype = c.dtype, ds_dtype
        ctx.save_for_backward(s, keep, v, rounded(out, c.dtype), lse)
        ctx.mark_non_differentiable(lse)
        return out, lse

    @staticmethod
    def backward(ctx, d_out, _):
        s, keep, v, out, lse = ctx.saved_tensors
        p = (s - zero_if_empty(lse)).exp()
        d_s = p * ((d_out @ v.mT) * keep - (d_out * out).sum(-1, keepdim=True))
        return None, None, None, rounded(d_s, ctx.ds_dtype), None, rounded(p * keep, ctx.dtype).mT @ d_out


class FlashBackward(OnlineSoftmax):
    """Recomputes P from the LSE, uses the rounded output, and rounds P and dS before their matmuls."""

    def ds_dtype(self, c):
        return c.dtype

    def fused(self, c, s, keep, v):
        return _Recompute.apply(super().fused, c, self.ds_dtype(c), s, keep, v)


class CapAppliedLast(FlashBackward):
    """As FlashAttention 2 with a soft cap: backward rounds dS * slope * scale / cap, then multiplies by the cap."""

    def ds_dtype(self, c):
        return c.dtype if c.softcap is None else self.precision

    def logits(self, c, q, k):
        products = q @ k.mT
        if c.softcap is not None:
            products = on_gradient(products, lambda grad: rounded(grad / c.softcap, c.dtype) * c.softcap)
        return products * self.scale(c)


class _ScaledWeights(OnlineSoftmax):
    def __init__(self, v_scale, dtype):
        self.v_scale, self.dtype = v_scale, dtype

    def accumulate(self, c, out, weights, v):
        return out + rounded(weights * self.v_scale[self.kv_head(c), None, None], self.dtype) @ v


class VScaleInWeights(ServingKernel):
    """As vLLM's Triton kernel: V stays as stored, and `v_scale` goes into the weights before they are rounded."""

    def values(self, c, b, slots):
        return self.read(c, c.v, None, b, slots)

    def attend(self, c, q, k, v):
        if c.v_scale is None:
            return super().attend(c, q, k, v)
        dense = _ScaledWeights(c.v_scale, c.q.dtype)
        return dense.run(Call(q, k, v, causal=c.causal, scale=c.scale, window=c.window))


def flush_to_zero(x):
    return x.masked_fill(x.abs() < torch.finfo(torch.float32).tiny, 0)


def truncating_matmul(total, a, b):
    """total + a @ b as tensor cores do it: exact chunks, each added with rounding towards zero."""
    for chunk in tiles(a.shape[-1], smallest=8, most=4):
        exact = total.double() + a[..., chunk].double() @ b[..., chunk, :].double()
        # float64 has 29 more mantissa bits than float32.
        total = (exact.view(torch.int64) & -(1 << 29)).view(torch.float64).float()
    return flush_to_zero(total)


class SimulatedGPU(FlashBackward):
    def logits(self, c, q, k):
        products = truncating_matmul(q.new_zeros(()), q.detach(), k.detach().mT)
        if q.requires_grad or k.requires_grad:
            products = with_gradient_of(products, q @ k.mT)
        return products * self.scale(c)

    def exp(self, x):
        # The hardware's exp2 is good to 2 units in the last place; losing the last bit is of that size.
        return flush_to_zero(((x * LOG2_E).exp2().view(torch.int32) & -2).view(torch.float32))

    def accumulate(self, c, out, weights, v):
        return truncating_matmul(out, rounded(weights, c.dtype), v)


class CachesKeys(Kernel):
    """Keeps the converted keys for as long as the tensor is the same one, and unchanged."""

    latest = (None, None, None)

    def keys(self, c):
        if self.latest[0] is not c.k or self.latest[1] != c.k._version or c.k.requires_grad:
            self.latest = c.k, c.k._version, super().keys(c)
        return self.latest[2]


def _through_int8(x):
    x = x.detach().float()
    step = (x.abs().amax(-1, keepdim=True) / 127).clamp(min=torch.finfo(torch.float32).tiny)
    return (x / step).round() * step


def int8_inside(q, k, v, *, causal=False, scale=None):
    """Right to about 1%, but outside any bound on rounding. Forward only."""
    return Kernel()(_through_int8(q), _through_int8(k), v.detach(), causal=causal, scale=scale).to(q.dtype)


def int8_inside_causal_ignored(q, k, v, *, causal=False, scale=None):
    return int8_inside(q, k, v, scale=scale)


CORRECT: dict[str, Callable] = {
    "plain": Kernel(),
    "serving": ServingKernel(),
    "eager": Eager(),
    "manual_softmax": ManualSoftmax(),
    "online_softmax": OnlineSoftmax(),
    "split_kv": SplitKV(),
    "exp2": Exp2(),
    "prescaled_q": PrescaledQ(),
    "float64_inside": Float64Inside(),
    "flash_backward": FlashBackward(),
    "caches_keys": CachesKeys(),
    "simulated_gpu": SimulatedGPU(),
    "cap_applied_last": CapAppliedLast(),
    "v_scale_in_weights": VScaleInWeights(),
    "engine": EngineKernel(),
    "sinks_left_out_of_lse": SinksLeftOutOfLse(),
    "alibi_by_key_index": AlibiByKeyIndex(),
}
QUANTISED: dict[str, Callable] = {f.__name__: f for f in (int8_inside, int8_inside_causal_ignored)}
