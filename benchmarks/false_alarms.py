"""Runs the plan and the open search on every correct kernel of the zoo. Prints any failure, and the peak error."""

import sys

import click

from common import part_of

import zoo
from harnessing import Backends, CountedSearch


@click.command(help=__doc__)
@click.option("--steps", default=6500, help="For each kernel.")
@click.option("--seed", default=1000)
@click.option("--part", default="1/1")
def main(steps, seed, part):
    alarms = 0
    with Backends() as backends:
        for index, name in part_of(enumerate(zoo.CORRECT), part):
            search = CountedSearch(backends(f"zoo:{name}"), steps, seed=seed + index, plan=True)
            search.run()
            run, faults = search.summary(), search.triage.faults
            print(f"{name}: {run.checked} checked, {len(faults)} false alarms, peak {run.peak}")
            print(f"    up to {run.strength.largest}", flush=True)
            for fault in faults:
                print(f"    {fault.diagnosis}\n    {fault.case}\n    {fault.failure.message}")
            alarms += len(faults)
    sys.exit(bool(alarms))


if __name__ == "__main__":
    main()
