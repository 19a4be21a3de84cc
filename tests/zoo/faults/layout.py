"""Strides, offsets and the memory round a tensor."""

import torch

from ..kernel import Kernel
from ..registry import fault
from ..tensors import addresses, misread, peek, read_as_contiguous, with_gradient_of


@fault(cause="strides_ignored", needs=("layout",), source="torch-spyre/torch-spyre#4331")
class q_assumed_contiguous(Kernel):
    def prepare(self, c):
        c.q = read_as_contiguous(c.q)


@fault(cause="strides_ignored", needs=("layout",))
class k_last_stride_assumed_1(Kernel):
    def prepare(self, c):
        c.k = misread(c.k, (*c.k.stride()[:3], 1))


@fault(cause="strides_ignored", needs=("layout",))
class v_read_with_strides_of_k(Kernel):
    def prepare(self, c):
        if c.k.shape == c.v.shape:
            c.v = misread(c.v, c.k.stride())


@fault(cause="strides_ignored", needs=("layout", "mask"), source="pytorch/pytorch#112577")
class masked_path_assumes_contiguous_v(Kernel):
    def prepare(self, c):
        if c.mask is not None:
            c.v = read_as_contiguous(c.v)


@fault(cause="strides_ignored", needs=("layout", "mask"))
class mask_assumed_contiguous(Kernel):
    def prepare(self, c):
        if c.mask is not None:
            c.mask = read_as_contiguous(c.mask)


@fault(cause="strides_ignored", needs=("layout", "bias"))
class bias_last_stride_assumed_1(Kernel):
    def prepare(self, c):
        if c.bias is not None:
            c.bias = misread(c.bias, (*c.bias.stride()[:-1], 1))


@fault(cause="strides_ignored", needs=("layout",))
class overlapping_q_rows_spread_out(Kernel):
    def prepare(self, c):
        batch, head, row, channel = c.q.stride()
        if channel == 1 and 0 < row < c.head_dim:
            c.q = misread(c.q, (batch, head, c.head_dim, 1))


@fault(cause="strides_ignored", needs=("layout",))
class stride_0_taken_as_unset(Kernel):
    def prepare(self, c):
        if 0 in c.k.stride():
            c.k = read_as_contiguous(c.k)


@fault(needs=("layout",))
class v_pointer_rounded_down_to_16_bytes(Kernel):
    def prepare(self, c):
        excess = c.v.storage_offset() % (16 // c.v.element_size())
        if excess:
            c.v = with_gradient_of(peek(c.v, addresses(c.v) - excess), c.v)


@fault(needs=("layout",))
class packed_qkv_reads_k_as_v(Kernel):
    """Tensors that share an allocation are taken to be the same tensor."""

    def prepare(self, c):
        shared = c.k.untyped_storage().data_ptr() == c.v.untyped_storage().data_ptr()
        if shared and c.k.shape == c.v.shape:
            c.v = with_gradient_of(c.k, c.v)


@fault(cause="key_dropped", needs=("layout", "mask", "kv_len"), keys=33, source="pytorch/pytorch#191937")
class broadcast_k_with_mask_loses_lone_key(Kernel):
    def rules(self, c):
        yield from super().rules(c)
        if c.mask is not None and 0 in c.k.stride() and c.kv_len > 32 and c.kv_len % 32 == 1:
            yield c.j < c.kv_len - 1


@fault(needs=("layout",), source="Dao-AILab/flash-attention#772")
class k_offset_wraps_in_int32(Kernel):
    def prepare(self, c):
        if c.k.untyped_storage().nbytes() > 2**31 * c.k.element_size():
            c.k = with_gradient_of(peek(c.k, addresses(c.k).to(torch.int32).long()), c.k)


@fault()
class reads_one_row_past_v(Kernel):
    """The row has weight 0, so it shows only if the memory there holds NaN or inf."""

    def mix(self, c, p, v):
        if c.kv_len % 16 == 0:
            return p @ v
        row = addresses(c.v, shape=(c.batch, c.kv_heads, 1, c.v_dim)) + c.kv_len * c.v.stride(2)
        return p @ v + 0 * self.for_each_query_head(c, peek(c.v, row))


@fault(needs=("layout",))
class reads_gap_after_each_k_row(Kernel):
    """Only q is padded with zeros to 8 channels; k's padding is whatever lies between its rows."""

    def logits(self, c, q, k):
        s = super().logits(c, q, k)
        if c.head_dim % 8 == 0 or c.k.stride(3) != 1 or c.k.is_contiguous():
            return s
        gap = peek(c.k, addresses(c.k, shape=(*c.k.shape[:3], 1)) + c.head_dim)
        return s + 0 * self.for_each_query_head(c, gap).mT


@fault(needs=("alibi",))
class alibi_slopes_read_from_start_of_storage(Kernel):
    def prepare(self, c):
        if c.alibi_slopes is not None:
            c.alibi_slopes = c.alibi_slopes.as_strided((c.heads,), (1,), 0)


@fault(needs=("layout", "heads"))
class axes_of_q_guessed_from_their_sizes(Kernel):
    def prepare(self, c):
        if c.heads == c.q_len and c.q.transpose(1, 2).is_contiguous():
            c.q = c.q.transpose(1, 2)
