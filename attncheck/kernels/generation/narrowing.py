"""A backend's `limits_with`: the limits that hold only with one feature, in one variant, or on one device."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from attncheck.kernels.contract import Spec

DEVICES = ("cpu", "cuda", "mps", "xpu")


def on_device(spec: Spec, device_type: str) -> Spec:
    """The limits of a device hold for every case of a run."""
    if not spec.limits_with:
        return spec
    others = {name: limits for name, limits in spec.limits_with.items() if name not in DEVICES}
    own = [device_type] if device_type in spec.limits_with else []
    return replace(narrowed(spec, own), limits_with=others)


def narrowed(spec: Spec, names: Iterable[str]) -> Spec:
    """With the limits of each of these features or variants on top of its own."""
    key = tuple(names)
    if key not in spec.narrowed:
        narrower = replace(spec, limits_with=None)
        for name in key:
            for limit, value in (spec.limits_with or {})[name].items():
                narrower = replace(narrower, **{limit: _stricter(limit, getattr(narrower, limit), value)})
        spec.narrowed[key] = replace(narrower, keywords=spec.keywords.difference(narrower.without))
    return spec.narrowed[key]


def _stricter(limit: str, general: Any, own: Any) -> Any:
    if general is None or own is None:
        return general or own
    if limit in ("without", "exclusive"):
        return (*general, *own)
    if limit == "only_with":
        return {**general, **own}
    if isinstance(own, tuple):
        return tuple(each for each in general if each in own)
    if isinstance(own, bool):
        return general if own == getattr(Spec, limit) else own
    return min(general, own)
