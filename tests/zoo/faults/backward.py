"""The forward pass is right and a gradient is not."""

from math import inf, nan

import torch

from ..kernel import BackwardOnly, Kernel, zero_if_empty
from ..registry import fault
from ..tensors import misread, on_gradient, read_as_contiguous, rounded, with_gradient_of


@fault(cause="wrong_scale", needs=("grads",))
class dq_scaled_twice(Kernel):
    def queries(self, c):
        return on_gradient(super().queries(c), lambda dq: dq * self.scale(c))


@fault(cause="wrong_scale", needs=("grads", "scale"))
class dk_uses_default_scale(Kernel):
    def keys(self, c):
        return on_gradient(super().keys(c), lambda dk: dk * (c.head_dim**-0.5 / c.scale if c.scale else 1))


@fault(cause="softcap_derivative_missing", needs=("grads", "softcap"))
class softcap_derivative_missing(Kernel):
    def cap(self, c, s):
        return with_gradient_of(super().cap(c, s), s)


@fault(cause="row_term_missing", needs=("grads",))
class softmax_derivative_lacks_row_sum(Kernel):
    def total(self, c, weights):
        return super().total(c, weights).detach()


@fault(cause="top_left_causal", needs=("grads", "causal"))
class backward_causal_top_left(BackwardOnly):
    def in_past(self, c):
        return c.j <= c.i


@fault(cause="option_ignored", needs=("grads", "window"))
class backward_ignores_window(BackwardOnly):
    def prepare_backward(self, c):
        c.window = None


@fault(cause="option_ignored", needs=("grads", "sinks"))
class backward_ignores_sinks(BackwardOnly):
    def prepare_backward(self, c):
        c.sinks = None


@fault(needs=("grads", "alibi", "kv_lens"))
class backward_alibi_ignores_kv_lens(BackwardOnly):
    def distance(self, c):
        return (c.i + c.kv_len - c.q_len - c.j).abs()


@fault(cause="kv_heads_tiled", needs=("grads", "heads"), source="XunhaoLai/native-sparse-attention-triton#27")
class dk_summed_over_tiled_heads(Kernel):
    def keys(self, c):
        return with_gradient_of(super().keys(c), c.k.float().repeat(1, c.group, 1, 1))


@fault(cause="group_not_summed", needs=("grads",), source="marin-community/levanter#449")
class dv_not_summed_over_group(Kernel):
    def values(self, c):
        first_of_group = (c.arange(c.heads) % c.group == 0)[:, None, None]
        return on_gradient(super().values(c), lambda dv: dv * first_of_group)


@fault(needs=("grads",), source="XunhaoLai/native-sparse-attention-triton#27")
class dp_cuts_values_to_head_dim(Kernel):
    def mix(self, c, p, v):
        carrier = p.detach() @ v + p @ (v.detach() * (c.arange(c.v_dim) < c.head_dim))
        return with_gradient_of(p @ v, carrier)


@fault(needs=("grads", "v_dim"), source="Dao-AILab/flash-attention#2552")
class dv_columns_misplaced_when_dims_differ(Kernel):
    def values(self, c):
        v, whole = super().values(c), c.v_dim // 32 * 32
        if c.v_dim == c.head_dim or whole in (0, c.v_dim):
            return v
        return on_gradient(v, lambda dv: torch.cat([dv[..., :whole], dv[..., : c.v_dim - whole]], -1))


