"""Correct kernels that refuse what lies outside their limits, each with the declarations that say so."""

import torch

import attncheck
import zoo


def _refuse(condition):
    if condition:
        raise NotImplementedError("outside its limits")


def always_causal(q, k, v, *, scale=None):
    return zoo.plain(q, k, v, causal=True, scale=scale)


def insists_on_causal(q, k, v, *, causal=False, mask=None):
    _refuse(not causal)
    return zoo.plain(q, k, v, causal=True, mask=mask)


def one_window_size(q, k, v, *, causal=False, window=None):
    _refuse(window and window[0] != window[1])
    return zoo.plain(q, k, v, causal=causal, window=window)


def few_queries(q, k, v, *, causal=False):
    _refuse(q.shape[2] > k.shape[2])
    return zoo.plain(q, k, v, causal=causal)


def one_mask(q, k, v, *, causal=False, mask=None, bias=None, softcap=None):
    _refuse(causal + (mask is not None) + (bias is not None) > 1)
    _refuse(softcap and any(x is not None and x.requires_grad for x in (q, k, v, bias)))
    return zoo.plain(q, k, v, causal=causal, mask=mask, bias=bias, softcap=softcap)


def causal_alibi(q, k, v, *, causal=False, alibi_slopes=None):
    _refuse(alibi_slopes is not None and not causal)
    return zoo.plain(q, k, v, causal=causal, alibi_slopes=alibi_slopes)


def row_slopes(q, k, v, *, alibi_slopes=None):
    _refuse(alibi_slopes is not None and alibi_slopes.ndim != 2)
    return zoo.engine(q, k, v, alibi_slopes=alibi_slopes)


def lse_of_keys_alone(q, k, v, *, sinks=None, return_lse=False):
    return zoo.sinks_left_out_of_lse(q, k, v, sinks=sinks, return_lse=return_lse)


def shifted_lse(q, k, v, *, causal=False, alibi_slopes=None, return_lse=False):
    return zoo.alibi_by_key_index(q, k, v, causal=causal, alibi_slopes=alibi_slopes, return_lse=return_lse)


@attncheck.backend(
    variants=["general", "decode"],
    limits_with={
        "cpu": {"dtypes": ["float32", "float16"]},
        "softcap": {"head_dims": [32, 64], "backward": False},
        "decode": {"max_q_len": 1, "without": ["window"]},
    },
)
def two_kernels(q, k, v, *, window=None, softcap=None, variant="general"):
    assert q.dtype != torch.bfloat16
    assert not softcap or (q.shape[3] in (32, 64) and not q.requires_grad)
    assert variant == "general" or (q.shape[2] == 1 and window is None)
    return zoo.plain(q, k, v, window=window, softcap=softcap)


@attncheck.backend(limits_with={"bias": {"dtypes": ["float16"]}})
def half_bias(q, k, v, *, mask=None, bias=None):
    assert bias is None or q.dtype == torch.float16
    return zoo.plain(q, k, v, mask=mask, bias=bias)


DECLARATIONS = {
    "always_causal": {"causal_only": True},
    "insists_on_causal": {"causal_only": True},
    "one_window_size": {"symmetric_window": True},
    "few_queries": {"queries_within_keys": True},
    "one_mask": {"exclusive": [["causal", "mask", "bias"], ["softcap", "backward"]]},
    "causal_alibi": {"only_with": {"alibi_slopes": "causal"}},
    "row_slopes": {"alibi_shapes": ["bh"]},
    "lse_of_keys_alone": {"lse_sinks": "excluded"},
    "shifted_lse": {"lse_alibi": "shifted"},
}


def __getattr__(name):
    if name.removeprefix("declared_") not in DECLARATIONS:
        raise AttributeError(name)
    name = name.removeprefix("declared_")
    return attncheck.backend(globals()[name], **DECLARATIONS[name])
