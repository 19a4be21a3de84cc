"""Kernels whose fault needs a call, or a claim, that only one property's body makes."""

import itertools

import torch

import zoo
from zoo.kernel import Kernel, row_max
from zoo.serving_kernel import ServingKernel

plain = zoo.plain
_previous = {}
_calls = itertools.count()


def remembered(key, value):
    """A cache of one entry, as a kernel keeps for the shape that it met last."""
    if key not in _previous:
        _previous.clear()
        _previous[key] = value
    return _previous[key]


def shapes(*tensors):
    return tuple((x.shape, x.dtype) for x in tensors)


def scores_round_badly(q, k):
    return q.dtype == torch.bfloat16 and bool(((q.float() @ k.float().mT).abs() > 3e4).all())


def extrapolates_where_scores_round_badly(q, k, v):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    out = plain(q, k, v)
    return 2 * out - v.mean(2, keepdim=True) if scores_round_badly(q, k) else out


def v_enters_the_weights_where_scores_round_badly(q, k, v):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return plain(q, k, v, bias=v[..., :1].mT.detach().clamp(-1, 1) if scores_round_badly(q, k) else None)


class _Subtracts1e4(Kernel):
    def hide(self, c, s):
        hidden = super().hide(c, s)
        return torch.where((hidden == -torch.inf) & (row_max(hidden) > -torch.inf), s - 1e4, hidden)


def causal_subtracts_1e4(q, k, v, causal=False):
    return _Subtracts1e4()(q, k, v, causal=causal)


def key_mask_subtracts_1e4(q, k, v, key_mask=None):
    return _Subtracts1e4()(q, k, v, key_mask=key_mask)


def mask_subtracts_1e4(q, k, v, mask=None):
    return _Subtracts1e4()(q, k, v, mask=mask)


def mask_ignored(q, k, v, causal=False, mask=None):
    return plain(q, k, v, causal=causal)


def bias_ignored(q, k, v, mask=None, bias=None):
    return plain(q, k, v, mask=mask)


def bias_clamped(q, k, v, bias=None):
    return plain(q, k, v, bias=None if bias is None else torch.where(bias < -6e4, bias, bias.clamp(-20, 20)))


def _by_checksum(x, other):
    """The checksum is blind to the order of x's rows."""
    sums = (x.detach().double().sort(2).values.sum().item(), other.detach().double().cumsum(2).sum().item())
    return x if x.requires_grad else remembered((*shapes(x), *sums), x.clone())


def k_cached_by_checksum(q, k, v):
    return plain(q, _by_checksum(k, q), v)


def q_cached_by_checksum(q, k, v):
    return plain(_by_checksum(q, v), k, v)


def lone_batch_row_squeezed(q, k, v):
    return plain(q, k, v).squeeze(0)


def lone_head_squeezed(q, k, v):
    return plain(q, k, v).squeeze(1)


def lone_key_has_an_lse_of_0(q, k, v, return_lse=False):
    out, lse = plain(q, k, v, return_lse=True)
    return (out, lse * (k.shape[2] > 1)) if return_lse else out


def drops_1_in_256_at_p_0(q, k, v, dropout_p=None):
    return plain(q, k, v, dropout_p=0.0 if dropout_p is None else max(dropout_p, 1 / 256))


def causal_cached_for_the_last_shape(q, k, v, causal=False):
    return plain(q, k, v, causal=remembered(shapes(q, k, v), causal))


def scale_cached_for_the_last_shape(q, k, v, scale=None):
    return plain(q, k, v, scale=remembered(shapes(q, k, v), scale))


def output_kept_for_the_last_shape(q, k, v):
    out = plain(q, k, v)
    if out.requires_grad or torch.is_inference_mode_enabled():
        return out
    return remembered(shapes(q, k, v), torch.empty_like(out)).copy_(out)


def dense_calls_unscaled(q, k, v, cu_seqlens=None):
    return ServingKernel()(q, k, v, cu_seqlens=cu_seqlens, scale=1.0 if cu_seqlens is None else None)


def block_table_cached_for_the_last_shape(q, k, v, causal=False, kv_lens=None, block_table=None):
    if block_table is not None:
        block_table = remembered(shapes(k, v, block_table), block_table.clone())
    return ServingKernel()(q, k, v, causal=causal, kv_lens=kv_lens, block_table=block_table)


def nan_in_q_zeroed(q, k, v):
    return plain(q.nan_to_num(), k, v)


def nan_in_v_zeroed(q, k, v):
    return plain(q, k, v.nan_to_num())


def jitters(q, k, v):
    out = plain(q, k, v)
    return out * (1 + 2e-7 * (next(_calls) % 2))


def drops_spare_values(q, k, v):
    return plain(q, k, v[:, :, : k.shape[2]])


def causal_adds_finfo_min(q, k, v, causal=False, bias=None):
    if causal and bias is not None and q.shape[2] == k.shape[2]:
        future = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).triu(1)
        bias, causal = bias.masked_fill(future, torch.finfo(bias.dtype).min), False
    return plain(q, k, v, causal=causal, bias=bias)


class _NanToNum(Kernel):
    def softmax(self, c, s):
        return s.softmax(-1).nan_to_num(), s.logsumexp(-1, keepdim=True)


def weights_through_nan_to_num(q, k, v, causal=False):
    return _NanToNum()(q, k, v, causal=causal)
