"""A function with its own argument names needs a wrapper that uses the contract's.

pytest --backend additive_mask:attention
"""

import attncheck


def scaled_dot_product(query, key, value, attention_mask, scaling):
    scores = query.float() @ key.float().mT * scaling
    if attention_mask is not None:
        scores = scores + attention_mask
    return (scores.softmax(-1) @ value.float()).to(query.dtype)


@attncheck.backend(gqa=False, empty_rows="undefined")
def attention(q, k, v, *, scale, bias=None):
    return scaled_dot_product(q, k, v, attention_mask=bias, scaling=scale)
