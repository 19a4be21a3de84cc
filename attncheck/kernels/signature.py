"""Reads a kernel's features from its signature: it has those whose keywords it names."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from inspect import Parameter as Python

from attncheck.harness.data.spec import Parameter
from attncheck.harness.errors import UsageError, suggest
from attncheck.kernels.case import Case
from attncheck.kernels.contract import Spec
from attncheck.kernels.features import FEATURE_OF, FEATURES, FIELD_OF_KEYWORD, FIELD_OF_NAME, KEYWORDS, WHEN_OFF
from attncheck.kernels.generation.combinations import companions, required
from attncheck.kernels.generation.limits import fit
from attncheck.kernels.generation.narrowing import DEVICES, narrowed, on_device

STARS = {Python.VAR_POSITIONAL: "*", Python.VAR_KEYWORD: "**"}
POSITIONAL = (Python.POSITIONAL_ONLY, Python.POSITIONAL_OR_KEYWORD)


def read_spec(declared: Spec, parameters: list[Parameter] | None, name: str, device_type: str) -> Spec:
    """A backend's declarations together with the keywords that it names."""
    _check_declared_keywords(declared)
    _check_limits_with(declared)
    declared = on_device(declared, device_type)
    if parameters is None:
        raise _unusable(name, "Python cannot read its signature")
    catch_alls = [STARS[p.kind] + p.name for p in parameters if p.kind in STARS]
    if catch_alls and not any(p.name in FIELD_OF_KEYWORD for p in parameters):
        reason = f"it names no feature, and nothing is passed through {' or '.join(catch_alls)}"
        raise _unusable(name, f"{reason}. If a decorator hides its keywords, give that decorator @functools.wraps")
    if sum(p.kind in POSITIONAL and p.name not in KEYWORDS for p in parameters[:3]) < 3:
        raise _unusable(name, "its first three parameters must be q, k and v")

    named = [p for p in parameters[3:] if p.kind not in STARS]
    ours = [p for p in named if _is_ours(p, declared)]
    for parameter in named:
        if parameter.required and parameter not in ours:
            raise _unusable(name, f"{parameter.name!r} has no default and is no keyword of the contract")
    lacking = {*declared.without, *(declared.without_on or {}).get(device_type, ())}
    keywords = frozenset(p.name for p in ours) - lacking
    if declared.variants and "variant" not in keywords:
        raise _unusable(name, "it declares variants but has no `variant` keyword")
    # With `causal=True` as a default, a case without the feature has to say so.
    always = frozenset(p.name for p in ours if p.required or (p.on_by_default and p.name in WHEN_OFF))
    left_alone = (*(p.name for p in named if p.name not in KEYWORDS), *catch_alls)
    spec = replace(declared, keywords=keywords, always=always, left_alone=left_alone)
    if clash := contradiction_in(spec):
        raise UsageError(f"{name} requires {clash} in every call, which its other keywords or declarations rule out.")
    return spec


def contradiction_in(spec: Spec) -> str | None:
    """A feature that every case must have, and that none can."""
    plainest = fit(Case(), spec)
    for name in required(spec):
        if name in spec.missing or not plainest.has(name):
            return FEATURE_OF[name].keywords[0]
    return None


def missing(spec: Spec) -> tuple[str, ...]:
    absent = {feature.field for feature in FEATURES if not spec.keywords.issuperset(feature.keywords)}
    absent |= {each.field for each in FEATURES if each.declared_by and not getattr(spec, each.declared_by)}
    if spec.causal_only:  # it needs no keyword for that
        absent.discard("causal")
    requires_cache = any(
        FIELD_OF_KEYWORD.get(name) in FEATURE_OF["grads"].never_with for name in spec.always & spec.keywords
    )
    if not spec.backward or requires_cache:
        absent.add("grads")
    if not spec.gqa:
        absent.add("group")
    while more := {each.field for each in FEATURES if absent.intersection(companions(each.field, spec))} - absent:
        absent |= more
    return tuple(sorted(absent))


def _is_ours(parameter: Parameter, declared: Spec) -> bool:
    if parameter.name == "variant" and not declared.variants:
        return False
    return parameter.name in KEYWORDS and parameter.kind != Python.POSITIONAL_ONLY


def _check_declared_keywords(declared: Spec) -> None:
    """The decorator cannot, since it must not import the features."""
    without_on, only_with = declared.without_on or {}, declared.only_with or {}
    _check_names("without", declared.without, KEYWORDS)
    _check_names("without_on", [name for names in without_on.values() for name in names], KEYWORDS)
    _check_names("exclusive", [name for group in declared.exclusive for name in group], FIELD_OF_NAME)
    _check_names("only_with", [*only_with, *only_with.values()], FIELD_OF_KEYWORD)


def _check_limits_with(declared: Spec) -> None:
    limits_with = declared.limits_with or {}
    _check_names("limits_with", limits_with, [*FIELD_OF_NAME, *declared.variants, *DEVICES])
    if declared.variants and declared.variants[0] in limits_with:
        raise UsageError(
            f"@backend(limits_with=...) cannot narrow {declared.variants[0]!r}: "
            "the first variant gets the cases that the others do not take. Put a general one first."
        )
    for name in limits_with:
        _check_declared_keywords(narrowed(declared, [name]))
    features = [name for name in limits_with if name in FIELD_OF_NAME]
    for names in (features, *([name] for name in limits_with)):
        for limit in ("dtypes", "head_dims", "page_sizes", "storages", "mask_shapes"):
            if getattr(narrowed(declared, names), limit) == ():
                raise UsageError(f"@backend(limits_with=...) leaves no {limit} with {' and '.join(names)}.")


def _check_names(declaration: str, names: Iterable[str], valid: Collection[str]) -> None:
    for name in map(str, names):
        if name not in valid:
            raise UsageError(f"@backend({declaration}=...) does not take {name!r}. {suggest(name, valid)}")


def _unusable(name: str, reason: str) -> UsageError:
    module, _, attribute = name.rpartition(":")
    return UsageError(
        f"{name} cannot be called as a backend: {reason}. Fill in this wrapper, and name it instead:\n\n"
        + (f"from {module} import {attribute.split('.')[0]}\n\n" if module else "")
        + "def attention(q, k, v, *, causal=False, scale=None, mask=None):  # name only what you support\n"
        f"    return {attribute}(q, k, v, ...)  # q, k, v and the result are [batch, heads, length, dim]"
    )
