"""Grouped heads, head and batch counts, and head dimensions."""

from ..kernel import Kernel
from ..registry import fault


@fault(cause="kv_heads_tiled", needs=("heads",))
class kv_heads_tiled(Kernel):
    def kv_head(self, c):
        return c.arange(c.heads) % c.kv_heads


@fault(cause="first_kv_head")
class groups_all_read_first_kv_head(Kernel):
    def kv_head(self, c):
        return super().kv_head(c) * (c.group == 1)


@fault(needs=("heads", "group"))
class group_divided_by_a_shift(Kernel):
    def kv_head(self, c):
        return (c.arange(c.heads) >> (c.group.bit_length() - 1)).clamp(max=c.kv_heads - 1)


@fault(cause="first_batch_row")
class grouped_decode_reads_first_batch_row(Kernel):
    def prepare(self, c):
        if c.q_len == 1 and c.group > 1:
            c.v = c.v[:1].expand_as(c.v)


@fault(needs=("heads", "group"))
class group_heads_past_8_unwritten(Kernel):
    def store(self, c, out):
        return super().store(c, out.masked_fill((c.arange(c.heads) % c.group >= 8)[:, None, None], 0))


@fault(needs=("heads",))
class head_index_wraps_at_256(Kernel):
    def queries(self, c):
        return super().queries(c)[:, c.arange(c.heads) % 256]


@fault(needs=("batch",))
class batch_rows_past_64_unwritten(Kernel):
    def store(self, c, out):
        return super().store(c, out.masked_fill((c.arange(c.batch) >= 64)[:, None, None, None], 0))


@fault(needs=("head_dim",))
class head_dim_rounded_down_to_8(Kernel):
    def logits(self, c, q, k):
        used = max(8, c.head_dim // 8 * 8)
        return super().logits(c, q[..., :used], k[..., :used])


@fault(needs=("head_dim",))
class channels_past_128_ignored(Kernel):
    def logits(self, c, q, k):
        return super().logits(c, q[..., :128], k[..., :128])


@fault()
class values_cut_to_head_dim(Kernel):
    def values(self, c):
        return super().values(c).masked_fill(c.arange(c.v_dim) >= c.head_dim, 0)


@fault(needs=("v_dim", "dtype"))
class odd_v_dim_loses_last_channel_in_half(Kernel):
    """Halves are stored two at a time."""

    def store(self, c, out):
        if c.q.element_size() == 2 and c.v_dim > 2:
            out = out.masked_fill(c.arange(c.v_dim) >= c.v_dim // 2 * 2, 0)
        return super().store(c, out)