@fault(needs=("grads", "q_len"))
class dv_misses_partial_query_tile(Kernel):
    def mix(self, c, p, v):
        counted = c.i < max(32, c.q_len // 32 * 32)
        return torch.where(counted, p @ v, p @ v.detach())


@fault(needs=("grads", "kv_len"), keys=129)
class dq_keeps_only_last_key_tile(Kernel):
    """A store where an atomic add should be."""

    def logits(self, c, q, k):
        in_last_tile = c.j >= (c.kv_len - 1) // 128 * 128
        return torch.where(in_last_tile, super().logits(c, q, k), super().logits(c, q.detach(), k))


@fault(needs=("grads", "mask", "q_len", "logits"))
class dq_nan_in_half_tile_with_low_lse(Kernel):
    """Padding scores of 0 give exp(0 - lse), which overflows once the LSE is below -88.7."""

    def run(self, c):
        if c.mask is not None and c.q_len % 128 == 64:
            c.q = on_gradient(c.q, lambda dq: dq.masked_fill((lse < -88.7) & (lse > -inf), nan))
        out, lse = super().run(c)
        return out, lse


@fault(needs=("grads", "kv_lens"))
class dk_of_cache_tail_not_cleared(Kernel):
    def keys(self, c):
        k = super().keys(c)
        return k if c.kv_lens is None else on_gradient(k, lambda dk: dk.where(self.in_cache(c).mT, 1e-3))


@fault(needs=("grads", "dtype"))
class lse_saved_for_backward_in_bfloat16(Kernel):
    """Fair for bfloat16 input at most, and too coarse for the other dtypes."""

    def attend(self, c, s, v):
        out, lse = super().attend(c, s, v)
        saved = zero_if_empty(lse.detach())
        return on_gradient(out, lambda grad: grad * (saved - rounded(saved, torch.bfloat16)).exp()), lse


@fault(cause="bias_scaled", needs=("grads", "bias"))
class dbias_scaled(Kernel):
    def add_bias(self, c, s):
        return s + on_gradient(c.bias.float(), lambda dbias: dbias * self.scale(c))


@fault(cause="first_batch_row", needs=("grads", "bias"))
class dbias_not_summed_over_batch(Kernel):
    def add_bias(self, c, s):
        if c.bias.dim() == 4 and len(c.bias) == c.batch:
            return super().add_bias(c, s)
        first = (c.arange(c.batch) == 0)[:, None, None, None]
        return s + on_gradient(c.bias.float().expand(c.score_shape), lambda dbias: dbias * first)


@fault(needs=("grads", "bias"))
class dbias_zero_unless_q_needs_gradient(Kernel):
    def prepare(self, c):
        if c.bias is not None and not c.q.requires_grad:
            c.bias = on_gradient(c.bias, torch.zeros_like)


@fault(needs=("grads",))
class dv_zero_unless_k_needs_gradient(Kernel):
    def prepare(self, c):
        if not c.k.requires_grad:
            c.v = on_gradient(c.v, torch.zeros_like)


@fault(cause="strides_ignored", needs=("grads", "layout"), source="Dao-AILab/flash-attention#355")
class upstream_gradient_assumed_contiguous(Kernel):
    def store(self, c, out):
        return on_gradient(super().store(c, out), read_as_contiguous)


@fault(cause="strides_ignored", needs=("grads", "layout"), source="facebookresearch/xformers#282")
class upstream_gradient_stride_0_taken_as_1(Kernel):
    """`out.sum().backward()` sends such a gradient."""

    def store(self, c, out):
        return on_gradient(super().store(c, out), lambda g: misread(g, [s or 1 for s in g.stride()]))


@fault(cause="strides_ignored", needs=("grads", "layout"), source="Dao-AILab/flash-attention#818")
class dv_laid_out_like_k(Kernel):
    def prepare(self, c):
        if c.k.is_contiguous() and not c.v.is_contiguous() and c.v.transpose(1, 2).is_contiguous():
            c.v = on_gradient(c.v, lambda dv: dv.transpose(1, 2).reshape(dv.shape))


@fault(needs=("grads",))
class backward_uses_latest_forwards_lse(Kernel):
    """The LSE lives in a workspace that every call shares."""

    def softmax(self, c, s):
        p, lse = super().softmax(c, s)
        own = self.workspace = zero_if_empty(lse.detach())
        return on_gradient(p, lambda dp: dp * (own - self.workspace).exp()), lse


@fault(needs=("grads", "scale"))
class backward_uses_latest_forwards_scale(Kernel):
    def queries(self, c):
        own = self.latest = self.scale(c)
        return on_gradient(super().queries(c), lambda dq: dq * (self.latest / own if own else 1))
