"""A correct kernel for packed sequences and KV caches. It cuts a call into dense ones, one a sequence."""

from itertools import pairwise
from types import SimpleNamespace

import torch

from .kernel import Call, Kernel


class ServingKernel:
    """Steps take the call's arguments as `c`, and a batch row's index as `b`."""

    dense = Kernel()

    def __call__(
        self, q, k, v, *, causal=False, scale=None, window=None, return_lse=False, kv_lens=None,
        cu_seqlens=None, cu_seqlens_k=None, kv_starts=None, cache_rows=None, block_table=None,
        k_new=None, v_new=None, rotary_cos=None, rotary_sin=None, rotary_interleaved=False,
        k_scale=None, v_scale=None,
    ):  # fmt: skip
        c = SimpleNamespace(
            q=q, k=k, v=v, causal=causal, scale=scale, window=window, kv_lens=kv_lens,
            cu_seqlens=cu_seqlens, cu_seqlens_k=cu_seqlens_k, kv_starts=kv_starts, cache_rows=cache_rows,
            block_table=block_table, k_new=k_new, v_new=v_new, rotary_cos=rotary_cos, rotary_sin=rotary_sin,
            rotary_interleaved=rotary_interleaved, k_scale=k_scale, v_scale=v_scale,
            batch=q.shape[0], q_len=q.shape[2],
        )  # fmt: skip
        self.prepare(c)
        out, lse = self.run(c)
        out = out.to(q.dtype)
        return (out, lse.detach().squeeze(-1)) if return_lse else out

    def prepare(self, c):
        """A place to tamper with the arguments."""

    def run(self, c):
        if c.cu_seqlens is not None:
            return self.join([self.sequence(c, *spans) for spans in self.spans(c)], dim=2)
        if c.kv_lens is None:
            return self.attend(c, c.q, c.k, c.v)
        if c.k_new is not None:
            for b in range(c.batch):
                self.append(c, b)
        return self.join([self.row(c, b) for b in range(c.batch)], dim=0)

    def attend(self, c, q, k, v):
        return self.dense.run(Call(q, k, v, causal=c.causal, scale=c.scale, window=c.window))

    def join(self, parts, dim):
        outs, lses = zip(*parts, strict=True)
        return torch.cat(outs, dim), torch.cat(lses, dim)

    # Packed sequences

    def spans(self, c):
        """Each sequence's slice of the queries and of the keys."""
        key_bounds = c.cu_seqlens if c.cu_seqlens_k is None else c.cu_seqlens_k
        pairs = zip(pairwise(c.cu_seqlens.tolist()), pairwise(key_bounds.tolist()), strict=True)
        return [(slice(*queries), slice(*keys)) for queries, keys in pairs]

    def sequence(self, c, queries, keys):
        return self.attend(c, c.q[:, :, queries], c.k[:, :, keys], c.v[:, :, keys])

    # Reading the cache

    def row(self, c, b):
        slots = self.slots(c, b)
        return self.attend(c, self.queries(c, b)[None], self.keys(c, b, slots), self.values(c, b, slots))

    def start(self, c, b):
        return 0 if c.kv_starts is None else int(c.kv_starts[b])

    def end(self, c, b):
        return int(c.kv_lens[b]) + (0 if c.k_new is None else c.q_len)

    def slots(self, c, b):
        return torch.arange(self.end(c, b), device=c.q.device)[self.start(c, b) :]

    def page(self, c, b, index):
        return c.block_table[b, index].long()

    def locate(self, c, b, slots):
        """Where row b's slots are: indices along the cache's first axis and along its length axis."""
        if c.block_table is not None:
            page_size = c.k.shape[2]
            return self.page(c, b, slots // page_size), slots % page_size
        return torch.full_like(slots, b if c.cache_rows is None else int(c.cache_rows[b])), slots

    def read(self, c, cache, scale, b, slots):
        rows, offsets = self.locate(c, b, slots)
        return self.dequantise(cache[rows, :, offsets].transpose(0, 1), scale)[None]

    def dequantise(self, stored, scale):
        return stored.float() if scale is None else stored.float() * scale[:, None, None]

    def keys(self, c, b, slots):
        return self.read(c, c.k, c.k_scale, b, slots)

    def values(self, c, b, slots):
        return self.read(c, c.v, c.v_scale, b, slots)

    # Appending

    def new_slots(self, c, b):
        return int(c.kv_lens[b]) + torch.arange(c.q_len, device=c.q.device)

    def destination(self, c, b):
        return self.locate(c, b, self.new_slots(c, b))

    def append(self, c, b):
        self.write(c, c.k, b, self.new_keys(c, b))
        self.write(c, c.v, b, c.v_new[b])

    def write(self, c, cache, b, new):
        rows, offsets = self.destination(c, b)
        cache[rows, :, offsets] = new.transpose(0, 1).to(cache.dtype)

    # Rotary embedding

    def queries(self, c, b):
        return self.rotate(c, c.q[b], b)

    def new_keys(self, c, b):
        return self.rotate(c, c.k_new[b], b)

    def rotary_positions(self, c, b):
        return self.new_slots(c, b)

    def rotary_pairs(self, c, half):
        if c.rotary_interleaved:
            return slice(0, 2 * half, 2), slice(1, 2 * half, 2)
        return slice(0, half), slice(half, 2 * half)

    def rotate(self, c, x, b):
        if c.rotary_cos is None:
            return x
        positions = self.rotary_positions(c, b)
        cos, sin = c.rotary_cos[positions].float(), c.rotary_sin[positions].float()
        first, second = self.rotary_pairs(c, cos.shape[-1])
        x = x.float()
        turned = x.clone()
        turned[..., first] = x[..., first] * cos - x[..., second] * sin
        turned[..., second] = x[..., first] * sin + x[..., second] * cos
        return turned
