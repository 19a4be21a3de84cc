"""Masks, biases and lengths: their sense, rank, broadcast axes and dtype."""

import torch

from ..kernel import Kernel
from ..registry import fault
from ..tensors import with_gradient_of


@fault(cause="inverted_mask", needs=("mask",))
class mask_inverted(Kernel):
    def prepare(self, c):
        if c.mask is not None:
            c.mask = ~c.mask


@fault(cause="first_batch_row", needs=("mask",))
class mask_from_first_batch_row(Kernel):
    def prepare(self, c):
        if c.mask is not None and c.mask.dim() == 4:
            c.mask = c.mask[:1]


@fault(cause="first_head", needs=("bias",))
class bias_from_first_head(Kernel):
    def prepare(self, c):
        if c.bias is not None and c.bias.dim() >= 3:
            c.bias = c.bias[..., :1, :, :]


@fault(needs=("mask",))
class rank_3_mask_indexed_by_batch(Kernel):
    def prepare(self, c):
        if c.mask is not None and c.mask.dim() == 3:
            c.mask = c.mask[c.arange(c.batch) % len(c.mask), None]


@fault(needs=("mask",))
class rank_1_mask_raises(Kernel):
    def prepare(self, c):
        if c.mask is not None and c.mask.dim() == 1:
            raise IndexError("Dimension out of range (expected to be in range of [-1, 0], but got -2)")


@fault(needs=("mask",))
class mask_not_broadcast_over_keys(Kernel):
    """A mask of width 1 is padded to the key count instead."""

    def prepare(self, c):
        if c.mask is not None and c.mask.shape[-1] == 1:
            c.mask = c.mask | (c.j > 0)


@fault(cause="option_ignored", needs=("mask", "causal"))
class causal_fast_path_skips_mask(Kernel):
    def prepare(self, c):
        if c.causal and c.q_len == c.kv_len:
            c.mask = None


@fault(cause="option_ignored", needs=("mask", "key_mask"))
class inference_path_skips_key_mask(Kernel):
    def prepare(self, c):
        if c.mask is not None and not any(x.requires_grad for x in (c.q, c.k, c.v)):
            c.key_mask = None


@fault(needs=("bias", "dtype"))
class float32_bias_read_as_half(Kernel):
    def prepare(self, c):
        if c.bias is not None and c.bias.element_size() > c.q.element_size():
            halves = c.bias.detach().flatten().clone(memory_format=torch.contiguous_format).view(c.dtype)
            c.bias = with_gradient_of(halves[: c.bias.numel()].view(c.bias.shape).float(), c.bias)


@fault(needs=("key_mask",))
class key_mask_reduced_to_a_length(Kernel):
    """Right only if all the padding is on the right."""

    def prepare(self, c):
        if c.key_mask is not None:
            c.key_mask = c.j < c.key_mask.sum(-1, keepdim=True)


@fault(needs=("key_mask", "causal"))
class right_padding_moves_causal_diagonal(Kernel):
    def in_past(self, c):
        if c.key_mask is None:
            return super().in_past(c)
        padding = (c.key_mask.flip(-1).cumsum(-1) == 0).sum(-1)
        return c.j <= self.position(c) - padding[:, None, None, None]


@fault(cause="inverted_mask", needs=("key_mask",))
class key_mask_inverted(Kernel):
    def prepare(self, c):
        if c.key_mask is not None:
            c.key_mask = ~c.key_mask


@fault(cause="option_ignored", needs=("kv_lens",), source="meta-pytorch/gpt-fast#233")
class kv_lens_ignored(Kernel):
    def prepare(self, c):
        c.kv_lens = None


@fault(cause="first_batch_row", needs=("kv_lens",))
class kv_lens_from_first_batch_row(Kernel):
    def prepare(self, c):
        if c.kv_lens is not None:
            c.kv_lens = c.kv_lens[:1]


@fault(needs=("kv_lens",))
class kv_lens_inclusive(Kernel):
    def in_cache(self, c):
        return c.j <= self.length(c)


@fault(needs=("mask", "q_len", "kv_len"), keys=64)
class mask_tile_taken_as_full_from_its_border(Kernel):
    def prepare(self, c):
        if c.mask is not None and c.mask.ndim > 1 and min(c.mask.shape[-2:]) >= 64:
            c.mask = c.mask.clone(memory_format=torch.contiguous_format)
            tile = c.mask[..., :64, :64]
            tile |= (tile[..., ::63, :] & tile[..., ::63].mT).all(-1, keepdim=True).all(-2, keepdim=True)


@fault(needs=("mask", "q_len", "kv_len"), keys=16)
class lower_triangular_mask_taken_for_causal(Kernel):
    def prepare(self, c):
        square = c.mask is not None and c.mask.shape[-2:] == (c.kv_len, c.kv_len) and c.kv_len >= 16
        if square and not c.mask.triu(1).any() and c.mask.diagonal(0, -2, -1).all():
            c.mask = c.j <= c.i
