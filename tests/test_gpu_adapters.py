"""What can be checked of the GPU adapters without a GPU: real signatures, argument checks, shapes and masks."""

import itertools
import traceback

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode

from attncheck import backend, cases, check_case
from attncheck.adapters import flash, flash4, sdpa, torch_packed, xformers
from attncheck.harness.search.covering import Covering
from attncheck.harness.search.schedule import Schedule
from attncheck.harness.trial import reference
from attncheck.kernels.case import Case
from attncheck.kernels.conventions import present
from attncheck.kernels.generation.build import build
from attncheck.kernels.generation.limits import fit
from attncheck.kernels.kind import KIND
from attncheck.kernels.oracle.problem import unfold
from harnessing import spec_of


def cases_for(adapter):
    return cases(spec_of(adapter, "adapter"), largest=3000)


def call_without_data(adapter, case, device="meta"):
    """Meta and fake tensors run a library's Python checks and shape functions, and no kernel."""
    spec = spec_of(adapter, "adapter")
    request = present(build(case, spec), spec)
    tensors = {
        name: torch.tensor(x.values)
        if (x.dtype, device) == ("int32", "meta")
        else torch.empty(x.values.shape, dtype=getattr(torch, x.dtype), device=device)
        for name, x in request.arguments.items()
        if name != "dout"
    }
    returned = adapter(tensors.pop("q"), tensors.pop("k"), tensors.pop("v"), **tensors, **request.options)
    out, lse = returned if case.return_lse else (returned, None)
    batch, heads, queries = case.q_rows
    assert out.shape == (batch, queries, heads, case.out_dim)
    assert lse is None or lse.shape == case.q_rows


@settings(max_examples=60)
@given(cases_for(torch_packed.varlen))
def test_varlen_attn_takes_our_calls(case):
    call_without_data(torch_packed.varlen, case)


@pytest.mark.parametrize("adapter", [sdpa.efficient, sdpa.cudnn])
def test_a_forced_kernel_that_cannot_run_is_declined_and_never_replaced(adapter):
    x = torch.zeros(1, 1, 8, 8, dtype=torch.float16)
    with pytest.raises(NotImplementedError):
        adapter(x, x, x, variant=adapter.attncheck_spec.variants[0])


def planned_cases(adapter, seed):
    planner = KIND.planner(spec_of(adapter, "adapter"), None, goes_far=True)
    shapes = (
        shape for region in (planner.core, planner.scale) for shape in Covering(planner, region, str(seed)).shapes()
    )
    return [shape.case for shape in shapes if shape.case]


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("adapter", [flash.on_gpu, flash4.flash4], ids=["flash", "flash4"])
def test_the_plan_reaches_the_kernels_that_production_runs(adapter, seed):
    planned = planned_cases(adapter, seed)
    general = adapter.attncheck_spec.variants[0]
    others = ("window", "softcap", "alibi", "dropout_p", "kv_lens", "sequences", "v_dim")
    plain = [case for case in planned if case.variant == general and not any(map(case.has, others))]
    kernels = {
        (case.head_dim, case.q_len % 128 == case.kv_len % 128 == 0, case.causal, bool(case.grads))
        for case in plain
        if min(case.q_len, case.kv_len) > 128
    }
    assert kernels >= set(itertools.product([64, 128], *[[False, True]] * 3))
    assert any(case.variant == "split" and case.q_len == 1 and case.kv_len > 400 for case in planned)
    paged = [case for case in planned if case.page_size and max(case.kv_lens) > 2 * case.page_size]
    assert {case.q_len == 1 for case in paged} == {False, True}
    assert any(case.q_lens for case in paged)


