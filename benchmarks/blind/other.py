"""Faults that depend on the values, on the memory layout or on the structure of a mask."""

from dataclasses import replace
from math import inf

import torch

from .bases import Dense
from .calls import BF16, F16, dense_call, ints, spans
from .registry import fault
from .steps import row_max
from .tools import on_gradient, round_down, tiled, with_gradient_of


def tokens_first(x):
    """The same values, laid out as [B,L,H,D]."""
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def late_outlier():
    call = dense_call(F16, (1, 1), (2, 400), 64)
    call.k[0, 0, 300] = 1.5 * call.q[0, 0, 0]
    return call


@fault("other", late_outlier)
class LazyRescaleOfSum(Dense):
    """When a tile in the main loop raises the maximum over 256-fold, the output is rescaled but the sum is not."""

    def applies(self):
        return self.half and self.kv_len > 256

    def total(self, b, weights):
        tiles = tiled(weights.detach(), 128).double()
        sums, tops = tiles.sum(-1), tiles.amax(-1).cummax(-1).values
        running = sums[..., :2].sum(-1)
        for t in range(2, sums.shape[-1]):
            jump = (tops[..., t] / tops[..., t - 1]).nan_to_num(nan=1, posinf=1)
            running = running * torch.where(jump > 256, jump, 1) + sums[..., t]
        return with_gradient_of(running.float()[..., None], super().total(b, weights))


def additive_padding():
    bias = torch.where(spans(24, (8, 24)), 0, -60000).to(F16)
    return dense_call(F16, (2, 2), (24, 24), 32, causal=True, bias=bias[:, None, None])


@fault("other", additive_padding)
class FiniteMaskValue(Dense):
    """The causal mask writes -50000, so hidden keys win in a row whose bias is lower than that throughout."""

    def applies(self):
        return self.causal and self.bias is not None

    def masked(self, b):
        scores = super().masked(b)
        return scores.masked_fill((row_max(scores) > -inf) & (b.key > b.position), -50000)


def unlike_strides():
    call = dense_call(F16, (4, 2), (8, 30), 64)
    return replace(call, k=tokens_first(call.k))


@fault("other", unlike_strides)
class ValuesWithKeyStrides(Dense):
    """The bulk-copy path builds one descriptor for K and V, so a V laid out unlike K is read with K's strides."""

    def applies(self):
        dense = all(x.is_contiguous() or x.transpose(1, 2).is_contiguous() for x in (self.k, self.v))
        return self.half and self.head_dim % 64 == 0 and self.k.shape == self.v.shape and dense

    def prepare(self):
        self.v = self.v.as_strided(self.k.shape, self.k.stride())


def offset_keys():
    call = dense_call(F16, (2, 2), (8, 64), 64)
    buffer = torch.cat([torch.zeros(4, dtype=F16), call.k.flatten()])
    return replace(call, k=buffer[4:].view_as(call.k))


@fault("other", offset_keys)
class UnalignedKeyLoad(Dense):
    """The 16-byte load path checks K's strides but not its pointer, whose low bits the load ignores."""

    def applies(self):
        vectorised = self.k.stride(3) == 1 and all(stride % 8 == 0 for stride in self.k.stride()[:3])
        return self.half and vectorised and self.kv_len >= 64 and self.k.storage_offset() % 8 != 0

    def prepare(self):
        self.k = self.k.as_strided(self.k.shape, self.k.stride(), round_down(self.k.storage_offset(), 8))


def transposed_gradient():
    call = dense_call(F16, (4, 2), (20, 20), 32, backward=True)
    return replace(call, grad_out=tokens_first(call.grad_out))


@fault("other", transposed_gradient)
class GradientWithQueryStrides(Dense):
    """With a contiguous q, backward takes any dO without gaps to be contiguous, even one laid out as [B,L,H,D]."""

    def applies(self):
        return self.backward and self.half and self.q.is_contiguous()

    def result(self, out, lse):
        def misread(grad):
            swapped = grad.transpose(1, 2)
            return swapped.view(grad.shape) if swapped.is_contiguous() else grad

        out = on_gradient(out.to(self.dtype), misread)
        return super().result(out, lse)


def massive_channel():
    call = dense_call(F16, (1, 1), (4, 8), 128)
    call.q[..., 0] = 300
    call.k[..., 0] = torch.linspace(100, 400, 8)
    return call


