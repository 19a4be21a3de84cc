"""Faults that need the sizes of real models."""

import torch

from ..kernel import Kernel
from ..registry import fault
from ..serving_kernel import ServingKernel
from ..tensors import addresses, peek, with_gradient_of


@fault(needs=("dtype", "head_dim", "kv_len"), keys=1024, source="pytorch/pytorch#174861")
class half_decode_at_a_real_head_dim_counts_a_split_twice(Kernel):
    def mix(self, c, p, v):
        if c.dtype == torch.float16 and c.q_len == 1 and c.kv_len >= 1024 and c.head_dim in (64, 96, 128):
            p = p * (1 + (c.j < 256))
        return p @ v


@fault(needs=("dtype", "kv_len"), source="ggml-org/llama.cpp#12433")
class unnormalised_sum_overflows_float16(Kernel):
    def mix(self, c, p, v):
        out = p @ v
        if c.dtype != torch.float16:
            return out
        before_dividing = out.detach() / p.detach().amax(-1, keepdim=True).clamp(min=1e-30)
        return out.masked_fill(before_dividing.half().isinf(), torch.inf)


@fault(needs=("heads", "head_dim", "q_len", "kv_len"), keys=128)
class large_tile_path_is_half_as_large_again(Kernel):
    def store(self, c, out):
        is_large = c.heads >= 8 and c.head_dim >= 64 and min(c.q_len, c.kv_len) >= 128
        return super().store(c, out * 1.5 if is_large else out)


@fault(needs=("heads", "q_len"))
class tiles_past_one_for_each_multiprocessor_unwritten(Kernel):
    """A persistent scheduler that stops after its first wave, which is used only for long queries."""

    def store(self, c, out):
        if c.q_len >= 1024:
            per_head = -(-c.q_len // 128)
            tile = c.arange(c.batch * c.heads).view(c.batch, c.heads, 1, 1) * per_head + c.i // 128
            out = out.masked_fill(tile >= 132, 0)
        return super().store(c, out)


@fault(needs=("paged", "layout"), source="vllm-project/vllm#50427")
class page_offset_wraps_in_int32(ServingKernel):
    def prepare(self, c):
        if c.block_table is not None and c.v.untyped_storage().nbytes() > 2**31 * c.v.element_size():
            c.v = with_gradient_of(peek(c.v, addresses(c.v).to(torch.int32).long()), c.v)
