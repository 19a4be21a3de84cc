"""Which features may be on together: by the contract, and by a backend's declarations."""

from typing import Any

from attncheck.kernels.case import STORAGE_FIELDS, Case
from attncheck.kernels.contract import Spec
from attncheck.kernels.features import FEATURE_OF, FIELD_OF_KEYWORD, FIELD_OF_NAME
from attncheck.kernels.features.definition import Draft, KernelFeature

PLAIN = Case.plain()


def required(spec: Spec) -> list[str]:
    """The features that every case has. A serving keyword with no default cannot be passed as "off"."""
    always = {FIELD_OF_KEYWORD.get(keyword) for keyword in spec.always}
    fields = [name for name in STORAGE_FIELDS if name in always and name not in spec.missing]
    if spec.causal_only:
        fields.append("causal")
    for name in fields:  # the list grows as it is read, so companions' companions come too
        fields += [companion for companion in companions(name, spec) if companion not in fields]
    return fields


def companions(name: str, spec: Spec) -> list[str]:
    """The features that must be on if this one is."""
    found = list(FEATURE_OF[name].brings)
    if spec.only_with:
        found += [FIELD_OF_NAME[other] for own, other in spec.only_with.items() if FIELD_OF_NAME[own] == name]
    if name == "window" and spec.one_sided_window and "causal" in spec.keywords:
        found.append("causal")
    return found


def exclusive_groups(spec: Spec) -> list[list[str]]:
    """Of each group at most one is on. Those that the backend requires come first."""
    groups = [list(dict.fromkeys(FIELD_OF_NAME[name] for name in group)) for group in spec.exclusive]
    always_on = required(spec) if groups else []
    return [sorted(group, key=lambda name: name not in always_on) for group in groups]


def fit_combination(draft: Draft, spec: Spec) -> None:
    for name in required(spec):
        switch_on(draft, name, spec)
        drop(draft, *FEATURE_OF[name].never_with)
    for feature in features_on(draft):
        for name in companions(feature.field, spec):
            switch_on(draft, name, spec)
    for feature in features_on(draft):
        if any(is_on(draft, name) for name in feature.never_with):
            drop(draft, feature.field)
    for group in exclusive_groups(spec):
        drop(draft, *[name for name in group if is_on(draft, name)][1:])
    drop_orphans(draft, spec)


def drop_orphans(draft: Draft, spec: Spec) -> None:
    """The features that have lost a companion."""
    for feature in features_on(draft):
        if not all(is_on(draft, name) for name in companions(feature.field, spec)):
            drop(draft, feature.field)
            drop_orphans(draft, spec)
            return


def switch_on(draft: Draft, name: str, spec: Spec) -> None:
    """At its plainest value but for "off", and with its companions."""
    if not is_on(draft, name):
        setattr(draft, name, plainest(draft, FEATURE_OF[name]))
        for companion in companions(name, spec):
            switch_on(draft, companion, spec)


def plainest(draft: Draft, feature: KernelFeature) -> Any:
    return feature.plainest(draft) if feature.plainest else next(iter(feature.values))


def switched_on(case: Case, name: str) -> Case:
    if case.has(name):
        return case
    return case.edit(**{name: 2 if name == "group" else plainest(case, FEATURE_OF[name])})


def is_on(draft: Draft, name: str) -> bool:
    if name == "group":
        return bool(draft.q_heads >= 2 * draft.kv_heads)
    return bool(getattr(draft, name) != PLAIN[name])


def features_on(draft: Draft) -> list[KernelFeature]:
    fields = vars(draft)
    return [feature for name, feature in FEATURE_OF.items() if fields[name] != PLAIN[name]]


def drop(draft: Draft, *names: str) -> None:
    for name in names:
        if name == "group":
            draft.q_heads = draft.kv_heads
        else:
            setattr(draft, name, PLAIN[name])
