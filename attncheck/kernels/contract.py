"""What a kernel declares of itself with `@backend`. Standard library only."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal, get_args

from attncheck.harness.data.case import Dtype, Layout, Storage
from attncheck.harness.data.spec import BaseSpec, with_spec
from attncheck.harness.errors import UsageError, suggest
from attncheck.kernels.case import MaskShape

CONVENTIONS = ("layout", "causal", "mask_true", "window", "lse_base", "empty_rows")
COUNTS = ("head_dims", "page_sizes", "length_multiple", "max_q_len", "max_kv_len")
CHOICES: dict[str, tuple[Any, ...]] = {
    "layout": ("bhsd", "bshd"),
    "causal": ("lower_right", "top_left"),
    "mask_true": ("attend", "blocked"),
    "window": ("inclusive", "counts_self"),
    "lse_base": ("e", 2),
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
    empty_rows: Literal["zero", "undefined"] = "zero"
    empty_lse: Literal["-inf", "inf", "zero", "undefined"] = "-inf"
    nan_safe_cache: bool = False

    float32_scores: bool = False
    tf32: bool = False
    approx_tanh: bool = False
    half_merges: int = 0
    approximate: float | None = None

    head_dims: tuple[int, ...] | None = None
    gqa: bool = True
    equal_lengths: bool = False
    equal_head_dims: bool = False
    length_multiple: int = 1
    max_q_len: int | None = None
    max_kv_len: int | None = None
    contiguous: bool = False
    layouts: tuple[str, ...] = get_args(Layout)
    mask_shapes: tuple[str, ...] = get_args(MaskShape)
    one_sided_window: bool = False
    backward: bool = True
    page_sizes: tuple[int, ...] = (16, 1, 2, 3, 8, 32, 64, 256)
    storages: tuple[str, ...] = get_args(Storage)


DECLARATIONS = tuple(field.name for field in fields(Spec) if field.name not in ("keywords", "always", "left_alone"))


def backend(function: Callable[..., Any] | None = None, /, **declarations: Any) -> Callable[..., Any]:
    """State a backend's conventions and limits. The decorated function works as before."""
    spec = Spec(**{name: _checked(name, value) for name, value in declarations.items()})
    if function is None:
        return lambda function: with_spec(function, spec)
    return with_spec(function, spec)


def _checked(name: str, value: Any) -> Any:
    if name not in DECLARATIONS:
        raise UsageError(f"@backend has no argument {name!r}. {suggest(name, DECLARATIONS)}")
    if name == "without_on" and value is not None:
        if not isinstance(value, Mapping):
            raise UsageError(f'@backend(without_on=...) takes a dict such as {{"cpu": ["dropout_p"]}}, not {value!r}.')
        return {str(device).lower(): _checked("without", keywords) for device, keywords in value.items()}
    default = getattr(Spec, name)
    many = isinstance(default, tuple) or (name == "head_dims" and value is not None)
    if many and (isinstance(value, str) or not isinstance(value, (Sequence, set, frozenset)) or not value):
        raise UsageError(f"@backend({name}=...) takes a list with at least one entry, not {value!r}.")
    items = list(value) if many else [value]
    if name in ("dtypes", "storages", "device") and value is not None:
        items = [str(item).removeprefix("torch.") for item in items]
    for item in items:
        if name in CHOICES and item not in CHOICES[name]:
            choices = map(str, CHOICES[name])
            raise UsageError(f"@backend({name}=...) does not take {item!r}. {suggest(str(item), choices)}")
        if name in COUNTS and item is not None and not (isinstance(item, int) and item > 0):
            raise UsageError(f"@backend({name}=...) takes whole numbers above 0, not {item!r}.")
    if isinstance(default, bool) and not isinstance(value, bool):
        raise UsageError(f"@backend({name}=...) takes True or False, not {value!r}.")
    if name in ("accepts", "setup") and not (value is None or callable(value)):
        raise UsageError(f"@backend({name}=...) takes a function, not {value!r}.")
    if name == "approximate" and not (value is None or (isinstance(value, float) and 0 < value < 1)):
        raise UsageError(f"@backend(approximate=...) takes a relative error between 0 and 1, not {value!r}.")
    return tuple(items) if many else items[0]
