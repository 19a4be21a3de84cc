"""The three correct kernels: how each finds its sequences, and which keywords it takes."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from .steps import Attention, Block, per_head


def lengths(cumulative):
    return [end - start for start, end in pairwise(cumulative.tolist())]


def dispatch(path, base, arguments):
    call = path(**arguments)
    if not call.applies():
        call = base(**arguments)
    call.prepare()
    return call.run()


class Dense(Attention):
    """Correct attention over a padded batch, forward and backward."""

    def __post_init__(self):
        super().__post_init__()
        self.batch, self.q_len, self.kv_len = self.q.shape[0], self.q.shape[2], self.k.shape[2]

    def run(self):
        length = None if self.kv_lens is None else self.kv_lens.long().reshape(-1, 1, 1, 1)
        return self.result(*self.attend(Block.of(self.q, self.k, self.v, length)))

    @classmethod
    def kernel(cls):
        def attention(
            q, k, v, *, causal=False, scale=None, mask=None, bias=None, kv_lens=None, key_mask=None, window=None,
            chunk=None, softcap=None, alibi_slopes=None, sinks=None, return_lse=False,
        ):  # fmt: skip
            return dispatch(cls, Dense, {
                "q": q, "k": k, "v": v, "causal": causal, "scale": scale, "mask": mask, "bias": bias,
                "kv_lens": kv_lens, "key_mask": key_mask, "window": window, "chunk": chunk, "softcap": softcap,
                "alibi_slopes": alibi_slopes, "sinks": sinks, "return_lse": return_lse,
            })  # fmt: skip

        return attention


@dataclass
class Packed(Attention):
    """Correct attention over sequences laid end to end, forward and backward."""

    cu_seqlens: Tensor | None = None
    cu_seqlens_k: Tensor | None = None

    def __post_init__(self):
        super().__post_init__()
        self.q_lens = lengths(self.cu_seqlens)
        self.k_lens = self.q_lens if self.cu_seqlens_k is None else lengths(self.cu_seqlens_k)
        self.batch, self.q_len, self.kv_len = len(self.q_lens), max(self.q_lens), max(self.k_lens)

    def run(self):
        pieces = zip(
            self.q.split(self.q_lens, 2), self.k.split(self.k_lens, 2), self.v.split(self.k_lens, 2), strict=True
        )
        outs = [self.attend(Block.of(q, k, v, sequence=s))[0] for s, (q, k, v) in enumerate(pieces)]
        return torch.cat(outs, 2).to(self.dtype)

    @classmethod
    def kernel(cls):
        def attention(q, k, v, *, cu_seqlens, cu_seqlens_k=None, causal=False, window=None, scale=None, softcap=None):
            return dispatch(cls, Packed, {
                "q": q, "k": k, "v": v, "cu_seqlens": cu_seqlens, "cu_seqlens_k": cu_seqlens_k, "causal": causal,
                "window": window, "scale": scale, "softcap": softcap,
            })  # fmt: skip

        return attention


def stored_as(values, dtype, scale):
    """[B,Hkv,L,D] values as a cache of that dtype holds them."""
    if scale is None or values.dtype == dtype:
        return values.to(dtype)
    values = values.float() / per_head(scale)
    return (values.round().clamp(-128, 127) if dtype == torch.int8 else values.clamp(-448, 448)).to(dtype)


@dataclass
class Cache(Attention):
    """Correct attention over a KV cache that may be paged, quantised and appended to. Forward only."""

    block_table: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    k_new: Tensor | None = None
    v_new: Tensor | None = None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None

    def __post_init__(self):
        super().__post_init__()
        self.paged, self.ragged = self.block_table is not None, self.cu_seqlens_q is not None
        self.page_size = self.k.shape[2]
        self.fp8 = self.k.dtype == torch.float8_e4m3fn
        self.appended = 0 if self.k_new is None else self.k_new.shape[2]
        self.k_lens = [n + self.appended for n in self.kv_lens.tolist()]
        self.q_lens = lengths(self.cu_seqlens_q) if self.ragged else [self.q.shape[2]] * len(self.k_lens)
        self.batch, self.q_len, self.kv_len = len(self.k_lens), max(self.q_lens), max(self.k_lens)

    def address(self, s, slots):
        """The page (or cache row) of each of sequence s's slots, and the offset in it."""
        if not self.paged:
            return torch.full_like(slots, s), slots
        return self.block_table[s].long()[slots // self.page_size], slots % self.page_size

    def write_address(self, s, slots):
        return self.address(s, slots)

    def append(self):
        for store, new, scale in (self.k, self.k_new, self.k_scale), (self.v, self.v_new, self.v_scale):
            new = stored_as(new, store.dtype, scale)
            for s, end in enumerate(self.k_lens):
                page, offset = self.write_address(s, torch.arange(end - self.appended, end))
                store[page, :, offset] = new[s].transpose(0, 1)

    def read(self, store, scale, address):
        page, offset = address
        values = store[page, :, offset].transpose(0, 1)[None].float()
        return values if scale is None else values * per_head(scale)

    def block(self, s, q):
        address = self.address(s, torch.arange(self.k_lens[s]))
        k, v = self.read(self.k, self.k_scale, address), self.read(self.v, self.v_scale, address)
        return Block.of(q, k, v, sequence=s)

    @torch.no_grad()
    def run(self):
        if self.appended:
            self.append()
        axis = 2 if self.ragged else 0
        queries = self.q.split(self.q_lens if self.ragged else 1, axis)
        outs, lses = zip(*(self.attend(self.block(s, q)) for s, q in enumerate(queries)), strict=True)
        return self.result(torch.cat(outs, axis), torch.cat(lses, axis))

    @classmethod
    def kernel(cls):
        def attention(
            q, k, v, *, kv_lens, block_table=None, cu_seqlens_q=None, k_new=None, v_new=None, k_scale=None,
            v_scale=None, causal=False, window=None, softcap=None, alibi_slopes=None, sinks=None, scale=None,
            return_lse=False,
        ):  # fmt: skip
            return dispatch(cls, Cache, {
                "q": q, "k": k, "v": v, "kv_lens": kv_lens, "block_table": block_table, "cu_seqlens_q": cu_seqlens_q,
                "k_new": k_new, "v_new": v_new, "k_scale": k_scale, "v_scale": v_scale, "causal": causal,
                "window": window, "softcap": softcap, "alibi_slopes": alibi_slopes, "sinks": sinks, "scale": scale,
                "return_lse": return_lse,
            })  # fmt: skip

        return attention
