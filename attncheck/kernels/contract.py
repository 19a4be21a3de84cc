"""What a kernel declares of itself with `@backend`. Standard library only."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal, get_args

from attncheck.harness.data.case import Dtype, Layout, Storage
from attncheck.harness.data.spec import BaseSpec, with_spec
from attncheck.harness.errors import UsageError, suggest
from attncheck.kernels.case import MaskShape

CONVENTIONS = ("layout", "causal", "mask_true", "window", "lse_base", "lse_sinks", "lse_alibi", "empty_rows")
COUNTS = ("head_dims", "page_sizes", "length_multiple", "max_q_len", "max_kv_len", "max_width")
# What `limits_with` can narrow.
LIMITS = (
    "dtypes", "head_dims", "page_sizes", "storages", "gqa", "backward", "without", "equal_lengths",
    "queries_within_keys", "equal_head_dims", "causal_only", "one_sided_window", "symmetric_window", "exclusive",
    "only_with", "max_q_len", "max_kv_len", "max_width", "empty_sequences", "equal_queries", "contiguous",
    "layouts", "mask_shapes",
)  # fmt: skip
CHOICES: dict[str, tuple[Any, ...]] = {
    "layout": ("bhsd", "bshd"),
    "causal": ("lower_right", "top_left"),
    "mask_true": ("attend", "blocked"),
    "window": ("inclusive", "counts_self"),
    "lse_base": ("e", 2),
    "lse_sinks": ("included", "excluded"),
    "lse_alibi": ("exact", "shifted"),
    "alibi_shapes": ("h", "bh"),
    "scale_shapes": ("head", "token"),
    "empty_rows": ("zero", "undefined"),
    "empty_lse": ("-inf", "inf", "zero", "undefined"),
    "dtypes": get_args(Dtype),
    "layouts": get_args(Layout),
    "mask_shapes": get_args(MaskShape),
    "storages": get_args(Storage),
}


@dataclass(frozen=True)
class Spec(BaseSpec):
    """The arguments of `@backend`, which docs/own-backend.md explains."""

    kind_name: ClassVar[str] = "kernel"

    layout: Literal["bhsd", "bshd"] = "bhsd"
    causal: Literal["lower_right", "top_left"] = "lower_right"
    mask_true: Literal["attend", "blocked"] = "attend"
    window: Literal["inclusive", "counts_self"] = "inclusive"
    lse_base: Literal["e", 2] = "e"
    lse_sinks: Literal["included", "excluded"] = "included"
    lse_alibi: Literal["exact", "shifted"] = "exact"
    empty_rows: Literal["zero", "undefined"] = "zero"
    empty_lse: Literal["-inf", "inf", "zero", "undefined"] = "-inf"
    nan_safe_cache: bool = False
    finite_pages: bool = False
    freed_behind_window: bool = False
    alibi_shapes: tuple[str, ...] = ("h",)
    scale_shapes: tuple[str, ...] = ("head",)

    float32_scores: bool = False
    tf32: bool = False
    approx_tanh: bool = False
    half_merges: int = 0
    approximate: float | None = None

    head_dims: tuple[int, ...] | None = None
    gqa: bool = True
    equal_lengths: bool = False
    queries_within_keys: bool = False
    equal_head_dims: bool = False
    length_multiple: int = 1
    max_q_len: int | None = None
    max_kv_len: int | None = None
    max_width: int | None = None
    empty_sequences: bool = True
    equal_queries: bool = False
    contiguous: bool = False
    layouts: tuple[str, ...] = get_args(Layout)
    mask_shapes: tuple[str, ...] = get_args(MaskShape)
    causal_only: bool = False
    positive_scale: bool = False
    one_sided_window: bool = False
    symmetric_window: bool = False
    backward: bool = True
    bias_gradient: bool = True
    float32_bias: bool = True
    page_sizes: tuple[int, ...] = (16, 1, 2, 3, 8, 32, 48, 64, 256)
    storages: tuple[str, ...] = get_args(Storage)
    exclusive: tuple[tuple[str, ...], ...] = ()
    only_with: Mapping[str, str] | None = None
    limits_with: Mapping[str, Mapping[str, Any]] | None = None

    @functools.cached_property
    def narrowed(self) -> dict[tuple[str, ...], Spec]:
        """Where `generation/narrowing.py` keeps its answers."""
        return {}


DECLARATIONS = tuple(field.name for field in fields(Spec) if field.name not in ("keywords", "always", "left_alone"))


def backend(function: Callable[..., Any] | None = None, /, **declarations: Any) -> Callable[..., Any]:
    """State a backend's conventions and limits. The decorated function works as before."""
    spec = Spec(**{name: _checked(name, value) for name, value in declarations.items()})
    if function is None:
        return lambda function: with_spec(function, spec)
    return with_spec(function, spec)


