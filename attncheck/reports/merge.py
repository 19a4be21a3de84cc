"""Joins the reports of several backends, or of several shards of one search."""

from collections import Counter
from collections.abc import Sequence

from attncheck.harness.data.findings import Finding, Outcome, Reach, Report, Run, Strength, Tally
from attncheck.harness.data.identity import same_fault
from attncheck.harness.errors import UsageError

BEST_FIRST = ("met", "known", "declined", "out of reach", "ruled out", "open")


def merge(reports: Sequence[Report]) -> Report:
    if any(report.gate for report in reports):
        raise UsageError("a gate's report cannot be merged")
    runs: dict[str, Run] = {}
    findings: list[Finding] = []
    for report in reports:
        for run in report.runs:
            earlier = runs.get(run.backend)
            runs[run.backend] = _joined(earlier, run) if earlier else run.model_copy(deep=True)
        earlier_findings = list(findings)  # those of one report are already known to differ
        for finding in report.findings:
            if same := next((f for f in earlier_findings if _same_fault(f, finding)), None):
                same.also = sorted({*same.also, *finding.also, finding.property} - {same.property})
            else:
                findings.append(finding.model_copy())
    for run in runs.values():  # no one shard can judge the plan
        if run.strength and len(run.shards) > 1 and run.has_every_shard and not findings:
            run.problem = run.problem or run.strength.shortfall()
    lost = [shard for report in reports for shard in report.missing_shards]
    joined = {"runs": list(runs.values()), "findings": findings, "missing_shards": lost}
    return reports[0].model_copy(update=joined | {"unfinished": any(report.unfinished for report in reports)})


def missing_shards(report: Report) -> list[str]:
    return [
        f"shard {index}/{count} of {run.backend}"
        for run in report.runs
        for count in sorted({int(shard.partition("/")[2]) for shard in run.shards})
        for index in range(1, count + 1)
        if f"{index}/{count}" not in run.shards
    ]


def _same_fault(a: Finding, b: Finding) -> bool:
    return a.backend == b.backend and same_fault(a.fault(), b.fault(), a.kind)


def _joined(a: Run, b: Run) -> Run:
    if (a.versions, a.device.partition(":")[0]) != (b.versions, b.device.partition(":")[0]):
        raise UsageError(f"the shards of {a.backend} ran on different versions or devices, so they cannot be merged")
    for name, tally in b.properties.items():
        a.properties[name] = _added(a.properties[name], tally) if name in a.properties else tally
    hits = Counter({entry.id: entry.hits for entry in a.known}) + Counter({entry.id: entry.hits for entry in b.known})
    a.known = [e.model_copy(update={"hits": hits[e.id]}) for e in {e.id: e for e in (*a.known, *b.known)}.values()]
    for name, reach in b.coverage.items():
        own = a.coverage.get(name, reach)
        missed = [part for part in own.missed if part in reach.missed]
        a.coverage[name] = Reach(reached=[p for p in (*own.reached, *own.missed) if p not in missed], missed=missed)
    a.strength = _together(a.strength, b.strength) if a.strength and b.strength else None
    a.kernels, a.remarks = (list(dict.fromkeys(items)) for items in (a.kernels + b.kernels, a.remarks + b.remarks))
    a.shards, a.seconds, a.peak = a.shards + b.shards, max(a.seconds, b.seconds), max(a.peak, b.peak)
    a.problem, a.interrupted = a.problem or b.problem, a.interrupted or b.interrupted
    return a


def _together(a: Strength, b: Strength) -> Strength:
    def best(ours: dict[str, Outcome], theirs: dict[str, Outcome]) -> dict[str, Outcome]:
        return {
            name: min(ours.get(name, "open"), theirs.get(name, "open"), key=BEST_FIRST.index) for name in ours | theirs
        }

    return Strength(
        core=best(a.core, b.core),
        scale=best(a.scale, b.scale),
        largest={name: max(a.largest.get(name, 0), b.largest.get(name, 0)) for name in a.largest | b.largest},
        core_is_done=a.core_is_done and b.core_is_done,
        limited_by=a.limited_by or b.limited_by,
    )


def _added(a: Tally, b: Tally) -> Tally:
    totals = {name: getattr(a, name) + getattr(b, name) for name in ("checked", "failed", "known")}
    totals |= {name: dict(Counter(getattr(a, name)) + Counter(getattr(b, name))) for name in ("declined", "unchecked")}
    return a.model_copy(update=totals | {"remark": a.remark or b.remark})
