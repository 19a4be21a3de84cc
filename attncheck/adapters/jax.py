"""jax.nn.dot_product_attention, through DLPack."""

from typing import Any

import torch
from torch import Tensor

from attncheck.kernels.contract import backend


def jax_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    kv_lens: Tensor | None = None,
    window: tuple[int | None, int | None] | None = None,
    return_lse: bool = False,
) -> Any:
    import functools

    import jax

    def to_jax(x: Tensor | None) -> Any:
        return None if x is None else jax.dlpack.from_dlpack(x.detach().clone())

    options: dict[str, Any] = {"scale": scale, "is_causal": causal, "return_residual": True}
    options.update(mask=to_jax(mask), key_value_seq_lengths=to_jax(kv_lens))
    if window is not None:
        options["local_window_size"] = tuple(q.shape[1] + k.shape[1] if side is None else side for side in window)
    # JAX keeps its compiles for each function that is jitted, so that must be the same one in every call.
    static = ("scale", "is_causal", "local_window_size", "return_residual")
    attend = functools.partial(jax.jit(jax.nn.dot_product_attention, static_argnames=static), **options)

    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, *inputs: Tensor | None) -> tuple[Tensor, Tensor]:
            context.inputs = [to_jax(x) for x in inputs]
            out, lse = attend(*context.inputs)
            return torch.from_dlpack(out), torch.from_dlpack(lse)

        @staticmethod
        def backward(context: Any, dout: Tensor, _: Tensor) -> Any:
            pull_back = jax.vjp(lambda *inputs: attend(*inputs)[0], *context.inputs)[1]
            return tuple(x if x is None else torch.from_dlpack(x) for x in pull_back(to_jax(dout.contiguous())))

    out, lse = Attention.apply(q, k, v, bias)
    return (out, lse.transpose(1, 2)) if return_lse else out


def _import_jax() -> None:
    import jax  # noqa: F401


def _import_for_gpu() -> None:
    import os

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or it takes most of a GPU's memory at once
    import jax

    jax.devices("cuda")  # raises in a build for the CPU


SHARED = {
    "layout": "bshd",
    "causal": "top_left",
    "empty_rows": "undefined",
    "equal_head_dims": True,
    "contiguous": True,  # JAX arrays have no strides
    "compiles": True,
    "packages": ["jax"],
    "kernel": "jax.nn.dot_product_attention, XLA",
}
on_cpu = backend(
    jax_attention, device="cpu", setup=_import_jax, hint="pip install jax. For a GPU, use --backend jax-cuda.", **SHARED
)
on_gpu = backend(
    jax_attention, device="cuda", tf32=True, setup=_import_for_gpu, hint="pip install 'jax[cuda13]'", **SHARED
)
