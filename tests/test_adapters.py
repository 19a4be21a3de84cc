import importlib.util
import os
import shutil
import sys
from pathlib import Path

import pytest

from attncheck import adapters, engine
from attncheck.harness.data.settings import Settings
from attncheck.harness.worker.source import standalone_source
from attncheck.kernels.case import Case
from attncheck.kernels.generation.build import build
from harnessing import CountedSearch, spec_of

interpreted, libraries = pytest.mark.interpreted, pytest.mark.libraries


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("sdpa", 1500),
        ("sdpa-top-left", 500),
        ("sdpa-math", 500),
        ("sdpa-flash", 500),
        ("mha", 1000),
        ("nested", 300),
        ("flex", 60),
        pytest.param("flash-interpreted", 100, marks=interpreted),
        pytest.param("xformers-interpreted", 200, marks=interpreted),
        pytest.param("vllm-interpreted", 60, marks=interpreted),
        pytest.param("sglang-interpreted", 100, marks=interpreted),
        pytest.param("ggml", 1000, marks=libraries),
        pytest.param("transformers-eager", 1000, marks=libraries),
        pytest.param("transformers-sdpa", 1000, marks=libraries),
        pytest.param("jax", 60, marks=libraries),
        pytest.param("onnxruntime", 1000, marks=libraries),
    ],
)
def test_the_real_library_shows_nothing_but_its_known_findings(backends, name, steps):
    subject = backends(name)
    search = CountedSearch(subject, steps, entries=engine.known_findings(subject, Settings()))
    search.run()
    assert [(fault.diagnosis, str(fault.case)) for fault in search.triage.faults] == []
    assert search.stale == set()
    assert search.problem() is None
    idle = {
        name
        for name, tally in search.tallies.items()
        if not (tally.note or tally.unsupported or tally.checked or tally.known or tally.declined)
    }
    assert idle == set()
    declined = sum(count for tally in search.tallies.values() for count in tally.declined.values())
    assert declined < 0.05 * search.steps


@pytest.mark.parametrize(
    ("name", "variant", "kernel"),
    [
        ("sdpa-math", "MATH", "aten::_scaled_dot_product_attention_math"),
        ("sdpa-flash", "FLASH_ATTENTION", "aten::_scaled_dot_product_flash_attention_for_cpu"),
        ("mha", "fast_path", "aten::_native_multi_head_attention"),
    ],
)
def test_the_kernel_that_was_asked_for_is_the_one_that_runs(backends, name, variant, kernel):
    subject = backends(name)
    call = build(Case(q_len=4, kv_len=4, head_dim=8, variant=variant), subject.spec)
    assert kernel in subject.execute(call, trace=True).kernels


@libraries
def test_the_gate_finds_a_key_leaked_by_the_mask_builder_of_transformers(shell, tmp_path):
    planted = tmp_path / "planted" / "transformers"
    installed = Path(importlib.util.find_spec("transformers").origin).parent
    shutil.copytree(installed, planted, copy_function=os.symlink, ignore=shutil.ignore_patterns("masking_utils.*"))
    source = (installed / "masking_utils.py").read_text()
    (planted / "masking_utils.py").write_text(
        source.replace("return kv_idx <= q_idx\n", "return kv_idx <= q_idx + 1\n")
    )
    new = tmp_path / "python"
    new.write_text(f'#!/bin/sh\nPYTHONPATH={planted.parent} exec "{sys.executable}" "$@"\n')
    new.chmod(0o755)
    sides = ("--old", sys.executable, "--new", new)
    ran = shell("attncheck", "gate", "--backend", "transformers-eager", *sides, "--time", "3")
    assert ran.returncode == 1 and "[FAIL] new fault" in ran.stdout, ran.stdout


@libraries
def test_a_release_of_transformers_that_the_adapter_does_not_fit_gives_no_verdict(shell, tmp_path):
    earlier = Path(sys.prefix) / "transformers-4"  # tox installs it
    old = tmp_path / "python"
    old.write_text(f'#!/bin/sh\nPYTHONPATH={earlier} exec "{sys.executable}" "$@"\n')
    old.chmod(0o755)
    ran = shell("attncheck", "gate", "--backend", "transformers-sdpa", "--old", old, "--new", sys.executable)
    assert ran.returncode == 4 and "--old: " in ran.stdout and "transformers 4.57.6" in ran.stdout, ran.stdout


@pytest.mark.parametrize("name", adapters.BUILT_IN)
def test_each_adapter_is_a_backend_whose_source_stands_alone(name):
    module, _, attribute = adapters.locate(name).partition(":")
    function = getattr(importlib.import_module(module), attribute)
    code, entry = standalone_source(function, spec_of(function, name).setup)
    assert "attncheck" not in code and f"def {entry}(" in code
    compile(code, name, "exec")
