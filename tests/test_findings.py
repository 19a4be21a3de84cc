"""What a user does with a finding: runs its script, replays it, reads its reports."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from attncheck import UsageError, engine
from attncheck.harness.data.settings import Settings
from attncheck.harness.faults.recording import load
from attncheck.kernels.properties import PROPERTIES
from attncheck.reports.folder import read_report
from attncheck.writeup import write_up
from harnessing import faults_in

SAVED = Path(__file__).parent / "data" / "format-1"


@pytest.fixture
def written(backends, tmp_path):
    def write(backend):
        subject, settings = backends(backend), Settings(report=tmp_path / "report")
        (fault,) = faults_in(subject, 4000, stop_at_first=True)
        finding = write_up(fault, subject, PROPERTIES, settings)
        engine.journal_for(settings).finish(engine.blank_report(settings).model_copy(update={"findings": [finding]}))
        return finding, settings.report / "findings" / finding.id

    return write


@pytest.mark.parametrize(
    "name",
    [
        "partial_key_tile_dropped",
        "packed_qkv_reads_k_as_v",
        "upstream_gradient_stride_0_taken_as_1",
        "backward_draws_new_dropout_mask",
        "backward_shares_dropout_mask_in_a_group",
        "backward_uses_latest_forwards_lse",
        "dropout_mask_shared_by_heads",
        "keys_cached_by_identity",
        "q_scaled_in_place",
        "output_buffer_reused",
        "output_aliases_v_for_one_key",
        "output_left_in_float32",
        "rank_1_mask_raises",
        "scale_cached_by_shape",
        "last_row_lost_one_call_in_three",
        "append_clears_the_next_slot",
        "nan_output_replaced_by_zero",
    ],
)
def test_the_script_and_the_replay_fail_until_the_bug_is_fixed(written, shell, name):
    finding, folder = written(f"zoo:{name}")
    assert finding.reproduced
    assert "attncheck" not in (folder / "repro.py").read_text()
    fixed = shell(folder / "repro.py", ZOO_FIXED="1")
    assert fixed.returncode == 0, fixed.stdout
    replays = [shell("attncheck", "replay", folder, "--backend", f"zoo:{name}", ZOO_FIXED=x) for x in "01"]
    assert [ran.returncode for ran in replays] == [1, 0], replays


@pytest.mark.parametrize("name", ["segfaults_past_70_keys", "exits_when_causal"])
def test_a_crash_has_a_script_too(written, shell, name):
    finding, folder = written(f"samples:{name}")
    assert finding.reproduced
    assert shell(folder / "repro.py", ZOO_FIXED="1").returncode == 0


def test_a_built_in_backends_script_is_short_and_makes_the_native_call(written):
    finding, folder = written("mha")
    script = (folder / "repro.py").read_text()
    assert finding.reproduced and "torch.nn.MultiheadAttention(" in script
    assert "attncheck" not in script and len(script.splitlines()) < 50


def test_a_finding_saved_in_format_1_still_opens_and_fails(shell):
    finding, recording = load(SAVED / "finding.json")
    assert finding.cause == "top_left_causal" and recording.calls[0].options == {"causal": True}
    assert shell("attncheck", "replay", SAVED, "--backend", "samples:top_left").returncode == 1
    assert shell("attncheck", "replay", SAVED, "--backend", "sdpa").returncode == 0
    assert shell("attncheck", "replay", SAVED, "--backend", "samples:through_numpy").returncode == 5


@pytest.mark.parametrize("kind", ["run", "gate"])
def test_a_report_of_the_first_release_opens_whole(kind):
    folder = SAVED.with_name("format-1-reports") / kind
    report = read_report(folder)
    added = {"findings": {"__all__": {"grids": {"__all__": {"shows"}}}}}
    opened = json.loads(report.model_dump_json(exclude_unset=True, exclude=added))
    stored = json.loads((folder / "report.json").read_text())
    for finding, as_stored in zip(opened["findings"], stored["findings"], strict=True):
        finding["case"] = {name: finding["case"][name] for name in as_stored["case"]}  # a case has more fields now
    assert opened == stored
    assert report.status == 1


def test_a_saved_file_does_not_choose_what_is_imported(shell):
    assert shell("attncheck", "replay", SAVED).returncode == 1
    ran = shell("attncheck", "replay", SAVED, PYTHONPATH="")
    assert ran.returncode == 4 and "--backend samples:top_left" in ran.stdout


def test_saved_cases_and_earlier_findings_run_before_the_search(shell, tmp_path):
    briefly = ("run", "zoo:causal_top_left", "--time", "0.001", "-k", "reference", "-x")
    assert shell("attncheck", *briefly, "--cases", SAVED).returncode == 1
    shell("attncheck", *briefly, "--seed", "1")
    assert (
        json.loads((tmp_path / "attncheck-report/report.json").read_text())["runs"][0]["properties"]["reference"][
            "checked"
        ]
        == 0
    )


def edited(change):
    def edit(folder):
        document = json.loads((folder / "finding.json").read_text())
        change(document)
        (folder / "finding.json").write_text(json.dumps(document))

    return edit


def truncated(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:200])


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (truncated("finding.json"), "finding.json: cannot be parsed"),
        (truncated("tensors.npz"), "tensors.npz: cannot be read"),
        (lambda folder: np.savez(folder / "tensors.npz", x=np.array([print])), "tensors.npz: cannot be read"),
        (lambda folder: np.savez(folder / "tensors.npz", x=np.zeros(1)), "tensors.npz: has no array '0.q'"),
        (edited(lambda d: d.update(format=2)), "format is 2"),
        (edited(lambda d: d["calls"][0]["case"].update(kv_len=10**12)), "calls.0.case: .*size limit"),
        (edited(lambda d: d["calls"][0]["case"].update(kv_len=7)), "calls.0.case.kv_len is 7"),
        (edited(lambda d: d["calls"][0]["case"].update(dtype="int4")), "calls.0.case.dtype"),
        (edited(lambda d: d["claim"].update(measure="os.system")), "claim.measure"),
        (edited(lambda d: d["finding"].update(id="../up")), "finding.id"),
    ],
)
def test_a_damaged_file_is_named_with_its_field(tmp_path, damage, words):
    damage(folder := shutil.copytree(SAVED, tmp_path / "saved"))
    with pytest.raises(UsageError, match=words):
        load(folder / "finding.json")


def test_a_backends_text_stays_text_and_names_no_home(written, shell, tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "step.md"))
    (tmp_path / "report").mkdir()
    (tmp_path / "report" / "mine.txt").write_text("kept")
    finding, folder = written("samples:hostile_message")
    assert finding.reproduced and (tmp_path / "report" / "mine.txt").read_text() == "kept"
    assert "ValueError" in shell(folder / "repro.py").stdout
    for text in ((folder / "issue.md").read_text(), (tmp_path / "step.md").read_text()):
        assert "\\<img" in text and "\n````" in text
        assert f"{Path.home()}/secret" not in text and "\x1b" not in text
    ElementTree.parse(tmp_path / "report" / "junit.xml")


def test_the_html_report_in_a_browser(shell, tmp_path):
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if not chromium and not os.environ.get("CI"):
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    shell("attncheck", "run", "samples:top_left", "samples:hostile_message", "--time", "0.5")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "attncheck-report" / "report.html").as_uri())
        assert page.title() == "attncheck: 2 findings" and len(requests) == 1
        assert page.locator("img").count() == 0 and "<img src=x" in page.locator("article h3").nth(1).inner_text()
        assert page.locator("#matrix tr").first.locator("th").count() == 3
        assert page.locator("article").first.locator(".grid caption").count() == 3
        script = page.locator("article pre").first
        assert not script.is_visible()
        page.locator("article summary").first.click()
        assert "causal=True" in script.inner_text()


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 2), (signal.SIGKILL, -9)])
def test_ctrl_c_and_a_kill_keep_what_was_found(tmp_path, stop, status):
    command = [sys.executable, "-m", "attncheck", "run", "samples:top_left", "--time", "120"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
    # A background job inherits an ignored SIGINT.
    options = {
        "stderr": subprocess.PIPE,
        "text": True,
        "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    }
    with subprocess.Popen(command, cwd=tmp_path, env=environment, **options) as process:
        assert "is being shrunk" in process.stderr.readline()
        assert "found: Causal masking is aligned top-left" in process.stderr.readline()
        process.send_signal(stop)
        assert process.wait() == status
    (script,) = tmp_path.glob("attncheck-report/findings/*/repro.py")
    assert script.with_name("issue.md").is_file() and load(script.with_name("finding.json"))[0].reproduced
    if stop == signal.SIGINT:
        (finding,) = json.loads((tmp_path / "attncheck-report/report.json").read_text())["findings"]
        assert tmp_path / "attncheck-report" / finding["repro"] == script


def test_shards_merge_and_a_missing_one_is_never_a_pass(shell, tmp_path):
    for backend in ("zoo:plain", "samples:top_left"):
        for shard in "12":
            shell("attncheck", "run", backend, "--time", "0.3", "--shard", f"{shard}/2", "--report", backend[0] + shard)
    assert shell("attncheck", "merge", "z1", "z2").returncode == 0
    alone = shell("attncheck", "merge", "z1")
    assert alone.returncode == 3 and "shard 2/2" in alone.stdout
    assert shell("attncheck", "merge", "z1", "z2", "s1", "s2", "--report", "all").returncode == 1
    (finding,) = json.loads((tmp_path / "all/report.json").read_text())["findings"]
    assert (tmp_path / "all" / finding["repro"]).is_file()
