"""The contract as float64 loops over rows and keys. It shares no code with the kernels."""

from math import inf

import torch


def sees(options, b, h, i, j, position):
    left, right = options.get("window") or (None, None)
    chunk = options.get("chunk")
    return not (
        (options.get("causal") and j > position)
        or (left is not None and j < position - left)
        or (right is not None and j > position + right)
        or (chunk is not None and j // chunk != position // chunk)
        or ("key_mask" in options and not options["key_mask"][b, j])
        or ("mask" in options and not options["mask"][b, h, i, j])
        or ("bias" in options and options["bias"][b, h, i, j] == -inf)
    )


def sequence(q, k, v, options, b=0):
    """The output and LSE of q [Hq,Lq,Dk] over all of k and v [Hkv,n,D]."""
    heads, q_len, dim = q.shape
    out = torch.zeros(heads, q_len, v.shape[2], dtype=torch.float64) + 0 * (q.sum() + k.sum() + v.sum())
    lse = torch.full((heads, q_len), -inf, dtype=torch.float64)
    for h in range(heads):
        kv_head = h // (heads // len(k))
        for i in range(q_len):
            position = i + k.shape[1] - q_len
            keys = [j for j in range(k.shape[1]) if sees(options, b, h, i, j, position)]
            logits = []
            for j in keys:
                score = options.get("scale", dim**-0.5) * q[h, i].dot(k[kv_head, j])
                if "softcap" in options:
                    score = options["softcap"] * torch.tanh(score / options["softcap"])
                if "bias" in options:
                    score = score + options["bias"][b, h, i, j].double()
                if "alibi_slopes" in options:
                    score = score - options["alibi_slopes"][h].double() * abs(position - j)
                logits.append(score)
            if "sinks" in options:
                logits.append(options["sinks"][h].double())
            if logits:
                logits = torch.stack(logits)
                lse[h, i] = logits.logsumexp(0)
                out[h, i] = logits.softmax(0)[: len(keys)] @ v[kv_head, keys]
    return out, lse


def gathered(parts, join, options):
    out, lse = (join(list(x)) for x in zip(*parts, strict=True))
    return (out, lse) if options.get("return_lse") else out


def end_to_end(parts):
    return torch.cat(parts, 1)[None]


def dense(q, k, v, **options):
    q, k, v = q.double(), k.double(), v.double()
    for name in {"mask", "bias"} & options.keys():
        options[name] = options[name].expand(*q.shape[:3], k.shape[2])
    lens = options.get("kv_lens", [k.shape[2]] * len(q))
    parts = [sequence(q[b], k[b, :, :n], v[b, :, :n], options, b) for b, n in enumerate(lens)]
    return gathered(parts, torch.stack, options)


def packed(q, k, v, **options):
    q, k, v = q[0].double(), k[0].double(), v[0].double()
    cu_q = options["cu_seqlens"]
    cu_k = options.get("cu_seqlens_k", cu_q)
    parts = []
    for s in range(len(cu_q) - 1):
        rows, keys = slice(cu_q[s], cu_q[s + 1]), slice(cu_k[s], cu_k[s + 1])
        parts.append(sequence(q[:, rows], k[:, keys], v[:, keys], options))
    return gathered(parts, end_to_end, options)


def cached(store, name, s, options):
    """Appends to sequence s in k or v, and returns its values as [Hkv,n,D]."""
    table, new, size = options.get("block_table"), options.get(f"{name}_new"), store.shape[2]
    old = int(options["kv_lens"][s])
    length = old if new is None else old + new.shape[2]
    values = torch.zeros(store.shape[1], length, store.shape[3], dtype=torch.float64)
    for j in range(length):
        slot = store[s, :, j] if table is None else store[int(table[s, j // size]), :, j % size]
        if j >= old:
            slot.copy_(new[s, :, j - old])
        values[:, j] = slot.double()
    return values * options.get(f"{name}_scale", torch.ones(1)).double()[:, None, None]


def cache(q, k, v, **options):
    cu_q = options.get("cu_seqlens_q")
    parts = []
    for s in range(len(options["kv_lens"])):
        queries = q[s] if cu_q is None else q[0, :, cu_q[s] : cu_q[s + 1]]
        parts.append(sequence(queries.double(), cached(k, "k", s, options), cached(v, "v", s, options), options))
    return gathered(parts, torch.stack if cu_q is None else end_to_end, options)
