"""What can be checked of the GPU adapters without a GPU: real signatures, argument checks, shapes and masks."""

import ast
import importlib.metadata
import inspect

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attncheck.adapters import flash, flash4, sdpa, torch_packed, xformers
from attncheck.harness.case import Case
from attncheck.harness.contract import read_spec
from attncheck.harness.generation.build import build
from attncheck.harness.generation.strategies import cases
from attncheck.harness.oracle.problem import unfold
from attncheck.harness.worker.conventions import present


def cases_for(adapter):
    return cases(read_spec(adapter, "adapter"), largest=3000)


def call_on_meta(adapter, case):
    """Meta tensors run a library's Python checks and shape functions, and no kernel."""
    spec = read_spec(adapter, "adapter")
    request = present(build(case, spec), spec)
    tensors = {
        name: torch.tensor(x.values, dtype=getattr(torch, x.dtype), device="cpu" if x.dtype == "int32" else "meta")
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
    call_on_meta(torch_packed.varlen, case)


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
        call_on_meta(flash.on_gpu, case)
    except NotImplementedError:
        pass
    except Exception as error:
        # The cache call has no shape function: it is enough that it got past its arguments, into a kernel.
        assert case.kv_lens or case.variant == "kvcache"
        assert "flash_attn_triton_amd" in "".join(
            frame.filename for frame in inspect.getinnerframes(error.__traceback__)
        )


@pytest.mark.libraries
def test_flash4_has_every_keyword_that_we_pass():
    source = importlib.metadata.distribution("flash-attn-4").locate_file("flash_attn/cute/interface.py").read_text()
    functions = {node.name: node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)}
    dense, varlen = ({a.arg for a in functions[f"flash_attn{kind}_func"].args.args} for kind in ("", "_varlen"))
    ours = ast.parse(inspect.getsource(inspect.unwrap(flash4.flash4))).body[0].body
    nodes = [node for statement in ours for node in ast.walk(statement)]
    passed = {node.arg for node in nodes if isinstance(node, ast.keyword) and node.arg}
    passed |= {key.value for node in nodes if isinstance(node, ast.Dict) for key in node.keys}
    assert {"softmax_scale", "learnable_sink", "page_table"} <= passed <= varlen
    assert {name for name in passed if not name.endswith(("_q", "_k", "_table"))} <= dense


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
    spec = read_spec(xformers.dispatched, "xformers")
    visible = unfold(build(case, spec), spec).visible[0, 0]
    np.testing.assert_array_equal(True if mask is None else mask.materialize(visible.shape).isfinite(), visible)
