import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

BRIEFLY = ("--attn-time", "0.5")


def report_in(folder):
    return json.loads((folder / "attncheck-report" / "report.json").read_text())


def test_a_correct_kernel_passes_and_other_tests_are_left_alone(shell, tmp_path):
    (tmp_path / "test_mine.py").write_text("def test_mine(): assert False")
    ran = shell("pytest", "--backend", "zoo:plain", "--attn-seed", "7", *BRIEFLY)
    assert ran.returncode == 0, ran.stdout
    assert "torch 2." in ran.stdout and "seed 7" in ran.stdout and "on cpu" in ran.stdout
    assert report_in(tmp_path)["findings"] == []
    assert "Partial, under the limit of 0.5 s: met " in ran.stdout
    assert shell("pytest", "--backend", "zoo:plain", *BRIEFLY, "test_mine.py").returncode == 1


def test_a_wrong_kernel_fails_and_is_explained(shell, tmp_path):
    ran = shell("pytest", "--backend=samples:top_left", "--junitxml", "junit.xml", *BRIEFLY)
    assert ran.returncode == 1
    assert "top-left" in ran.stdout and "Reproduce with" in ran.stdout
    report = report_in(tmp_path)
    (finding,) = report["findings"]
    assert report["format"] == 1 and finding["property"] and "top-left" in finding["diagnosis"]
    assert [finding["case"][name] for name in ("batch", "q_heads", "kv_heads")] == [1, 1, 1]
    assert finding["case"]["q_len"] + finding["case"]["kv_len"] == 3
    assert shell(tmp_path / "attncheck-report" / finding["repro"]).returncode == 1
    for junit in ("junit.xml", "attncheck-report/junit.xml"):
        assert "top-left" in ElementTree.parse(tmp_path / junit).find(".//failure").get("message")


def test_a_script_finds_a_kernel_that_only_pytests_pythonpath_made_importable(shell, tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src" / "mine.py").write_text("from samples import top_left")
    shell("pytest", "--backend", "mine:top_left", "-o", "pythonpath=src", "-x")
    (finding,) = report_in(tmp_path)["findings"]
    assert "The bug is there" in shell(tmp_path / "attncheck-report" / finding["repro"]).stdout
    assert not {"inputs_unchanged", "output_form"} & {finding["property"], *finding["also"]}


def test_k_selects_properties_and_x_stops_at_the_first_finding(shell, tmp_path):
    assert shell("pytest", "--backend", "samples:top_left", "-k", "key_permutation", *BRIEFLY).returncode == 0
    assert list(report_in(tmp_path)["runs"][0]["properties"]) == ["key_permutation"]
    assert shell("pytest", "--backend", "samples:two_faults", "-x", "--attn-time", "600").returncode == 1
    assert len(report_in(tmp_path)["findings"]) == 1


@pytest.mark.parametrize(("backend", "status"), [("zoo:plain", 0), ("samples:top_left", 1)])
def test_xdist_workers_search_different_shards_into_one_report(shell, tmp_path, backend, status):
    ran = shell("pytest", "--backend", backend, "-n", "2", *BRIEFLY)
    assert ran.returncode == status, ran.stdout
    report = report_in(tmp_path)
    assert sorted(report["runs"][0]["shards"]) == ["1/2", "2/2"]
    assert len(report["findings"]) == status
    assert all((tmp_path / "attncheck-report" / finding["repro"]).is_file() for finding in report["findings"])


def test_xdist_with_x_exits_1(shell):
    assert shell("pytest", "--backend", "samples:top_left", "-n", "2", "-x").returncode == 1


@pytest.mark.skipif(sys.platform != "linux", reason="finds the worker through /proc")
def test_a_lost_xdist_worker_is_never_a_pass(shell):
    ran = shell("pytest", "--backend", "samples:kills_its_pytest_worker", "-n", "2", "--max-worker-restart=0", *BRIEFLY)
    assert ran.returncode not in (0, 1), ran.stdout
    assert "Incomplete" in ran.stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--backend", "spda"], "Did you mean 'sdpa'?"),
        (["--backend", "flash", "--attn-device", "cpu"], "flash-interpreted"),
        (["--backend", "nowhere:attention"], "No module named 'nowhere'"),
        (["--backend", "samples:missing"], "cannot import samples:missing"),
        (["--backend", "samples:other_names"], "Fill in this wrapper"),
        (["--backend", "sdpa", "--attn-profile", "fast"], "'quick', 'default' or 'deep'"),
        (["--backend", "sdpa", "--attn-time", "-1"], "greater than 0"),
        (["--backend", "sdpa", "--attn-device", "gpu"], "no torch device"),
        (["--backend", "sdpa", "--attn-report", __file__], "must be a folder"),
        (["--backend", "sdpa", "--attn-cases", "nowhere"], "nowhere"),
        (["--attn-time", "1"], "Add --attn-backend"),
        (["--backend", "sdpa", "-k", "determinism", *BRIEFLY], "only notes"),
        (["--backend", "sdpa", "-k", "no_such_property"], "Nothing was checked"),
        (["--backend", "samples:declines_everything", *BRIEFLY], "every case was declined (not today)"),
        (["--backend", "samples:always_raises", *BRIEFLY], "no kernel image"),
    ],
)
def test_bad_input_is_named_and_is_no_verdict(shell, arguments, words):
    ran = shell("pytest", *arguments)
    assert ran.returncode not in (0, 1)
    assert words in ran.stdout and "Traceback" not in ran.stdout


def test_a_project_that_owns_backend_keeps_it_and_never_imports_torch(shell, tmp_path):
    (tmp_path / "conftest.py").write_text("def pytest_addoption(parser): parser.addoption('--backend', default='a')")
    (tmp_path / "test_mine.py").write_text(
        "import sys\ndef test_mine(request):\n"
        "    assert request.config.getoption('backend') in 'ab'\n"
        "    assert not {'torch', 'attncheck.engine'} & set(sys.modules)\n"
    )
    for arguments in ([], ["--backend", "b"]):
        assert "1 passed" in shell("pytest", *arguments).stdout
    assert shell("pytest", "--attn-backend", "zoo:plain", *BRIEFLY).returncode == 0


def test_a_bare_checkout_works_without_the_entry_point(tmp_path):
    command = [sys.executable, "-m", "pytest", "--backend", "zoo:plain", f"--attn-report={tmp_path}", "--attn-time=0.3"]
    environment = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, check=True)
    assert (tmp_path / "report.json").is_file()


def test_the_decorator_needs_only_the_standard_library():
    code = "import attncheck; attncheck.backend(layout='bshd')(len)"
    subprocess.run([sys.executable, "-S", "-c", code], cwd=Path(__file__).parents[1], check=True)
