"""An nn.Module is a backend as it stands: name an instance, and its `forward` gives the keywords.

pytest --backend module:attention
"""

import torch

import attncheck


class Attention(torch.nn.Module):
    def forward(self, q, k, v, causal=False):
        group = q.shape[2] // k.shape[2]
        k, v = k.repeat_interleave(group, 2), v.repeat_interleave(group, 2)
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
        if causal:
            future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
            scores = scores.masked_fill(future, -torch.inf)
        return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)


attention = attncheck.backend(Attention(), layout="bshd", causal="top_left")
