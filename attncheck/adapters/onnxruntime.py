"""ONNX Runtime's Attention operator (opset 24), on its CPU provider."""

from typing import Any

import torch
from torch import Tensor

from attncheck.kernels.contract import backend


@backend(
    device="cpu",
    dtypes=["float32", "float16"],
    contiguous=True,
    backward=False,
    nan_safe_cache=True,
    mask_shapes=["bhqk", "b1qk", "1hqk", "11qk", "hqk", "qk"],
    positive_scale=True,  # the operator is defined through its square root
    exclusive=[["mask", "bias"]],
    packages=["onnxruntime", "onnx"],
    kernel="ONNX Runtime Attention, CPUExecutionProvider",
    hint="Install it with: pip install onnxruntime onnx",
)
def onnx_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    kv_lens: Tensor | None = None,
    softcap: float | None = None,
) -> Tensor:
    import onnxruntime
    from onnx import helper

    if mask is not None and bias is not None:
        raise NotImplementedError("the operator takes one attn_mask")
    if causal and kv_lens is None and q.shape[2] != k.shape[2]:  # its way to ask for lower-right
        kv_lens = torch.full((len(q),), k.shape[2])
    inputs = {"Q": q, "K": k, "V": v, "attn_mask": bias if mask is None else mask, "past_key": None, "past_value": None}
    inputs["nonpad_kv_seqlen"] = None if kv_lens is None else kv_lens.long()
    feeds = {name: x.numpy() for name, x in inputs.items() if x is not None}
    attributes: dict[str, Any] = {"is_causal": int(causal), "scale": scale, "softcap": softcap}
    node = helper.make_node("Attention", [name * (name in feeds) for name in inputs], ["Y"], **attributes)
    types = {name: helper.np_dtype_to_tensor_dtype(x.dtype) for name, x in feeds.items()}
    declared = [helper.make_tensor_value_info(name, types[name], x.shape) for name, x in feeds.items()]
    graph = helper.make_graph([node], "attention", declared, [helper.make_tensor_value_info("Y", types["Q"], None)])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 24)], ir_version=11)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return torch.from_numpy(session.run(None, feeds)[0])
