"""Runs the plan on an idle machine and then beside busy processes, and compares its cases and findings."""

import os
import subprocess
import sys
from contextlib import ExitStack

import click

import common  # noqa: F401

from attncheck.harness.data.settings import Settings
from attncheck.harness.faults.triage import Triage
from harnessing import Backends, PlanAlone


def plan_of(backends, name, seed):
    search, steps = PlanAlone(backends(name), seed=seed), []
    search.use_triages(Triage(search.subject, (), Settings().shrink_seconds))
    attempt = search.attempt
    search.attempt = lambda step: steps.append(step) or attempt(step)
    search.run()
    findings = [(fault.failure.symptom, fault.trigger) for fault in search.triage.faults]
    print(f"{name}: {len(steps)} cases and {len(findings)} findings in {search.elapsed:.0f} s", flush=True)
    return steps, findings


@click.command(help=__doc__)
@click.argument("names", nargs=-1, required=True)
@click.option("--seed", default=0)
@click.option("--busy", default=2 * os.cpu_count(), help="The number of busy processes.")
def main(names, seed, busy):
    with Backends() as backends, ExitStack() as load:
        idle = [plan_of(backends, name, seed) for name in names]
        for _ in range(busy):
            process = load.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            load.callback(process.kill)
        loaded = [plan_of(backends, name, seed) for name in names]
    for name, (cases, findings), (cases_again, findings_again) in zip(names, idle, loaded, strict=True):
        print(f"{name}: the same cases: {cases == cases_again}; the same findings: {findings == findings_again}")
    sys.exit(idle != loaded)


if __name__ == "__main__":
    main()
