"""What can be checked of the GPU adapters without a GPU: real signatures, argument checks, shapes and masks."""

import inspect

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode

from attncheck import cases
from attncheck.adapters import flash, flash4, sdpa, torch_packed, xformers
from attncheck.kernels.case import Case
from attncheck.kernels.conventions import present
from attncheck.kernels.generation.build import build
from attncheck.kernels.generation.limits import fit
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
    assert out.shape == (case.batch, case.q_len, case.q_heads, case.out_dim)
    assert lse is None or lse.shape == (case.batch, case.q_heads, case.q_len)


@settings(max_examples=60)
@given(cases_for(torch_packed.varlen))
def test_varlen_attn_takes_our_calls(case):
    assume(torch_packed.varlen.attncheck_spec.accepts(case))
    call_without_data(torch_packed.varlen, case)


@pytest.mark.parametrize("adapter", [sdpa.efficient, sdpa.cudnn])
def test_a_forced_kernel_that_cannot_run_is_declined_and_never_replaced(adapter):
    x = torch.zeros(1, 1, 8, 8, dtype=torch.float16)
    with pytest.raises(NotImplementedError):
        adapter(x, x, x, variant=adapter.attncheck_spec.variants[0])


@pytest.mark.interpreted
@settings(max_examples=150)
@given(cases_for(flash.on_gpu))
def test_flash_attn_takes_our_calls(case):
    flash._run_on_interpreter()
    try:
        call_without_data(flash.on_gpu, case)
    except NotImplementedError:
        pass
    except Exception as error:
        # The cache call has no shape function: it is enough that it got past its arguments, into a kernel.
        assert case.kv_lens or case.variant == "kvcache"
        assert "flash_attn_triton_amd" in "".join(
            frame.filename for frame in inspect.getinnerframes(error.__traceback__)
        )


@pytest.mark.libraries
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "changes",
    [
        {"causal": True, "window": (3, None), "softcap": 2.5, "return_lse": True, "dtype": "float16"},
        {"sinks": "normal", "scale": 0.3, "head_dim": 24, "v_dim": 128},
        {"kv_lens": (5, 9), "page_size": 128, "return_lse": True},
        {"sequences": ((2, 3), (4, 5)), "return_lse": True},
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
    st.none() | st.tuples(*[st.none() | st.integers(0, 3)] * 2).filter(lambda window: window != (None, None)),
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
