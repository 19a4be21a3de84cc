import importlib

import pytest

from attncheck import adapters, engine
from attncheck.harness.case import Case
from attncheck.harness.contract import read_spec
from attncheck.harness.generation.build import build
from attncheck.harness.settings import Settings
from attncheck.harness.worker.source import standalone_source
from harnessing import CountedSearch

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
    assert [(fault.diagnosis, str(fault.known.case)) for fault in search.triage.faults] == []
    assert search.stale == set()
    assert search.problem() is None
    idle = {
        name
        for name, tally in search.tallies.items()
        if not (tally.note or tally.unsupported or tally.checked or tally.known or tally.declined)
    }
    assert idle == set()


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


@pytest.mark.parametrize("name", adapters.BUILT_IN)
def test_each_adapter_is_a_backend_whose_source_stands_alone(name):
    module, _, attribute = adapters.locate(name).partition(":")
    function = getattr(importlib.import_module(module), attribute)
    code, entry = standalone_source(function, read_spec(function, name).setup)
    assert "attncheck" not in code and f"def {entry}(" in code
    compile(code, name, "exec")
