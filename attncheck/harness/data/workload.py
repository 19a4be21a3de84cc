"""The shapes and options of the user's own model, from the settings or from a config.json."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, field_validator, model_validator

from attncheck.harness.data.case import Dtype
from attncheck.harness.errors import UsageError
from attncheck.harness.files import plain_keys, read_document, validated

# Each field, and its names in a Hugging Face config.json, best first.
HUGGING_FACE = {
    "q_heads": ("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads"),
    "kv_heads": ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_head_kv"),
    "head_dim": ("head_dim", "d_kv", "kv_channels"),
    "v_dim": ("v_head_dim",),
    "width": ("hidden_size", "n_embd", "d_model", "dim"),
    "dtype": ("dtype", "torch_dtype"),
    "window": ("sliding_window",),
    "softcap": ("attn_logit_softcapping",),
    "max_len": ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length"),
}


class Workload(BaseModel):
    model_config = ConfigDict(extra="forbid")

    q_heads: int = Field(gt=0, le=1024)
    kv_heads: PositiveInt | None = None
    head_dim: int = Field(gt=0, le=1024)
    v_dim: int | None = Field(default=None, gt=0, le=1024)
    dtype: Dtype | None = None
    window: PositiveInt | None = None  # keys, the query's own included
    softcap: float | None = Field(default=None, gt=0)
    scale: float | None = None
    alibi: bool = False
    sinks: bool = False
    max_len: int = Field(default=4096, gt=0, le=2**24)

    @field_validator("dtype", mode="before")
    @classmethod
    def _as_typed(cls, dtype: Any) -> Any:
        name = dtype.strip().lower().removeprefix("torch.") if isinstance(dtype, str) else dtype
        return {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "auto": None}.get(str(name), name)

    @model_validator(mode="after")
    def _groups_are_whole(self) -> Workload:
        if self.q_heads % (self.kv_heads or 1):
            raise ValueError("the query heads must be a multiple of the KV heads")
        return self

    def __str__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.model_dump(exclude_defaults=True).items())


def from_config(path: Path) -> Workload:
    path = path / "config.json" if path.is_dir() else path
    config = plain_keys(read_document(path, json.loads), path)
    if isinstance(config.get("text_config"), dict):
        config |= {key: value for key, value in plain_keys(config["text_config"], path).items() if value is not None}
    found = {
        field: value
        for field, names in HUGGING_FACE.items()
        if (value := next((config[name] for name in names if config.get(name) is not None), None)) is not None
    }
    width = found.pop("width", None)
    if "q_heads" not in found or not (width or "head_dim" in found):
        raise UsageError(f"{path}: needs num_attention_heads, and head_dim or hidden_size")
    try:
        if config.get("qk_nope_head_dim"):
            found["head_dim"] = int(config["qk_nope_head_dim"]) + int(config.get("qk_rope_head_dim", 0))
        if "head_dim" not in found:
            found["head_dim"] = int(width or 0) // int(found["q_heads"])
        if config.get("query_pre_attn_scalar"):
            found["scale"] = float(config["query_pre_attn_scalar"]) ** -0.5
    except (TypeError, ValueError, ArithmeticError) as error:
        raise UsageError(
            f"{path}: the head count, hidden_size and head dims must be numbers above 0: {error}"
        ) from None
    if config.get("multi_query") and not config.get("new_decoder_architecture"):
        found["kv_heads"] = 1
    if config.get("use_sliding_window") is False or not found.get("window"):
        found.pop("window", None)
    return validated(Workload, found | {"alibi": config.get("alibi") is True}, path)
