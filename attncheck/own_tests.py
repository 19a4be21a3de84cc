"""`attncheck.cases` and `attncheck.check_case`: the search's cases and its judge, for a Hypothesis test of your own."""

from __future__ import annotations

import atexit
import contextlib
from collections.abc import Collection, Hashable
from typing import Any, NoReturn

import hypothesis
from hypothesis import strategies as st

from attncheck import engine, hypothesis_plugin
from attncheck.harness.choices import Draw
from attncheck.harness.data.case import BaseCase
from attncheck.harness.data.kinds import DEFAULT_KIND, kind_named
from attncheck.harness.data.settings import read_settings
from attncheck.harness.data.spec import BaseSpec
from attncheck.harness.data.trigger import fires
from attncheck.harness.errors import UsageError, suggest
from attncheck.harness.faults.triage import Triage
from attncheck.harness.search.schedule import ANY_COST
from attncheck.harness.subject import Subject
from attncheck.harness.trial import BaseTrial, Property, Step, reference

hypothesis_plugin.register()  # for a checkout that is not installed

_subjects: dict[Hashable, tuple[Subject, Triage]] = {}
_open = contextlib.ExitStack()
atexit.register(_open.close)


def cases(
    backend: engine.Backend | BaseSpec | None = None, wanted: Collection[str] = (), largest: float = ANY_COST
) -> st.SearchStrategy[Any]:
    """The cases that a search draws for this backend; without one, for a kernel with every feature.

    `wanted` names fields of the case that must be on. `largest` is about the most scores that one may have.
    """

    def strategy() -> st.SearchStrategy[Any]:
        if backend is None or isinstance(backend, BaseSpec):
            return _cases(backend or kind_named(DEFAULT_KIND).full_spec(), wanted, largest)
        subject, _ = _load(backend)
        return _cases(subject.spec, wanted, largest).filter(lambda case: not subject.refuses(case))

    return st.deferred(strategy)  # so that collecting a test loads nothing


def _cases(spec: BaseSpec, wanted: Collection[str], largest: float) -> st.SearchStrategy[Any]:
    names = {*spec.kind.feature_of, *(size.name for size in spec.kind.sizes)}
    for name in wanted:
        if name not in names:
            raise UsageError(f"no feature of a case is named {name!r}. {suggest(name, names)}")
        if name in spec.missing:
            raise UsageError(f"the backend has no {name}, so no case can have it")

    @st.composite
    def case(draw: Draw) -> Any:
        return spec.kind.draw_case(draw, spec, wanted, {}, largest)

    return case()


def check_case(backend: engine.Backend, case: BaseCase, property: str | Property = reference) -> BaseTrial:
    """Runs one case, raises AssertionError if the backend fails it, and returns the trial if it passes.

    A case that shows nothing, or only a known finding, is no pass: a Hypothesis test draws another instead.
    """
    __tracebackhide__ = True
    subject, triage = _load(backend)
    (chosen,) = engine.select([property], subject.spec.kind_name)
    if reason := subject.refuses(case):
        _no_verdict(f"declined: {reason}")
    adapted = subject.kind.fit(case, subject.spec) if chosen is reference else chosen.adapt(case, subject.spec)
    if adapted is None:
        _no_verdict(f"{chosen.name} does not apply to it")
    for entry in triage.entries:
        if entry.avoid and fires(entry.when, adapted):
            _no_verdict(f"it would meet {entry.id}, which corrupts the process")
    step = Step(chosen, adapted)
    with engine.numpy_for_judging():
        trial = subject.attempt(step)
        verdict = triage.peel(step, trial.failure) if trial.failure else None
    if verdict and verdict.culprit is None:
        raise AssertionError(f"{verdict.failure.message}\n  case: {verdict.failure.case}")
    if trial.status != "passed":
        _no_verdict("it meets a known finding" if verdict else f"{trial.status}: {trial.reason}")
    return trial


def _no_verdict(reason: str) -> NoReturn:
    __tracebackhide__ = True
    if hypothesis.currently_in_test_context():
        hypothesis.event(reason)
        hypothesis.reject()
    raise AssertionError(f"the case was not checked: {reason}")


def _load(backend: engine.Backend) -> tuple[Subject, Triage]:
    """A function runs in this process, as the caller has it. A name gets a worker, which stays until the exit."""
    key = backend if isinstance(backend, Hashable) else id(backend)  # its Subject keeps the object alive
    if key not in _subjects:
        settings, target = read_settings({}), engine.target_of(backend)
        if not isinstance(backend, str):
            target = target._replace(function=backend)
        subject = _open.enter_context(engine.loaded(target, settings))
        entries = [] if settings.strict else engine.known_findings(subject, settings)
        _subjects[key] = subject, Triage(subject, entries, settings.shrink_seconds)
    return _subjects[key]
