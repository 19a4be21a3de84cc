"""Over the zoo: one finding for each fault, a right cause and trigger, shrinking, and the scripts.

python benchmarks/diagnosis.py [--python INTERPRETER_WITHOUT_ATTNCHECK] [--part 1/2] [NAME ...]
"""

import os
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

import click

from common import ROOT, part_of

import zoo
from attncheck import writeup
from attncheck.harness.data.settings import Settings
from attncheck.harness.search.loop import Search
from attncheck.kernels.diagnosis.traits import family
from attncheck.kernels.properties import PROPERTIES
from attncheck.reports.script import STILL_THERE
from harnessing import Backends

# Our traits, under the names that the zoo's labels use.
LABELS = {
    "dropout_p": "dropout", "extreme_scores": "logits", "sequences": "packed", "page_size": "paged",
    "storage": "quantised", "bias_holes": "bias", "mask_shape": "mask", "bias_shape": "bias", "q_lens": "ragged",
    "prefix_lens": "prefix", "tree_mask": "tree", "freed_slots": "freed",
}  # fmt: skip


class _UntilExplained(Search):
    """Goes on for `extra` seconds past the first fault, to see whether it is reported twice."""

    extra = 2.0

    @property
    def done(self):
        faults = self.triage.faults
        return super().done or bool(faults and self.elapsed > faults[0].seconds_to_find + self.extra)


def run_script(finding, python: str, fixed: bool) -> subprocess.CompletedProcess:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in finding.files.items():
            Path(folder, name).write_bytes(content)
        environment = os.environ | {"PYTHONPATH": str(ROOT / "tests"), "ZOO_FIXED": str(int(fixed))}
        return subprocess.run([python, "repro.py"], cwd=folder, env=environment, capture_output=True, text=True)


def shows_the_bug(finding, python: str) -> bool:
    ran = run_script(finding, python, fixed=False)
    return ran.returncode != 0 and (STILL_THERE if finding.symptom != "error" else "Error") in ran.stderr


@click.command(help=__doc__)
@click.option("--seed", default=0)
@click.option("--python", help="Run each script under this interpreter, on the fault and on its fixed twin.")
@click.option("--part", default="1/1")
@click.argument("names", nargs=-1)
def main(seed, python, part, names):
    names = part_of(names or zoo.FAULTS, part)
    totals, seconds = Counter(), []
    settings = Settings(seed=seed, report=None)
    with Backends() as backends:
        for name in names:
            label, subject = zoo.FAULTS[name], backends(f"zoo:{name}")
            search = _UntilExplained(subject, PROPERTIES, settings)
            search.run()
            faults = search.triage.faults
            checks = {"caught": bool(faults), "one finding": len(faults) == 1}
            if faults:
                first, case = faults[0], faults[0].case
                cause = first.explanation and first.explanation.cause
                traits = {LABELS.get(trait, trait) for trait in family(first.trigger or {})}
                traits |= {"append"} if case.rotary else set()
                traits |= {"window"} if case.freed_slots else set()
                needs = {{"group": "heads", "v_dim": "head_dim"}.get(need, need) for need in label.needs}
                checks["no other cause than the label's"] = cause in (None, label.cause)
                checks["cause or trigger as labelled"] = bool(cause and cause == label.cause) or needs <= traits
                keys = sum(n for _, n in case.sequences) if case.sequences else case.kv_len
                checks["shrunk"] = keys <= (label.keys or 2)
                totals["cause named"] += bool(cause)
                if python:
                    started = time.monotonic()
                    finding = writeup.write_up(first, subject, PROPERTIES, settings, hurry=not first.reproducer.before)
                    checks["script fails"] = shows_the_bug(finding, python)
                    seconds.append(first.seconds_to_explain + time.monotonic() - started)
                    checks["script passes on the twin"] = run_script(finding, python, fixed=True).returncode == 0
            totals.update(check for check, held in checks.items() if held)
            if missed := [check for check, held in checks.items() if not held]:
                print(f"{name} {label.cause} {label.needs} {label.keys}: NOT {missed}")
                for fault in faults:
                    print(f"    {fault.diagnosis}\n      {fault.case}", flush=True)
    print(f"of {len(names)}:", dict(totals))
    if seconds:
        print(f"median from first sight to written finding: {statistics.median(seconds):.2f} s")


if __name__ == "__main__":
    main()
