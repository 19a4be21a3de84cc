"""Backends that require one way to store their keys: `storages:paged`, or with a fault, `storages:paged__NAME`."""

import inspect

import zoo
from zoo.engine_kernel import EngineKernel
from zoo.serving_kernel import ServingKernel

REQUIRED = {
    "packed": ["cu_seqlens", "cu_seqlens_k"],
    "paged": ["kv_lens", "block_table"],
    "ragged": ["kv_lens", "block_table", "cu_seqlens_q"],
    "left_padded": ["kv_lens", "kv_starts"],
    "in_rows": ["kv_lens", "cache_rows"],
    "appending": ["kv_lens", "block_table", "k_new", "v_new"],
    "quantised": ["kv_lens", "block_table", "k_scale", "v_scale"],
}
OPTIONAL = ["causal", "scale", "window", "return_lse"]


def __getattr__(name):
    storage, _, fault = name.partition("__")
    if storage not in REQUIRED:
        raise AttributeError(name)
    kernel = EngineKernel() if storage == "ragged" else ServingKernel()
    if fault:
        kernel.dense = getattr(zoo, fault)

    def attention(q, k, v, **keywords):
        return kernel(q, k, v, **keywords)

    parameters = inspect.signature(kernel).parameters
    required = [parameters[name].replace(default=inspect.Parameter.empty) for name in REQUIRED[storage]]
    attention.__signature__ = inspect.Signature([*(parameters[name] for name in (*"qkv", *OPTIONAL)), *required])
    return attention
