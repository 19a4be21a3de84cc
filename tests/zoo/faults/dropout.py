"""Dropout: its rate, its scale, its randomness and its backward pass."""

import torch

from ..kernel import BackwardOnly, Kernel
from ..registry import fault
from ..tensors import on_gradient, with_gradient_of


@fault(cause="option_ignored", needs=("dropout",))
class dropout_ignored(Kernel):
    def dropout(self, c, p):
        return p


@fault(needs=("dropout",))
class dropout_not_rescaled(Kernel):
    def dropout(self, c, p):
        return p * self.kept(c)


@fault(needs=("dropout",))
class dropout_keeps_with_probability_p(Kernel):
    def kept(self, c):
        return c.noise < c.dropout_p


@fault(needs=("dropout",))
class dropout_rate_a_fifth_too_low(Kernel):
    def kept(self, c):
        return c.noise >= 0.8 * c.dropout_p


@fault(needs=("dropout",))
class dropout_before_softmax(Kernel):
    def rules(self, c):
        yield from super().rules(c)
        if c.dropout_p:
            yield self.kept(c)

    def dropout(self, c, p):
        return p


@fault(needs=("dropout",))
class dropout_applied_to_output(Kernel):
    def dropout(self, c, p):
        return p

    def mix(self, c, p, v):
        return torch.nn.functional.dropout(p @ v, c.dropout_p)


@fault(needs=("dropout",))
class dropout_mask_shared_by_heads(Kernel):
    def kept(self, c):
        return super().kept(c)[:, :1]


@fault(needs=("dropout", "kv_len"), keys=33)
class dropout_mask_repeats_every_32_keys(Kernel):
    def kept(self, c):
        return super().kept(c)[..., c.j % 32]


@fault(needs=("dropout",), source="Dao-AILab/flash-attention#2088")
class dropout_seed_constant(Kernel):
    def kept(self, c):
        noise = torch.rand(c.score_shape, generator=torch.Generator().manual_seed(0x5EED5))
        return noise.to(c.q.device) >= c.dropout_p


@fault(needs=("dropout",))
class dropout_ignores_manual_seed(Kernel):
    def __init__(self):
        self.generator = torch.Generator()

    def kept(self, c):
        return torch.rand(c.score_shape, generator=self.generator).to(c.q.device) >= c.dropout_p


@fault(needs=("dropout", "grads"))
class backward_draws_new_dropout_mask(BackwardOnly):
    def kept(self, c):
        return torch.rand_like(c.noise) >= c.dropout_p


@fault(needs=("dropout", "grads"), source="Dao-AILab/flash-attention#2439")
class backward_transposes_square_dropout_mask(BackwardOnly):
    def kept(self, c):
        return super().kept(c).mT if c.q_len == c.kv_len else super().kept(c)


@fault(needs=("dropout", "grads"), source="NVIDIA/apex#816")
class backward_scales_dropout_by_p(BackwardOnly):
    def dropout(self, c, p):
        return p * self.kept(c) * c.dropout_p


@fault(needs=("dropout", "grads"))
class dq_and_dk_ignore_dropout(Kernel):
    def dropout(self, c, p):
        return with_gradient_of(super().dropout(c, p), p)


@fault(needs=("dropout", "return_lse"))
class lse_sums_only_kept_weights(Kernel):
    def attend(self, c, s, v):
        out, lse = super().attend(c, s, v)
        return out, s.masked_fill(~self.kept(c), -torch.inf).logsumexp(-1, keepdim=True) if c.dropout_p else lse


@fault(needs=("dropout", "grads", "group"))
class backward_shares_dropout_mask_in_a_group(BackwardOnly):
    def kept(self, c):
        return super().kept(c)[:, self.kv_head(c) * c.group]


@fault(needs=("dropout", "grads", "bias"))
class dbias_lacks_dropout_scale(Kernel):
    def prepare(self, c):
        if c.bias is not None:
            c.bias = on_gradient(c.bias, lambda dbias: dbias * (1 - c.dropout_p))


@fault(needs=("dropout", "kv_len"), keys=129)
class dropout_mask_repeats_every_128_keys(Kernel):
    def kept(self, c):
        return super().kept(c)[..., c.j % 128]


@fault(needs=("dropout",))
class dropout_counter_is_row_plus_column(Kernel):
    def kept(self, c):
        line = torch.rand(c.batch, c.heads, c.q_len + c.kv_len, device=c.q.device)
        return line[..., c.i + c.j] >= c.dropout_p


@fault(needs=("dropout",))
class dropout_rate_rounded_down_to_5_bits(Kernel):
    def kept(self, c):
        return c.noise >= int(c.dropout_p * 32) / 32


@fault(needs=("dropout", "batch"))
class dropout_stream_wraps_at_32_heads(Kernel):
    def kept(self, c):
        return super().kept(c).flatten(0, 1)[c.arange(c.batch * c.heads) % 32].view(c.score_shape)


@fault(needs=("dropout", "kv_len"), keys=5)
class dropout_spares_keys_past_last_group_of_4(Kernel):
    def kept(self, c):
        return super().kept(c) | (c.j >= max(4, c.kv_len // 4 * 4))
