"""A correct kernel for the calls that serving engines make: ragged queries, chunks, prefixes, trees and more."""

from itertools import pairwise
from types import SimpleNamespace
from typing import ClassVar

import torch

from .kernel import Call
from .serving_kernel import ServingKernel


class EngineKernel(ServingKernel):
    """Visibility is worked out for one sequence `b` at a time, from `j`, its slots, and `position`, a column."""

    declarations: ClassVar = {
        "alibi_shapes": ["h", "bh"],
        "scale_shapes": ["head", "token"],
        "freed_behind_window": True,
    }

    def __call__(
        self, q, k, v, *, causal=False, scale=None, window=None, alibi_slopes=None, sinks=None, return_lse=False,
        kv_lens=None, kv_starts=None, block_table=None, k_new=None, v_new=None, k_scale=None, v_scale=None,
        cu_seqlens=None, cu_seqlens_k=None, cu_seqlens_q=None, chunk=None, prefix_lens=None, tree_mask=None,
    ):  # fmt: skip
        c = SimpleNamespace(**locals(), cache_rows=None, rotary_cos=None, batch=q.shape[0], q_len=q.shape[2])
        self.prepare(c)
        out, lse = self.run(c)
        out = out.to(q.dtype)
        return (out, lse.detach().squeeze(-1)) if return_lse else out

    def run(self, c):
        if c.cu_seqlens is not None:
            return self.join([self.packed(c, b, *spans) for b, spans in enumerate(self.spans(c))], dim=2)
        if c.cu_seqlens_q is not None:
            return self.join([self.cached(c, b, c.q[:, :, span]) for b, span in enumerate(self.query_spans(c))], dim=2)
        if c.kv_lens is None and c.batch > 8:
            return self.attend_to(c, slice(None), c.q, c.k, c.v, self.arange(c, c.k.shape[2]), c.k.shape[2])
        if c.kv_lens is None:
            c.kv_lens = torch.full((c.batch,), c.k.shape[2])
        for b in range(c.batch if c.k_new is not None else 0):
            self.append(c, b)
        return self.join([self.cached(c, b, c.q[b : b + 1]) for b in range(c.batch)], dim=0)

    def arange(self, c, n):
        return torch.arange(n, device=c.q.device)

    def query_spans(self, c):
        return [slice(*bounds) for bounds in pairwise(c.cu_seqlens_q.tolist())]

    def packed(self, c, b, queries, keys):
        n = keys.stop - keys.start
        return self.attend_to(c, b, c.q[:, :, queries], c.k[:, :, keys], c.v[:, :, keys], self.arange(c, n), n)

    def cached(self, c, b, q):
        j = self.live_slots(c, b, q.shape[2])
        return self.attend_to(c, b, q, self.keys(c, b, j), self.values(c, b, j), j, self.end(c, b))

    def live_slots(self, c, b, queries):
        """Those behind the first query's window may have been freed, so they are never read."""
        j, left = self.slots(c, b), c.window and c.window[0]
        return j if left is None else j[j >= self.end(c, b) - queries - left]

    def read(self, c, cache, scale, b, slots):
        if scale is None or scale.ndim == 1:
            return super().read(c, cache, scale, b, slots)
        return super().read(c, cache, None, b, slots) * self.token_scales(c, scale, b, slots)

    def token_scales(self, c, scale, b, slots):
        return super().read(c, scale, None, b, slots)

    def position(self, c, b, queries, n):
        return self.arange(c, queries)[:, None] + n - queries

    def prefix(self, c, b):
        return c.prefix_lens[b].view(-1, 1, 1, 1)

    def in_past(self, c, b, j, position):
        return j <= position if c.prefix_lens is None else (j <= position) | (j < self.prefix(c, b))

    def in_window(self, c, b, j, position):
        left, right = (10**9 if side is None else side for side in c.window)
        return (j >= position - left) & (j <= position + right)

    def in_chunk(self, c, b, j, position):
        return j // c.chunk == position // c.chunk

    def tree(self, c, b):
        return c.tree_mask[b].view(-1, 1, c.q_len, c.q_len)

    def in_tree(self, c, b, j, n):
        column = j - (n - c.q_len)
        return (column < 0) | self.tree(c, b)[..., column.clamp(0, c.q_len - 1)]

    def visible(self, c, b, j, position, n):
        seen = (j >= 0) | (position >= 0)
        if c.causal:
            seen = seen & self.in_past(c, b, j, position)
        if c.window is not None:
            seen = seen & self.in_window(c, b, j, position)
        if c.chunk is not None:
            seen = seen & self.in_chunk(c, b, j, position)
        if c.tree_mask is not None:
            seen = seen & self.in_tree(c, b, j, n)
        return seen

    def slopes(self, c, b):
        slopes = c.alibi_slopes if c.alibi_slopes.ndim == 1 else c.alibi_slopes[b]
        return slopes[..., None, None]

    def alibi(self, c, b, j, position):
        return -self.slopes(c, b) * (position - j).abs()

    def attend_to(self, c, b, q, k, v, j, n):
        position = self.position(c, b, q.shape[2], n)
        bias = None if c.alibi_slopes is None else self.alibi(c, b, j, position)
        mask = self.visible(c, b, j, position, n)
        return self.dense.run(Call(q, k, v, scale=c.scale, mask=mask, bias=bias, sinks=c.sinks))


class SinksLeftOutOfLse(EngineKernel):
    """As SGLang's decode kernel."""

    declarations: ClassVar = EngineKernel.declarations | {"lse_sinks": "excluded"}

    def attend_to(self, c, b, q, k, v, j, n):
        without_sinks = SimpleNamespace(**vars(c) | {"sinks": None})
        return super().attend_to(c, b, q, k, v, j, n)[0], super().attend_to(without_sinks, b, q, k, v, j, n)[1]


class AlibiByKeyIndex(EngineKernel):
    """As FlashAttention 2: where no later key is visible and no window has a left edge, it adds slope * j."""

    declarations: ClassVar = EngineKernel.declarations | {"lse_alibi": "shifted", "without": ["sinks"]}

    def alibi(self, c, b, j, position):
        left, right = c.window or (None, None)
        if left is None and (right == 0 or (c.causal and c.prefix_lens is None)):
            return self.slopes(c, b) * (j - j[:1]) + 0 * position
        return super().alibi(c, b, j, position)
