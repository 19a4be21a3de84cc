"""Side effects, state kept between calls, and the output's form."""

from itertools import count

import torch

from ..kernel import Kernel
from ..registry import fault
from ..tensors import on_gradient, overwrite, with_gradient_of


@fault()
class q_scaled_in_place(Kernel):
    def prepare(self, c):
        given, c.q = c.q, c.q.clone()
        overwrite(given, c.q * self.scale(c))


@fault(needs=("mask", "causal"))
class causal_folded_into_callers_mask(Kernel):
    def prepare(self, c):
        if c.causal and c.kv_lens is None and c.mask is not None and c.mask.shape[-2:] == c.score_shape[2:]:
            given, c.mask = c.mask, c.mask.clone()
            overwrite(given, c.mask & self.in_past(c))


@fault(needs=("kv_lens",))
class cache_tail_zeroed_in_place(Kernel):
    def prepare(self, c):
        if c.kv_lens is not None:
            given, c.v = c.v, c.v.clone()
            overwrite(given, c.v * self.in_cache(c).mT)


@fault(needs=("grads",))
class backward_overwrites_upstream_gradient(Kernel):
    def store(self, c, out):
        def use_as_scratch(grad):
            original = grad.clone()
            overwrite(grad, original * out.detach())
            return original

        return on_gradient(super().store(c, out), use_as_scratch)


@fault()
class output_aliases_v_for_one_key(Kernel):
    def store(self, c, out):
        out = super().store(c, out)
        return c.v if c.kv_len == 1 and not out.requires_grad and torch.equal(out, c.v) else out


@fault()
class output_buffer_reused(Kernel):
    buffer = None

    def store(self, c, out):
        out, old = super().store(c, out), self.buffer
        if out.requires_grad:
            return out
        if old is not None and (old.shape, old.dtype, old.device) == (out.shape, out.dtype, out.device):
            return old.copy_(out)
        self.buffer = out
        return out


@fault(needs=("dtype",))
class output_left_in_float32(Kernel):
    def store(self, c, out):
        return out


@fault(needs=("dtype", "bias"))
class output_promoted_by_float32_bias(Kernel):
    def store(self, c, out):
        return out.to(c.dtype if c.bias is None else torch.promote_types(c.dtype, c.bias.dtype))


@fault()
class single_query_axis_squeezed(Kernel):
    def store(self, c, out):
        return super().store(c, out).squeeze(2)


class CoarseCache(Kernel):
    """Remembers one option from the last call, and reuses it while the shapes stay the same."""

    option: str
    shapes = remembered = None

    def prepare(self, c):
        if getattr(c, self.option) is None:
            return
        if self.shapes != (c.q.shape, c.k.shape):
            self.shapes, self.remembered = (c.q.shape, c.k.shape), getattr(c, self.option)
            if torch.is_tensor(self.remembered):
                self.remembered = self.remembered.clone()
        setattr(c, self.option, self.remembered)


@fault(needs=("window",))
class window_cached_by_shape(CoarseCache):
    option = "window"


@fault(needs=("scale",))
class scale_cached_by_shape(CoarseCache):
    option = "scale"


@fault(needs=("alibi",), source="ml-explore/mlx#3071")
class alibi_slopes_cached_by_shape(CoarseCache):
    option = "alibi_slopes"


@fault(needs=("empty_rows",))
class empty_rows_keep_previous_output(Kernel):
    previous = None

    def run(self, c):
        out, lse = super().run(c)
        if self.previous is not None and self.previous.shape == out.shape:
            out = with_gradient_of(torch.where(lse.isneginf(), self.previous, out), out)
        self.previous = out.detach().clone()
        return out, lse


@fault()
class last_row_lost_one_call_in_three(Kernel):
    """Stands in for a race."""

    def __init__(self):
        self.calls = count(1)

    def store(self, c, out):
        if next(self.calls) % 3 == 0:
            out = out.masked_fill(c.i == c.q_len - 1, 0)
        return super().store(c, out)


@fault()
class keys_cached_by_identity(Kernel):
    latest = (None, None)

    def keys(self, c):
        if self.latest[0] is not c.k or c.k.requires_grad:
            self.latest = c.k, super().keys(c)
        return self.latest[1]