@pytest.mark.interpreted
def test_flash_attn_takes_our_calls_and_few_are_declined():
    flash._run_on_interpreter()
    schedule = Schedule([reference], spec_of(flash.on_gpu, "flash"), "0")
    drawn = [case for case in (schedule.next().step.case for _ in range(300)) if case.scores < 50_000]
    declined = 0
    for case in drawn:
        try:
            call_without_data(flash.on_gpu, case)
        except NotImplementedError as error:
            declined += traceback.extract_tb(error.__traceback__)[-1].filename == flash.__file__
        except Exception:
            # The cache call has no shape function: it is enough that it got past its arguments, into a kernel.
            assert case.kv_lens or case.variant in ("kvcache", "split")
            assert "flash_attn_triton_amd" in traceback.format_exc()
    assert declined < 0.05 * len(drawn)


@pytest.mark.interpreted
@pytest.mark.parametrize("variant", ["varlen", "deterministic", "split"])
def test_the_variants_for_a_gpu_give_the_right_answer_on_the_interpreter(variant):
    flash._run_on_interpreter()
    grads = () if variant == "split" else ("q", "k", "v")
    case = Case(batch=2, q_heads=2, q_len=3, kv_len=5, head_dim=16, causal=True, grads=grads, variant=variant)
    on_cpu = backend(flash.flash, layout="bshd", variants=[variant])
    assert check_case(on_cpu, case).status == "passed"


@pytest.mark.libraries
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "changes",
    [
        {"causal": True, "window": (3, None), "softcap": 2.5, "return_lse": True, "dtype": "float16"},
        {"sinks": "normal", "scale": 0.3, "head_dim": 24, "v_dim": 128},
        {"kv_lens": (5, 9), "page_size": 128, "return_lse": True},
        {"sequences": ((2, 3), (4, 5)), "return_lse": True},
        {"q_lens": (3, 1), "kv_lens": (5, 131), "page_size": 128, "causal": True, "variant": "split"},
    ],
)
def test_flash4_compiles_our_calls_for_an_h100(monkeypatch, changes):
    for name, value in {
        "FLASH_ATTENTION_ARCH": "sm_90",
        "CUTE_DSL_ARCH": "sm_90a",
        "FLASH_ATTENTION_NUM_SMS": "132",
    }.items():
        monkeypatch.setenv(name, value)
    flash4._import_flash4()
    case = Case(batch=2, q_heads=4, kv_heads=2, q_len=3, kv_len=131, head_dim=16, dtype="bfloat16").edit(**changes)
    with FakeTensorMode():
        call_without_data(flash4.flash4, fit(case, spec_of(flash4.flash4, "flash4")), "cuda")


@pytest.mark.interpreted
@settings(max_examples=300)
@given(
    st.sampled_from(["dense", "packed", "cache"]),
    st.lists(st.tuples(st.integers(1, 4), st.integers(4, 7)), min_size=1, max_size=3),
    st.booleans(),
    st.none() | st.tuples(*[st.sampled_from([0, 1, 2, 3, 12])] * 2),
)
def test_the_xformers_mask_that_we_choose_hides_the_contracts_keys(kind, lengths, causal, window):
    xformers._run_on_interpreter()
    queries, keys = map(list, zip(*lengths, strict=True))
    case = Case(q_len=queries[0], kv_len=keys[0], causal=causal, window=window)
    try:
        if kind == "dense":
            mask = xformers.dense_bias(causal, window)
        elif kind == "packed":
            mask = xformers.packed_bias(queries, keys, causal, window, torch.device("cpu"))
            case = case.edit(sequences=tuple(lengths), q_len=sum(queries), kv_len=sum(keys))
        else:
            mask = xformers.cache_bias(queries[:1], keys[:1], 8, causal, window, None, torch.device("cpu"))
            case = case.edit(kv_len=8, kv_lens=(keys[0],))
    except NotImplementedError:
        return
    spec = spec_of(xformers.dispatched, "xformers")
    visible = unfold(build(case, spec), spec).visible[0, 0]
    np.testing.assert_array_equal(True if mask is None else mask.materialize(visible.shape).isfinite(), visible)
