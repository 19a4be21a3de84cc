"""`attncheck.check`: the front door for a project's own tests, and for notebooks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from attncheck.engine import Backend, examine, journal_for, opened, select, target_of
from attncheck.harness.data.findings import Report, Status
from attncheck.harness.data.settings import Settings, read_settings
from attncheck.harness.errors import CannotImport, UsageError
from attncheck.harness.subject import Subject
from attncheck.harness.trial import Property
from attncheck.reports.terminal import summary_text


def check(backend: Backend, properties: Sequence[str | Property] | None = None, **options: Any) -> Report:
    """Checks a backend, and raises AssertionError on a finding or if too little was checked.

    `properties` takes names and `@invariant` functions; `options` are those of `[tool.attncheck]`.
    Files are written only if `report` names a folder.
    """
    __tracebackhide__ = True
    settings = read_settings(options)
    settings.report = settings.report if options.get("report") else None
    journal = journal_for(settings)
    journal.begin()
    with _opened_as_the_caller_has_it(backend, settings) as (subject, remarks):
        report = examine(subject, select(properties, subject.spec.kind_name), settings, journal)
    report.runs[0].remarks += remarks
    journal.finish(report)
    if report.status == Status.INTERRUPTED:
        raise KeyboardInterrupt
    if report.status != Status.PASSED:
        text = summary_text(report, None if journal.error else journal.folder)
        raise AssertionError(f"{text}\n{journal.error}" if journal.error else text)
    if journal.error:
        raise UsageError(journal.error)
    return report


@contextlib.contextmanager
def _opened_as_the_caller_has_it(backend: Backend, settings: Settings) -> Iterator[tuple[Subject, list[str]]]:
    """In a worker, unless a fresh import there is not the function that the caller holds."""
    target, why = target_of(backend), "it has no importable name"
    with contextlib.ExitStack() as stack:
        if isinstance(target.function, str):
            try:
                subject = stack.enter_context(opened(target, settings))
            except CannotImport:
                if isinstance(backend, str):
                    raise
            else:
                changed = not isinstance(backend, str) and _changed_here(subject, backend.__module__)
                if not changed:
                    yield subject, []
                    return
                why = f"{changed} is not what a fresh process has"
                stack.close()
        subject = stack.enter_context(opened(target._replace(function=backend), settings))
        yield subject, [f"it ran in this process, where a crash or a hang is not caught: {why}"]


def _changed_here(subject: Subject, module: str) -> str | None:
    from attncheck.harness.worker.state import first_difference  # imports torch

    return first_difference(subject.ask("state", module))