@fault("other", massive_channel)
class SaturatedDots(Dense):
    """In float16, q.k saturates at 65504 before it is scaled, which flattens rows with massive activations."""

    def applies(self):
        return self.dtype == F16 and self.head_dim >= 64

    def dots(self, b):
        return super().dots(b).clamp(-65504, 65504)


@fault("other", lambda: dense_call(F16, (2, 1), (64, 64), 64, gain=12, softcap=50.0))
class ShortTanhSeries(Dense):
    """For large soft caps, tanh below 0.625 is a series cut off one term early, which errs only on large scores."""

    def applies(self):
        return self.half and self.softcap is not None and self.softcap >= 20

    def capped(self, b, scores):
        x = scores / self.softcap
        near = x.clamp(-0.625, 0.625)
        return self.softcap * torch.where(x.abs() < 0.625, near - near**3 / 3, x.tanh())


def distant_keys():
    options = {"key_mask": spans(300, (0, 40)), "alibi_slopes": torch.full((2,), 0.5), "sinks": torch.ones(2)}
    return dense_call(F16, (2, 1), (4, 300), 32, return_lse=True, **options)


@fault("other", distant_keys)
class SinkOutsideMaximum(Dense):
    """The sink is left out of the row maximum, so its exponential overflows when every score lies far below it."""

    def applies(self):
        return self.sinks is not None

    def peak(self, scores):
        keys_peak = row_max(scores)
        return torch.where(keys_peak > -inf, keys_peak, super().peak(scores))


def low_scores_after_padding():
    call = dense_call(F16, (2, 1), (4, 100), 64, key_mask=spans(100, (70, 100)))
    call.q[..., 0], call.k[..., 0] = 12, -12
    return call


@fault("other", low_scores_after_padding)
class ZeroMaximumAfterPadding(Dense):
    """A wholly masked first tile leaves the running maximum at 0, so low scores underflow in float16 weights."""

    def applies(self):
        return self.dtype == F16 and self.kv_len > 64 and (self.key_mask is not None or self.mask is not None)

    def weights(self, scores, peak):
        weights = super().weights(scores, peak)
        stuck = (row_max(scores[..., :64]) == -inf) & (peak < 0)
        shrink = peak.clamp(-80, 0).exp()
        stored = (weights.detach() * shrink).half().float() / shrink
        return torch.where(stuck, with_gradient_of(stored, weights), weights)


def expanded_keys():
    call = dense_call(F16, (2, 1), (1, 40), 32, batch=3, kv_lens=ints([25, 40, 33]))
    return replace(call, k=call.k[:1].expand_as(call.k), v=call.v[:1].expand_as(call.v))


@fault("other", expanded_keys)
class BroadcastBatchLength(Dense):
    """Keys expanded over the batch, as in beam search, are loaded once, up to batch row 0's length."""

    def applies(self):
        return self.batch > 1 and self.k.stride(0) == 0 and self.kv_lens is not None

    def visible(self, b):
        return super().visible(b) & (b.key < self.kv_lens[0])


def tiny_gradient():
    call = dense_call(BF16, (2, 1), (32, 64), 64, backward=True)
    return replace(call, grad_out=call.grad_out * 2**-22)


@fault("other", tiny_gradient)
class ScoreGradientInHalf(Dense):
    """The bfloat16 backward stages dS in float16, where the small gradients of an unscaled loss underflow."""

    def applies(self):
        return self.backward and self.dtype == BF16 and self.head_dim >= 64

    def dots(self, b):
        return on_gradient(super().dots(b), lambda grad: grad.half().float())


def global_token():
    index = torch.arange(192)
    mask = (index[:, None] - index).abs() <= 8
    mask[20] = True
    return dense_call(F16, (2, 2), (192, 192), 32, mask=mask)


@fault("other", global_token)
class TileJudgedByEdges(Dense):
    """A 64 by 64 tile is skipped as empty when the mask hides its first and last rows, whatever lies between."""

    def applies(self):
        return self.mask is not None and self.q_len >= 64 and self.kv_len > 64

    def prepare(self):
        mask = self.mask.expand(*self.mask.shape[:-2], self.q_len, self.kv_len)
        rows_seen = tiled(mask, 64).any(-1)
        first = round_down(torch.arange(self.q_len), 64)
        run = rows_seen[..., first, :] | rows_seen[..., (first + 63).clamp(max=self.q_len - 1), :]
        self.mask = mask & run[..., torch.arange(self.kv_len) // 64]
