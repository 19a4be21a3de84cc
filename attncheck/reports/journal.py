"""Keeps a report's folder true to its latest run, even one that is killed."""

import contextlib
import os
from pathlib import Path

from attncheck.harness.data.findings import Finding, Report, Status
from attncheck.harness.errors import UsageError
from attncheck.reports.folder import summary_markdown, write_finding, write_report, write_views


class Journal:
    def __init__(self, folder: Path | None, blank: Report, findings_only: bool = False) -> None:
        """`findings_only` is for one of several processes that share the folder."""
        self.folder, self.findings_only = folder, findings_only
        self.so_far = blank.model_copy(update={"unfinished": True})
        self.findings: dict[str, Finding] = {}
        self.error: str | None = None  # why the last report could not be written

    def begin(self) -> None:
        """Takes back an earlier run's verdict. The folders of its findings stay."""
        if self.folder and not self.findings_only and (self.folder / "report.json").exists():
            write_views(self.so_far, self.folder)

    def add(self, finding: Finding) -> None:
        if not self.folder:
            return
        with contextlib.suppress(UsageError):  # `finish` tries again, and tells
            write_finding(finding, self.folder)
            self.findings[finding.id] = finding
            self.so_far.findings = list(self.findings.values())
            if not self.findings_only:
                write_views(self.so_far, self.folder)

    def finish(self, report: Report) -> Status:
        """Writes the report, and gives the status to exit with. A failed write never hides a finding."""
        try:
            if self.folder:
                write_report(report, self.folder)
                _add_to_step_summary(report)
        except UsageError as error:
            self.error = str(error)
            return Status.USAGE if report.status == Status.PASSED else report.status
        return report.status


def _add_to_step_summary(report: Report) -> None:
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with open(path, "a", encoding="utf-8", errors="backslashreplace") as stream:
                stream.write(summary_markdown(report))
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from None
