"""A report's folder. Files are replaced atomically, and nothing in the folder is ever deleted."""

from pathlib import Path
from xml.etree import ElementTree

from attncheck.harness.data.findings import Finding, Report, Status
from attncheck.harness.data.trigger import in_words
from attncheck.harness.errors import UsageError
from attncheck.harness.faults.recording import read_versioned
from attncheck.harness.files import validated, write_atomically
from attncheck.reports.rendering import full_verdict, printable, reasons, render
from attncheck.reports.terminal import finding_text

FINDING_FILES = ("finding.json", "tensors.npz", "repro.py", "repro.npz")


def write_finding(finding: Finding, folder: Path) -> None:
    for name, content in (finding.files | {"issue.md": issue_markdown(finding).encode()}).items():
        write_atomically(folder / "findings" / finding.id / name, content)


def write_report(report: Report, folder: Path) -> None:
    for finding in report.findings:
        write_finding(finding, folder)
    write_views(report, folder)


def write_views(report: Report, folder: Path) -> None:
    write_atomically(folder / "report.json", report.model_dump_json(indent=1))
    write_atomically(folder / "report.html", html_page(report))
    write_atomically(folder / "summary.md", summary_markdown(report))
    write_atomically(folder / "junit.xml", junit_xml(report))


def read_report(path: Path) -> Report:
    path = path / "report.json" if path.is_dir() else path
    report = validated(Report, read_versioned(path), path)
    for finding in report.findings:
        own = path.parent / "findings" / finding.id
        finding.files = {name: (own / name).read_bytes() for name in FINDING_FILES if (own / name).is_file()}
        if "finding.json" not in finding.files:
            raise UsageError(f"{path}: names the finding {finding.id}, but {own} does not hold it")
    return report


def _script(finding: Finding) -> str:
    return finding.files.get("repro.py", b"").decode()


def issue_markdown(finding: Finding) -> str:
    trigger = in_words(finding.trigger, finding.kind, only=not finding.other_triggers)
    context = {"script": _script(finding), "trigger": trigger[:1].upper() + trigger[1:]}
    return render("issue.md.jinja", finding=finding, **context)


def summary_markdown(report: Report) -> str:
    shown = {change.finding for change in report.gate.changes if change.fails} if report.gate else None
    findings = [finding for finding in report.findings if shown is None or finding.id in shown]
    scripts = {finding.id: _script(finding) for finding in findings}
    return render("summary.md.jinja", report=report, findings=findings, scripts=scripts)


def html_page(report: Report) -> str:
    runs = [report.gate.old, report.gate.new] if report.gate else report.runs
    properties = {name: tally.reason for run in runs for name, tally in run.properties.items()}
    scripts = {finding.id: _script(finding) for finding in report.findings}
    return render("report.html.jinja", report=report, runs=runs, properties=properties, scripts=scripts)


def junit_xml(report: Report) -> bytes:
    rows: list[tuple[str, str, str | None, str, str]] = []  # class, name, outcome, message, body
    for run in report.runs:
        for name, tally in run.properties.items():
            own = [f for f in report.findings if f.backend == run.backend and name in (f.property, *f.also)]
            outcome = "failure" if own else None if tally.checked else "skipped"
            message = own[0].diagnosis if own else tally.unsupported or reasons(tally)
            rows.append((run.backend, name, outcome, message, "\n\n".join(finding_text(f, None) for f in own)))
    for change in report.gate.changes if report.gate else ():
        rows.append((change.kind, change.summary, "failure" if change.fails else None, change.summary, change.entry))
    completed = report.status in (Status.PASSED, Status.FINDINGS) and not report.unfinished
    rows.append(("attncheck", "completed", None if completed else "error", full_verdict(report), ""))

    counts = {"failures": "failure", "errors": "error", "skipped": "skipped"}
    totals = {key: str(sum(row[2] == tag for row in rows)) for key, tag in counts.items()}
    suite = ElementTree.Element("testsuite", totals, name="attncheck", tests=str(len(rows)))
    for group, name, outcome, message, body in rows:
        case = ElementTree.SubElement(suite, "testcase", classname=printable(group), name=printable(name))
        if outcome:
            ElementTree.SubElement(case, outcome, message=printable(message)).text = body
    ElementTree.SubElement(suite, "system-out").text = printable(full_verdict(report))
    return bytes(ElementTree.tostring(suite, encoding="utf-8", xml_declaration=True))
