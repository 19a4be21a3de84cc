"""Concrete calls inside the contract, with repeatable contents."""

from dataclasses import dataclass
from itertools import accumulate
from math import nan

import torch
from torch import Tensor

from .bases import stored_as
from .tools import ceil_div

F16, BF16, F32, FP8 = torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn


@dataclass
class Call:
    """The arguments of `kernel(q, k, v, **options)`, and the output's gradient if backward is run."""

    q: Tensor
    k: Tensor
    v: Tensor
    options: dict
    grad_out: Tensor | None = None

    def run(self, kernel):
        """Everything that the call yields, by name. An append writes to this call's k and v."""
        inputs = [x.detach().requires_grad_(self.grad_out is not None) for x in (self.q, self.k, self.v)]
        result = kernel(*inputs, **self.options)
        found = dict(zip(("out", "lse"), result, strict=True)) if isinstance(result, tuple) else {"out": result}
        if self.grad_out is not None:
            grads = torch.autograd.grad(found["out"], inputs, self.grad_out)
            found.update(zip(("dq", "dk", "dv"), grads, strict=True))
        if "k_new" in self.options:
            found.update(k_cache=self.k, v_cache=self.v)
        return {name: x.detach() for name, x in found.items()}


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def ints(values):
    return torch.tensor(list(values), dtype=torch.int32)


def cumulative(lengths):
    return ints(accumulate(lengths, initial=0))


def slopes(heads):
    return 2 ** (-8 * torch.arange(1, heads + 1) / heads)


def spans(length, *bounds):
    """A key mask with one row for each (start, end) of real tokens."""
    key = torch.arange(length)
    return torch.stack([(key >= start) & (key < end) for start, end in bounds])


def dense_call(dtype, heads, lens, dim, *, batch=1, value_dim=None, gain=1, backward=False, **options):
    """`heads` and `lens` are (query, key) pairs. `gain` is the spread of the scores."""
    value_dim = value_dim or dim
    q = gain * noise(batch, heads[0], lens[0], dim, seed=1)
    k = noise(batch, heads[1], lens[1], dim, seed=2)
    v = noise(batch, heads[1], lens[1], value_dim, seed=3)
    grad_out = noise(batch, heads[0], lens[0], value_dim, seed=4).to(dtype) if backward else None
    return Call(q.to(dtype), k.to(dtype), v.to(dtype), options, grad_out)


def packed_call(dtype, heads, q_lens, k_lens, dim, **options):
    """With `k_lens` of None, the keys are packed like the queries."""
    if k_lens is not None:
        options["cu_seqlens_k"] = cumulative(k_lens)
    totals = sum(q_lens), sum(k_lens or q_lens)
    return dense_call(dtype, heads, totals, dim, cu_seqlens=cumulative(q_lens), **options)


def shuffled_table(ends, page_size, shared):
    """A block table whose rows begin with the same `shared` pages. Page 0 is the spare one."""
    counts = [ceil_div(end, page_size) for end in ends]
    width = max(*counts, shared, 1)
    table = torch.randperm(len(ends) * width, generator=torch.Generator().manual_seed(5)).view(-1, width) + 1
    table[1:, :shared] = table[0, :shared]
    return table.masked_fill(torch.arange(width) >= ints(counts)[:, None], 0).int()


def cache_call(
    dtype, heads, q_lens, kv_lens, dim, *, page_size=None, table=None, shared=0, storage=None, append=False, gain=1,
    **options,
):  # fmt: skip
    """A list for `q_lens` packs the queries. Unused slots hold NaN, or 127 in int8."""
    if isinstance(q_lens, list):
        options["cu_seqlens_q"] = cumulative(q_lens)
        q = noise(1, heads[0], sum(q_lens), dim, seed=1)
    else:
        q = noise(len(kv_lens), heads[0], q_lens, dim, seed=1)
    ends = [n + q_lens for n in kv_lens] if append else kv_lens
    if page_size is None:
        table, page_size = torch.arange(len(ends))[:, None], max(ends) + 3
    else:
        table = options["block_table"] = shuffled_table(ends, page_size, shared) if table is None else table
    used = torch.zeros(int(table.max()) + 1, page_size, dtype=torch.bool)
    for s, n in enumerate(kv_lens):
        slots = torch.arange(n)
        used[table[s].long()[slots // page_size], slots % page_size] = True
    stores = []
    for name, seed in ("k", 2), ("v", 3):
        if storage is not None:
            options[f"{name}_scale"] = torch.linspace(0.03, 0.09, heads[1])
        values = noise(len(used), heads[1], page_size, dim, seed=seed)
        stored = stored_as(values, storage or dtype, options.get(f"{name}_scale"))
        junk = 127 if storage == torch.int8 else nan
        stores.append(stored.float().masked_fill(~used[:, None, :, None], junk).to(stored.dtype))
        if append:
            options[f"{name}_new"] = noise(len(ends), heads[1], q_lens, dim, seed=seed + 4).to(dtype)
    return Call((gain * q).to(dtype), *stores, {"kv_lens": ints(kv_lens), **options})
