"""Follows ARCHITECTURE.md's recipe for a feature, on a copy of the package."""

import json
import os
import re
import shutil
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[1]
STEP = re.compile(
    r"(?ms)^\d\. [^\n]*?`(attncheck/\S+\.py)`(?: (after|before) `([^`]+)`)?[^\n]*\n\n   ```python\n(.*?)   ```"
)
KERNELS = """
import torch
from zoo import plain


def right(q, k, v, *, causal=False, stride=None):
    ahead = torch.arange(k.shape[2]) - torch.arange(q.shape[2])[:, None] - (k.shape[2] - q.shape[2])
    return plain(q, k, v, causal=causal, mask=None if stride is None else ahead % stride == 0)


def wrong(q, k, v, *, causal=False, stride=None):
    return right(q, k, v, causal=causal, stride=None if causal else stride)
"""


def insert(path, where, anchor, code):
    lines = path.read_text().splitlines(keepends=True)
    if not anchor:
        path.write_text("".join([*lines, "\n\n", code]))
        return
    (at,) = [index for index, line in enumerate(lines) if re.match(rf" +{anchor}(:|$)", line)]
    indent = re.match(" +", lines[at])[0]
    lines.insert(at + (where == "after"), textwrap.indent(code, indent))
    path.write_text("".join(lines))


def test_a_made_up_feature_is_checked_diagnosed_saved_and_replayed(shell, tmp_path):
    copy = tmp_path / "copy"
    shutil.copytree(ROOT / "attncheck", copy / "attncheck", ignore=shutil.ignore_patterns("__pycache__"))
    steps = STEP.findall((ROOT / "ARCHITECTURE.md").read_text())
    assert len(steps) == 3
    for name, where, anchor, code in steps:
        insert(copy / name, where, anchor, textwrap.dedent(code))
    (tmp_path / "strided.py").write_text(KERNELS)

    def attncheck(*arguments):
        return shell("attncheck", *arguments, PYTHONPATH=os.pathsep.join([str(copy), str(ROOT / "tests")]))

    def report():
        return json.loads((tmp_path / "attncheck-report/report.json").read_text())

    assert attncheck("run", "strided:right", "--time", "2").returncode == 0
    assert report()["runs"][0]["coverage"]["stride"]["reached"]

    assert attncheck("run", "strided:wrong", "-x").returncode == 1
    (finding,) = report()["findings"]
    assert finding["cause"] == "option_ignored" and finding["reproduced"]
    assert {"causal", "stride"} <= set(finding["trigger"])
    assert (finding["case"]["stride"], finding["case"]["kv_len"]) == (2, 2)

    assert attncheck("replay", "attncheck-report").returncode == 1
    assert attncheck("replay", "attncheck-report", "--backend", "strided:right").returncode == 0
