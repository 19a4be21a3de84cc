"""A run inside pytest: one search for each backend, shown as one item for each property.

Under xdist each worker searches a shard, and its report travels to the controller on a test report.
"""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from attncheck import engine
from attncheck.harness.data.findings import Report, Status
from attncheck.harness.data.settings import Settings, read_settings
from attncheck.harness.errors import UsageError
from attncheck.harness.subject import Subject
from attncheck.harness.trial import Property
from attncheck.reports import terminal
from attncheck.reports.merge import merge
from attncheck.reports.rendering import printable, reasons

PREFIX = "attncheck/"


@contextlib.contextmanager
def _as_pytest_error() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None


def register(config: pytest.Config, options: dict[str, Any]) -> None:
    with _as_pytest_error():
        config.pluginmanager.register(Session(config, read_settings(options)), "attncheck-session")


class Shard(pytest.Collector):
    """One search: a backend, and a part of the cases."""

    def __init__(self, *, run: Session, backend: str, shard: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.run, self.backend, self.shard = run, backend, shard
        self.report: Report | None = None
        self.started = False
        self.shown: set[str] = set()

    def collect(self) -> list[PropertyItem]:
        properties = engine.select(None, self.run.kinds[self.backend])
        return [PropertyItem.from_parent(self, name=each.name, checks=each) for each in properties]


class PropertyItem(pytest.Item):
    parent: Shard

    def __init__(self, *, checks: Property, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.checks = checks
        self.payload: dict[str, Any] | None = None

    def runtest(self) -> None:
        shard = self.parent
        if shard.report is None:
            if shard.started:
                pytest.skip("the search did not finish")
            shard.started = True
            shard.report = shard.run.search(shard)
            files = {finding.id: finding.files for finding in shard.report.findings}
            self.payload = {"report": shard.report.model_dump_json(), "files": files}
        report, tally = shard.report, shard.report.runs[0].properties[self.name]
        texts = []
        for finding in report.findings:
            if self.name in (finding.property, *finding.also):
                brief = f"{printable(finding.diagnosis)} (the same fault as above)"
                texts.append(
                    brief if finding.id in shard.shown else terminal.finding_text(finding, shard.run.settings.report)
                )
                shard.shown.add(finding.id)
        if texts:
            pytest.fail("\n\n".join(texts), pytrace=False)
        if not tally.checked:
            pytest.skip(printable(tally.unsupported or reasons(tally) or "no case was checked"))

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"{self.parent.backend}: {self.name}"


class Session:
    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self.config, self.settings = config, settings
        self.targets = {name: engine.target_of(name) for name in config.option.attn_backend}
        self.worker: dict[str, Any] | None = getattr(config, "workerinput", None)
        self.journal = engine.journal_for(settings, findings_only=bool(self.worker))
        self.stack = contextlib.ExitStack()
        self.subjects: dict[str, Subject] = {}
        self.kinds: dict[str, str] = self.worker["attncheck_kinds"] if self.worker else {}  # of each backend
        self.headers: list[str] = []
        self.reports: dict[str, Report] = {}
        self.expected: set[str] = set()
        self.report: Report | None = None
        self.other_failures = False
        self.only_ours = config.args_source != pytest.Config.ArgsSource.ARGS
        config.add_cleanup(self.stack.close)

    def _subject(self, name: str) -> Subject:
        if name not in self.subjects:
            settings = self.settings
            if self.worker and (gpus := self.worker.get("attncheck_gpus", {}).get(name, 0)) > 1:
                index = int(self.worker["workerid"].removeprefix("gw")) % gpus
                settings = settings.model_copy(update={"device": f"cuda:{index}"})
            self.subjects[name] = self.stack.enter_context(engine.loaded(self.targets[name], settings))
        return self.subjects[name]

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        """Loads every backend now, so that one that is missing is one line, before anything runs."""
        if not self.config.option.collectonly:
            with _as_pytest_error():
                self.journal.begin()
        for name in () if self.worker else self.targets:
            with _as_pytest_error():
                subject = self._subject(name)
                engine.known_findings(subject, self.settings)
                self.kinds[name] = subject.spec.kind_name
                self.headers.append(terminal.header(subject, self.settings))

    def pytest_report_header(self) -> list[str]:
        return self.headers

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> None:
        if self.only_ours:
            self.config.args = []

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, session: pytest.Session, items: list[pytest.Item]) -> Generator[None]:
        workers = self.worker["workercount"] if self.worker else 1
        index, count = map(int, self.settings.shard.split("/"))
        for name in self.targets:
            for part in range(1, workers + 1):
                label = name + (f"[{part}]" if workers > 1 else "")
                shard = f"{(index - 1) * workers + part}/{count * workers}"
                details = {"run": self, "backend": name, "shard": shard}
                collector = Shard.from_parent(session, name=label, nodeid=PREFIX + label, **details)
                items.extend(session.genitems(collector))
        return (yield)

    def search(self, shard: Shard) -> Report:
        properties = [
            item.checks for item in shard.session.items if isinstance(item, PropertyItem) and item.parent is shard
        ]
        settings = self.settings.model_copy(update={"shard": shard.shard})
        progress = None if self.worker else self._progress
        stop_at_first = self.config.option.maxfail == 1
        try:
            subject = self._subject(shard.backend)
            return engine.examine(subject, properties, settings, self.journal, stop_at_first, progress)
        except UsageError as error:
            return engine.unusable(shard.backend, properties, settings, error)

    def _progress(self, text: str) -> None:
        reporter, capture = map(self.config.pluginmanager.get_plugin, ("terminalreporter", "capturemanager"))
        if reporter and capture and self.config.option.verbose >= 0:
            with capture.global_and_fixture_disabled():
                reporter.write_line(f"  attncheck: {text}")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if isinstance(item, PropertyItem) and item.payload:
            report.attncheck, item.payload = item.payload, None  # type: ignore[attr-defined]
            if item.parent.report and item.parent.report.status == Status.INTERRUPTED:
                item.session.shouldstop = "interrupted"
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not report.nodeid.startswith(PREFIX):
            self.other_failures |= report.failed
            return
        search = report.nodeid.rpartition("::")[0]
        self.expected.add(search)
        if (payload := getattr(report, "attncheck", None)) and not self.worker:
            self.reports[search] = received = Report.model_validate_json(payload["report"])
            for finding in received.findings:
                finding.files = payload["files"][finding.id]

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["attncheck_kinds"] = self.kinds
        on_any_gpu = {name: s for name, s in self.subjects.items() if s.device == "cuda"}
        node.workerinput["attncheck_gpus"] = {name: s.gpus for name, s in on_any_gpu.items()}

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self.expected |= {name.rpartition("::")[0] for name in ids if name.startswith(PREFIX)}

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> Any:
        from xdist.scheduler import LoadScopeScheduling

        class ShardScheduling(LoadScopeScheduling):  # type: ignore[misc]
            def _split_scope(self, nodeid: str) -> str:
                return nodeid.rpartition("::")[0] if nodeid.startswith(PREFIX) else nodeid

        self.stack.close()  # the controller searches nothing
        return ShardScheduling(config, log)

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        if self.worker or self.config.option.collectonly:
            return (yield)
        self.report = merge(list(self.reports.values()) or [engine.blank_report(self.settings)])
        self.report.missing_shards = sorted(self.expected - self.reports.keys())
        stopped = session.exitstatus in (Status.INTERRUPTED, Status.INCOMPLETE, Status.USAGE)
        self.report.unfinished = stopped and self.report.status == Status.PASSED
        status = self.journal.finish(self.report)
        if session.exitstatus == Status.PASSED or status == Status.FINDINGS:
            session.exitstatus = status
        elif session.exitstatus == Status.FINDINGS and not self.other_failures:
            session.exitstatus = status or Status.INCOMPLETE  # an item failed, yet nothing was found
        return (yield)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.report:
            terminalreporter.section("attncheck")
            folder = None if self.journal.error else self.journal.folder
            terminalreporter.write_line(terminal.summary_text(self.report, folder, with_findings=False))
            if self.journal.error:
                terminalreporter.write_line(printable(f"attncheck: {self.journal.error}"), red=True)
