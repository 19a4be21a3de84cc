"""Scores attncheck beside the peer recipes: faults caught against seconds, calls and compiles; and false alarms.

`measure` appends one JSON line for each result, so that it can be run in parts. `summary` reads them.
"""

import copy
import functools
import json
import random
import time
from collections import defaultdict
from pathlib import Path

import click
import torch

from common import part_of

import blind
import held_out
import paced
import unseen
import zoo
from attncheck.harness.data.settings import Settings
from attncheck.harness.search.loop import Search
from attncheck.kernels.properties import PROPERTIES
from harnessing import Backends, Meter, PlanAlone, first_failure
from peers import RECIPES
from zoo.serving_kernel import ServingKernel

SECONDS = Settings().search_seconds
SUITES = {"zoo": zoo, "blind": blind, "held_out": held_out, "unseen": unseen}
SERVING = {name for name, kernel in zoo.CORRECT.items() if isinstance(kernel, ServingKernel)}
SERVING |= {name for name, fault in zoo.FAULTS.items() if fault.serving}
# attncheck's default run, its plan alone, and its default run on a kernel at each of the paces.
OURS = ["attncheck", "plan", *paced.PACES]
MARKS = {"seconds": (0.5, 2, 5, 10, 25), "calls": (30, 100, 300, 1000, 3000), "compiles": (10, 30, 100, 300, 1000)}


def attncheck_catches(backends, tool, suite, name, seed):
    subject = backends(f"paced:{tool}__{suite}__{name}" if tool in paced.PACES else f"{suite}:{name}")
    meter = Meter(subject)
    search = PlanAlone(subject, seed=seed) if tool == "plan" else Search(subject, PROPERTIES, Settings(seed=seed))
    caught = first_failure(search) is not None
    used = {"seconds": search.elapsed, "calls": meter.calls, "compiles": len(meter.shapes), "cases": search.steps}
    return {"caught": caught, **used, "problem": None if caught else search.problem()}


def recipe_catches(recipe, name, seed):
    """Rejecting a faulty kernel counts only if its fixed twin passes the same case. That check is not timed.

    A recipe is charged CPU time, so other load on the machine cannot lower its score.
    """
    rng, faulty, keys = random.Random(seed), name in zoo.FAULTS, []

    @functools.wraps(getattr(zoo, name), updated=())
    def kernel(q, k, v, **options):
        keys.append(paced.shapes_and_options({"q": q, "k": k, "v": v, **options}))
        return kernel.__wrapped__(q, k, v, **options)

    cases = rejected = seconds = 0
    while seconds < (SECONDS if faulty else SECONDS / 4) and not (rejected and faulty):
        same_case, started = copy.copy(rng), time.process_time()
        rejects = RECIPES[recipe](kernel, rng)
        cases, seconds = cases + 1, seconds + time.process_time() - started
        rejected += rejects and not (faulty and RECIPES[recipe](zoo.plain, same_case))
    used = {"seconds": seconds, "calls": len(keys), "compiles": len(set(keys)), "cases": cases}
    return {"caught": bool(rejected), **used, "rejected": rejected}


@click.group(help=__doc__)
def main():
    pass


@main.command()
@click.argument("results", type=Path)
@click.option("--tool", "tools", multiple=True, type=click.Choice([*OURS, *RECIPES]), default=["attncheck", *RECIPES])
@click.option("--suite", type=click.Choice(SUITES), default="zoo")
@click.option("--kernels", type=click.Choice(["all", "faults", "dense faults", "correct"]), default="all")
@click.option("--only", multiple=True, help="A kernel's name.")
@click.option("--seed", "seeds", multiple=True, default=[101])
@click.option("--every", default=1, help="Take only every n-th fault: each miss costs a whole run.")
@click.option("--part", default="1/1")
def measure(results, tools, suite, kernels, only, seeds, every, part):
    torch.set_num_threads(1)
    faults = [name for name in SUITES[suite].FAULTS if kernels != "dense faults" or name not in SERVING][::every]
    correct = list(SUITES[suite].CORRECT)
    names = only or {"all": faults + correct, "correct": correct}.get(kernels, faults)
    results.touch()
    done = {(row["tool"], row["kernel"], row["seed"]) for row in _rows(results)}
    # The recipes have no packed or cache calls, and know only the zoo's fixed twin.
    jobs = [(tool, name, seed) for seed in seeds for name in names for tool in tools]
    jobs = [job for job in jobs if job[0] in OURS or (suite == "zoo" and job[1] not in SERVING)]
    with Backends() as backends, results.open("a", buffering=1) as stream:
        for tool, name, seed in (job for job in part_of(jobs, part) if job not in done):
            if tool in OURS:
                row = attncheck_catches(backends, tool, suite, name, seed)
            else:
                row = recipe_catches(tool, name, seed)
            is_faulty = name in SUITES[suite].FAULTS
            print(json.dumps({"tool": tool, "kernel": name, "faulty": is_faulty, "seed": seed, **row}), file=stream)


def _rows(results):
    return [json.loads(line) for line in results.read_text().splitlines()]


@main.command()
@click.argument("results", type=Path)
@click.option("--plot", type=Path, help="A PNG to write; needs matplotlib.")
def summary(results, plot):
    faulty, correct = defaultdict(list), defaultdict(list)
    for row in _rows(results):
        (faulty if row["faulty"] else correct)[row["tool"], row["seed"]].append(row)
    for (tool, seed), rows in sorted(faulty.items()):
        caught, missed = [row for row in rows if row["caught"]], [row["kernel"] for row in rows if not row["caught"]]
        print(f"{tool}, seed {seed}: {len(caught)} of {len(rows)}", missed if len(missed) < 20 else "")
        for unit, marks in MARKS.items():
            print(f"    by {unit}:", {mark: sum(row[unit] <= mark for row in caught) for mark in marks})
    for (tool, seed), rows in sorted(correct.items()):
        blamed, problems = sum(row["caught"] for row in rows), sum(bool(row.get("problem")) for row in rows)
        most = {unit: round(max(row[unit] for row in rows)) for unit in MARKS}
        print(
            f"{tool}, seed {seed}: of {len(rows)} correct kernels, blamed {blamed}, status 5 {problems}; at most {most}"
        )
    if plot:
        _plot({tool: rows for (tool, _), rows in sorted(faulty.items())}, plot)


def _plot(results, path):
    from matplotlib import pyplot

    _, panels = pyplot.subplots(1, len(MARKS), figsize=(10, 3.4), layout="tight", sharey=True)
    for axes, unit in zip(panels, MARKS, strict=True):
        end = max(row[unit] for rows in results.values() for row in rows)
        for tool, rows in results.items():
            used = sorted(row[unit] for row in rows if row["caught"])
            last = max(row[unit] for row in rows) if len(used) < len(rows) else end
            counts = [*range(1, len(used) + 1), len(used)]
            axes.step([*used, last], counts, where="post", label=tool, linewidth=1 + 1.5 * (tool in OURS))
        axes.axhline(len(rows), color="grey", linestyle=":", linewidth=1)
        axes.set(xscale="log", xlabel=unit)
    panels[0].set(ylabel=f"faults caught, of {len(rows)}")
    panels[0].legend(loc="upper left")
    pyplot.savefig(path, dpi=110)


if __name__ == "__main__":
    main()
