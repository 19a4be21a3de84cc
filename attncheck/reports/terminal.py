"""A report as plain lines, for pytest's summary, the command line and assertion messages."""

import shlex
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from attncheck.harness.data.findings import Finding, Gate, Report, Run
from attncheck.harness.data.settings import Settings
from attncheck.harness.subject import Subject
from attncheck.reports.rendering import advice, code_lines, full_verdict, grid_lines, printable, versions

MOST_REASONS = 12


def header(subject: Subject, settings: Settings) -> str:
    text = f"attncheck {subject.name}: {versions(subject.versions)} on {subject.device} ({subject.hardware})"
    text += f"; seed {settings.seed}"
    if kernels := subject.first_kernels():
        text += f"; kernel: {', '.join(kernels)}"
    return printable(text)


def finding_text(finding: Finding, folder: Path | None) -> str:
    lines = [printable(f"{finding.diagnosis} {advice(finding)}".strip()), "", f"  case: {printable(finding.case)}"]
    if finding.symptom in ("wrong", "nan"):  # for the others, the diagnosis is the message
        lines.append(f"  seen: {printable(finding.message)}")
    if finding.kernels:
        lines.append(f"  kernel: {printable(', '.join(finding.kernels))}")
    if finding.also:
        lines.append(f"  also fails: {', '.join(finding.also)}")
    if finding.meets_model is not None:
        lines.append(f"  your model {'can meet this' if finding.meets_model else 'was not seen to meet this'}")
    if finding.grids:
        lines += ["", *(f"  {line}" for line in grid_lines(finding.grids[:2]))]
    if folder:
        own = folder / "findings" / finding.id
        lines += ["", "  Reproduce with:", f"    python {shlex.quote(str(own / 'repro.py'))}"]
        lines.append(f"    attncheck replay {shlex.quote(str(own))}")
        if not finding.reproduced:
            lines.append(f"    (the script {'was not run' if finding.reproduced is None else 'did not reproduce it'})")
        lines.append(f"  Bug report, ready to paste: {own / 'issue.md'}")
    return "\n".join(lines)


def run_lines(run: Run) -> Iterator[str]:
    yield f"{run.backend}: {run.checked:,} cases checked in {run.seconds:.1f} s; peak error over bound {run.peak:.2f}"
    if run.kernels:
        yield f"  kernels: {', '.join(run.kernels)}"
    supported = {name: tally for name, tally in run.properties.items() if not tally.unsupported}
    reasons: Counter[str] = Counter()
    for tally in supported.values():
        reasons.update({f"declined: {why}": count for why, count in tally.declined.items()})
        reasons.update({f"not checked: {why}": count for why, count in tally.unchecked.items()})
    marks = {reason: index + 1 for index, (reason, _) in enumerate(reasons.most_common())}
    yield f"  {'property':<22}{'checked':>8}{'failed':>8}{'known':>7}{'declined':>10}{'unchecked':>11}  why"
    for name, tally in supported.items():
        why = [marks[f"declined: {x}"] for x in tally.declined] + [marks[f"not checked: {x}"] for x in tally.unchecked]
        counts = (
            (tally.failed, 8),
            (tally.known, 7),
            (sum(tally.declined.values()), 10),
            (sum(tally.unchecked.values()), 11),
        )
        row = f"  {name:<22}{tally.checked:>8}" + "".join(f"{count or '':>{width}}" for count, width in counts)
        yield f"{row}  {' '.join(f'[{mark}]' for mark in sorted(why))}".rstrip()
    for reason, mark in list(marks.items())[:MOST_REASONS]:
        yield f"  [{mark}] {reasons[reason]:,} {reason}"
    if len(marks) > MOST_REASONS:
        yield f"  [{MOST_REASONS + 1}] and up: rarer reasons, which report.html lists"
    if absent := [name for name in run.properties if name not in supported]:
        yield f"  not supported: {', '.join(absent)}"
    for name, tally in supported.items():
        if tally.remark:
            yield f"  note ({name}): {tally.remark}"
    for entry in run.known:
        if entry.stale and entry.from_source:
            yield f"  known finding {entry.id} was read from source, and its witness passes: it is retired"
        elif entry.stale:
            yield f"  known finding {entry.id} no longer fails on its witness: it may be fixed"
        if entry.hits:
            confirmed = ", read from source and confirmed here" if entry.from_source else ""
            yield f"  known finding {entry.id}{confirmed}, met {entry.hits:,} times: {entry.summary}"
    for remark in run.remarks:
        yield from (f"  {line}" for line in remark.splitlines())


def gate_lines(gate: Gate) -> Iterator[str]:
    for side, run in (("old", gate.old), ("new", gate.new)):
        yield f"{side}: {run.backend}, {versions(run.versions)} on {run.device}; {run.checked:,} cases passed"
        yield from (f"  {line}" for line in code_lines(run))
    for dtype, drift in gate.drift.items():
        peaks = f"peak error over bound {drift.old_peak:.2f} -> {drift.new_peak:.2f}"
        yield f"drift in {dtype}: {drift.bit_equal:,} of {drift.compared:,} results bit-equal; {peaks}"
    for change in gate.changes:
        mark = "FAIL" if change.fails else "accepted" if change.accepted else "ok"
        yield f"[{mark}] {change.kind}: {change.summary}" + (f" (findings/{change.finding})" if change.finding else "")
    if entries := [change.entry for change in gate.changes if change.fails and change.entry]:
        yield from ("", "To accept a regression, add its entry to your ledger (--ledger FILE):", "")
        yield from "\n".join(entries).splitlines()


def summary_text(report: Report, folder: Path | None, with_findings: bool = True) -> str:
    lines = [printable(line) for run in report.runs for line in run_lines(run)]
    if report.model:
        lines.append(f"model: {report.model}")
    failing = {change.finding for change in report.gate.changes if change.fails} if report.gate else None
    for finding in report.findings if with_findings else ():
        if failing is None or finding.id in failing:
            lines += [
                "",
                printable(f"--- {finding.backend}: {finding.property} ---"),
                finding_text(finding, folder),
                "",
            ]
    if report.gate:
        lines += map(printable, gate_lines(report.gate))
    where = f" Report: {folder / 'report.html'}" if folder else ""
    return "\n".join([*lines, printable(full_verdict(report) + where)])
