"""Rewrites the table in docs/backends.md from real runs: python scripts/backend_table.py REPORT_FOLDER..."""

import importlib
import re
import sys
from pathlib import Path

from attncheck import adapters
from attncheck.harness.data import spec as specs
from attncheck.kernels.contract import CONVENTIONS, Spec
from attncheck.kernels.signature import read_spec
from attncheck.reports.folder import read_report
from attncheck.reports.merge import merge

FEATURES = {
    "causal": "causal", "scale": "scale", "mask": "mask", "bias": "bias", "kv_lens": "kv_lens", "key_mask": "key_mask",
    "window": "window", "softcap": "softcap", "alibi": "ALiBi", "sinks": "sinks", "dropout_p": "dropout",
    "return_lse": "LSE", "grads": "backward", "sequences": "packed", "page_size": "paged", "append": "append",
    "q_lens": "ragged", "chunk": "chunk", "prefix_lens": "prefix", "tree_mask": "tree",
}  # fmt: skip
PAGE = Path(__file__).parents[1] / "docs" / "backends.md"


def row(run):
    module, _, attribute = adapters.locate(run.backend).partition(":")
    function = getattr(importlib.import_module(module), attribute)
    spec = read_spec(specs.declared(function)[0], specs.parameters_of(function, run.backend), run.backend, "")
    declared = [name for name in (*CONVENTIONS, "empty_lse") if getattr(spec, name) != getattr(Spec, name)]
    reached = {name for name, reach in run.coverage.items() if reach.reached}
    if "gradients" not in run.properties or not run.properties["gradients"].checked:
        reached.discard("grads")
    offered = [name for name in FEATURES if name not in spec.missing]
    return [
        f"`{run.backend}`",
        ", ".join(FEATURES[name] for name in offered if name in reached),
        ", ".join(FEATURES[name] for name in offered if name not in reached),
        ", ".join(f"`{name}={getattr(spec, name)}`" for name in declared),
        f"{run.checked:,} in {run.seconds:.0f} s",
        f"{run.peak:.2f}",
        str(sum(bool(entry.hits) for entry in run.known)),
    ]


if __name__ == "__main__":
    runs = merge([read_report(Path(folder)) for folder in sys.argv[1:]]).runs
    head = ["backend", "passed with", "no case passed with", "conventions", "cases", "peak", "known"]
    rows = [head, ["---"] * len(head), *map(row, sorted(runs, key=lambda r: list(adapters.BUILT_IN).index(r.backend)))]
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in rows)
    between = re.compile(r"(?s)(?<=<!-- table -->\n).*(?=<!-- /table -->)")
    PAGE.write_text(between.sub(table, PAGE.read_text()))