def _checked(name: str, value: Any) -> Any:
    """The value as a Spec holds it. Names of keywords are checked later, by `signature.py`."""
    if name not in DECLARATIONS:
        raise UsageError(f"@backend has no argument {name!r}. {suggest(name, DECLARATIONS)}")
    default = getattr(Spec, name)
    if value is None and default is None:
        return None
    if name == "without_on":
        _require(isinstance(value, Mapping), name, 'a dict such as {"cpu": ["dropout_p"]}', value)
        return {str(device).lower(): _checked("without", keywords) for device, keywords in value.items()}
    if name == "only_with":
        is_valid = isinstance(value, Mapping) and all(isinstance(other, str) for other in value.values())
        _require(is_valid, name, 'a dict such as {"alibi_slopes": "causal"}', value)
        return dict(value)
    if name == "limits_with":
        is_valid = isinstance(value, Mapping) and all(isinstance(limits, Mapping) for limits in value.values())
        _require(is_valid, name, 'a dict such as {"block_table": {"head_dims": [64, 128]}}', value)
        return {str(key): _checked_limits(limits) for key, limits in value.items()}
    if name == "exclusive":
        is_valid = _is_list(value) and all(_is_list(group) and len(group) > 1 for group in value)
        _require(is_valid, name, 'lists of two keywords or more, such as [["causal", "mask"]]', value)
        return tuple(map(tuple, value))
    if isinstance(default, tuple) or name == "head_dims":
        _require(_is_list(value) and len(value) > 0, name, "a list with at least one entry", value)
        return tuple(_checked_item(name, item) for item in value)
    return _checked_item(name, value)


def _checked_limits(limits: Mapping[str, Any]) -> dict[str, Any]:
    for name in limits:
        if name not in LIMITS:
            raise UsageError(f"@backend(limits_with=...) cannot narrow {name!r}. {suggest(str(name), LIMITS)}")
    return {name: _checked(name, value) for name, value in limits.items()}


def _checked_item(name: str, item: Any) -> Any:
    if name in ("dtypes", "storages", "device"):
        item = str(item).removeprefix("torch.")
    if name in CHOICES and item not in CHOICES[name]:
        raise UsageError(f"@backend({name}=...) does not take {item!r}. {suggest(str(item), map(str, CHOICES[name]))}")
    if name in COUNTS:
        _require(isinstance(item, int) and item > 0, name, "whole numbers above 0", item)
    elif isinstance(getattr(Spec, name), bool):
        _require(isinstance(item, bool), name, "True or False", item)
    elif name in ("accepts", "setup"):
        _require(callable(item), name, "a function", item)
    elif name == "approximate":
        _require(isinstance(item, float) and 0 < item < 1, name, "a relative error between 0 and 1", item)
    return item


def _is_list(value: Any) -> bool:
    return isinstance(value, (Sequence, set, frozenset)) and not isinstance(value, str)


def _require(is_valid: bool, name: str, wanted: str, value: Any) -> None:
    if not is_valid:
        raise UsageError(f"@backend({name}=...) takes {wanted}, not {value!r}.")
