"""What a backend is: a function, the keywords it names, and what it declares. Standard library only."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, get_args

from attncheck.harness.case import Case, Dtype, Layout, MaskShape, Storage
from attncheck.harness.errors import UsageError, suggest

# Each keyword, and the Case field that turns it on.
DENSE_KEYWORDS = {
    "causal": "causal",
    "scale": "scale",
    "mask": "mask",
    "bias": "bias",
    "kv_lens": "kv_lens",
    "key_mask": "key_mask",
    "window": "window",
    "softcap": "softcap",
    "alibi_slopes": "alibi",
    "sinks": "sinks",
    "dropout_p": "dropout_p",
    "return_lse": "return_lse",
}
SERVING_KEYWORDS = {
    "cu_seqlens": "sequences",
    "kv_starts": "kv_starts",
    "cache_rows": "cache_rows",
    "block_table": "page_size",
    "k_new": "append",
    "v_new": "append",
    "rotary_cos": "rotary",
    "rotary_sin": "rotary",
    "k_scale": "storage",
    "v_scale": "storage",
}
FEATURE_KEYWORDS = DENSE_KEYWORDS | SERVING_KEYWORDS
KEYWORDS = (*FEATURE_KEYWORDS, "cu_seqlens_k", "rotary_interleaved", "variant")
RULED_OUT = "ruled out by its `accepts` predicate"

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
    "without": KEYWORDS,
}


@dataclass(frozen=True)
class Spec:
    """The arguments of `@backend`, which docs/own-backend.md explains, and what the signature adds."""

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

    dtypes: tuple[str, ...] = ("float32", "float16", "bfloat16")
    head_dims: tuple[int, ...] | None = None
    device: str | None = None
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
    variants: tuple[str, ...] = ()
    compiles: bool = False
    without: tuple[str, ...] = ()
    without_on: Mapping[str, tuple[str, ...]] | None = None
    accepts: Callable[[Case], object] | None = None

    setup: Callable[[], object] | None = None
    packages: tuple[str, ...] = ()
    hint: str = ""
    kernel: str = ""

    keywords: frozenset[str] = frozenset()
    always: frozenset[str] = frozenset()  # passed in every call
    left_alone: tuple[str, ...] = ()  # parameters that are no keyword of the contract

    @functools.cached_property
    def missing(self) -> tuple[str, ...]:
        """The Case fields of the features that this backend does not have."""
        absent = {field for keyword, field in FEATURE_KEYWORDS.items() if keyword not in self.keywords}
        if "kv_lens" in absent:
            absent |= set(SERVING_KEYWORDS.values()) - {"sequences"}
        if "append" in absent:
            absent.add("rotary")
        absent |= {name for name, present in (("grads", self.backward), ("group", self.gqa)) if not present}
        return tuple(sorted(absent))

    def on(self, device_type: str) -> Spec:
        """Less the keywords that it lacks on this kind of device."""
        return replace(self, keywords=self.keywords - set((self.without_on or {}).get(device_type, ())))


@dataclass(frozen=True)
class Description:
    """What a worker says of the backend that it loaded."""

    spec: Spec
    has_predicate: bool
    setup_at: str | None  # the attributes that lead from the backend to its Spec, if that has a `setup`
    versions: dict[str, str]
    device: str
    hardware: str
    gpus: int


DECLARATIONS = tuple(field.name for field in fields(Spec) if field.name not in ("keywords", "always", "left_alone"))


def backend(function: Callable[..., Any] | None = None, /, **declarations: Any) -> Callable[..., Any]:
    """State a backend's conventions and limits. The decorated function works as before."""
    spec = Spec(**{name: _checked(name, value) for name, value in declarations.items()})

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        if inspect.isclass(function):
            function.attncheck_spec = spec  # type: ignore[attr-defined]
            return function

        # A wrapper, so that one function can be declared in several ways.
        @functools.wraps(function, updated=())
        def declared_backend(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        declared_backend.attncheck_spec = spec  # type: ignore[attr-defined]
        return declared_backend

    return decorate if function is None else decorate(function)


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
        counts = name in ("head_dims", "page_sizes", "length_multiple", "max_q_len", "max_kv_len")
        if counts and item is not None and not (isinstance(item, int) and item > 0):
            raise UsageError(f"@backend({name}=...) takes whole numbers above 0, not {item!r}.")
    if isinstance(default, bool) and not isinstance(value, bool):
        raise UsageError(f"@backend({name}=...) takes True or False, not {value!r}.")
    if name in ("accepts", "setup") and not (value is None or callable(value)):
        raise UsageError(f"@backend({name}=...) takes a function, not {value!r}.")
    if name == "approximate" and not (value is None or (isinstance(value, float) and 0 < value < 1)):
        raise UsageError(f"@backend(approximate=...) takes a relative error between 0 and 1, not {value!r}.")
    return tuple(items) if many else items[0]


def declared(function: Any) -> tuple[Spec, str]:
    """The declarations on a callable, on its `forward` or `__call__`, or under a partial; and the way to them."""
    for way in ("", ".forward", ".__call__", ".func"):
        holder = getattr(function, way[1:], None) if way else function
        if isinstance(spec := getattr(holder, "attncheck_spec", None), Spec):
            return spec, f"{way}.attncheck_spec"
    return Spec(), ""


def read_spec(function: Any, name: str) -> Spec:
    """A backend's declarations together with the keywords that it names."""
    if inspect.isclass(function) or not callable(function):
        raise UsageError(f"{name} is not a function. Name a function, or an instance of an nn.Module.")
    spec = declared(function)[0]
    inner = inspect.unwrap(function)
    try:
        signature = inspect.signature(getattr(inner, "forward", function))
    except ValueError:
        raise _unusable(name, "Python cannot read its signature") from None
    parameters = list(signature.parameters.values())
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    catch_alls = [stars[p.kind] + p.name for p in parameters if p.kind in stars]
    if catch_alls and not any(p.name in FEATURE_KEYWORDS for p in parameters):
        reason = f"it names no feature, and nothing is passed through {' or '.join(catch_alls)}"
        raise _unusable(name, f"{reason}. If a decorator hides its keywords, give that decorator @functools.wraps")
    if sum(p.kind in positional and p.name not in KEYWORDS for p in parameters[:3]) < 3:
        raise _unusable(name, "its first three parameters must be q, k and v")
    named = [p for p in parameters[3:] if p.kind not in stars]
    known = [p for p in named if p.name in KEYWORDS and p.kind != p.POSITIONAL_ONLY]
    known = [p for p in known if p.name != "variant" or spec.variants]
    for parameter in named:
        if parameter not in known and parameter.default is parameter.empty:
            raise _unusable(name, f"{parameter.name!r} has no default and is no keyword of the contract")
    keywords = frozenset(p.name for p in known) - set(spec.without)
    if spec.variants and "variant" not in keywords:
        raise _unusable(name, "it declares variants but has no `variant` keyword")
    always = frozenset(p.name for p in known if p.default is p.empty or _on_by_default(p))
    unnamed = (*(p.name for p in named if p.name not in KEYWORDS), *catch_alls)
    return replace(spec, keywords=keywords, always=always, left_alone=unnamed)


def _on_by_default(parameter: inspect.Parameter) -> bool:
    """`causal=True` as a default: a case without the feature has to say so."""
    switch = parameter.name in ("causal", "dropout_p", "return_lse", "rotary_interleaved")
    return switch and isinstance(parameter.default, (bool, float)) and parameter.default > 0


def _unusable(name: str, reason: str) -> UsageError:
    module, _, attribute = name.rpartition(":")
    return UsageError(
        f"{name} cannot be called as a backend: {reason}. Fill in this wrapper, and name it instead:\n\n"
        + (f"from {module} import {attribute.split('.')[0]}\n\n" if module else "")
        + "def attention(q, k, v, *, causal=False, scale=None, mask=None):  # name only what you support\n"
        f"    return {attribute}(q, k, v, ...)  # q, k, v and the result are [batch, heads, length, dim]"
    )
