import random
import tomllib
from dataclasses import replace

import numpy as np
import pytest
import tomli_w
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attncheck import cases
from attncheck.harness.data.dtypes import rounded
from attncheck.harness.data.stored_case import as_toml, read_case
from attncheck.harness.search.schedule import Schedule
from attncheck.harness.sweep import draw_from
from attncheck.harness.trial import reference
from attncheck.harness.worker.executor import Executor
from attncheck.kernels.case import Case
from attncheck.kernels.contract import Spec
from attncheck.kernels.conventions import present
from attncheck.kernels.features import FIELD_OF_KEYWORD, FIELD_OF_NAME, KEYWORDS
from attncheck.kernels.generation.build import build
from attncheck.kernels.generation.cost import CEILING, cost
from attncheck.kernels.generation.limits import fit
from attncheck.kernels.generation.narrowing import narrowed
from attncheck.kernels.oracle.geometry import has_empty_rows
from attncheck.kernels.signature import contradiction_in
from harnessing import EVERY_FEATURE

narrower_limits = st.sampled_from(
    [{"head_dims": (64,)}, {"without": ("softcap",)}, {"max_q_len": 16, "gqa": False}, {"empty_sequences": False}]
)
specs = st.builds(
    Spec,
    keywords=st.sets(st.sampled_from(KEYWORDS)).map(lambda absent: frozenset(KEYWORDS) - absent),
    layout=st.sampled_from(["bhsd", "bshd"]),
    causal=st.sampled_from(["lower_right", "top_left"]),
    empty_rows=st.sampled_from(["zero", "undefined"]),
    dtypes=st.sampled_from([("float16",), Spec.dtypes]),
    head_dims=st.sampled_from([None, (16, 64)]),
    length_multiple=st.sampled_from([1, 1, 16]),
    max_width=st.sampled_from([None, None, 128]),
    limits_with=st.none() | st.dictionaries(st.sampled_from(["window", "block_table", "backward"]), narrower_limits),
    max_q_len=st.sampled_from([None, 32]),
    exclusive=st.lists(st.lists(st.sampled_from(list(FIELD_OF_NAME)), min_size=2, max_size=4).map(tuple), max_size=3),
    only_with=st.dictionaries(st.sampled_from(list(FIELD_OF_KEYWORD)), st.sampled_from(["causal", "window", "mask"])),
    **dict.fromkeys(("gqa", "equal_lengths", "equal_head_dims", "contiguous", "one_sided_window"), st.booleans()),
    **dict.fromkeys(
        ("positive_scale", "empty_sequences", "equal_queries", "bias_gradient", "float32_bias"), st.booleans()
    ),
    **dict.fromkeys(("causal_only", "symmetric_window", "queries_within_keys", "freed_behind_window"), st.booleans()),
).filter(lambda spec: not contradiction_in(spec))
limited_cases = specs.flatmap(lambda spec: st.tuples(st.just(spec), cases(spec, largest=5000)))


@settings(max_examples=400)
@given(specs, cases())
def test_any_case_is_moved_inside_the_limits_in_one_step(spec, case):
    fitted = fit(case, spec)
    assert fit(fitted, spec) == fitted
    assert fitted.dtype in spec.dtypes
    assert fitted.q_len % spec.length_multiple == fitted.kv_len % spec.length_multiple == 0
    assert spec.gqa or fitted.group == 1
    assert not spec.equal_lengths or fitted.q_len == fitted.kv_len
    assert not spec.head_dims or {fitted.head_dim, fitted.out_dim} <= set(spec.head_dims)
    assert not spec.causal_only or fitted.causal
    assert not spec.queries_within_keys or all(queries <= keys for queries, keys in fitted.lengths)
    assert not spec.equal_queries or len({queries for queries, _ in fitted.lengths}) == 1
    assert spec.bias_gradient or "bias" not in fitted.grads
    assert spec.float32_bias or not fitted.bias_float32
    assert not spec.max_width or fitted.q_heads * fitted.head_dim <= spec.max_width
    assert not spec.positive_scale or fitted.scale is None or fitted.scale > 0
    assert spec.empty_sequences or all(map(all, [*(fitted.sequences or ()), fitted.q_lens or ()]))
    for name in spec.limits_with or ():
        assert not fitted.has(FIELD_OF_NAME[name]) or fit(fitted, narrowed(spec, [name])) == fitted
    for group in spec.exclusive:
        assert sum(map(fitted.has, {FIELD_OF_NAME[name] for name in group})) <= 1
    for own, other in spec.only_with.items():
        assert fitted.has(FIELD_OF_NAME[other]) or not fitted.has(FIELD_OF_NAME[own])


@settings(max_examples=300)
@given(limited_cases)
def test_a_call_uses_only_named_keywords_and_has_empty_rows_only_if_asked(spec_and_case):
    spec, case = spec_and_case
    call = build(case, spec)
    request = present(call, spec)
    assert {*request.arguments, *request.options} <= {"q", "k", "v", "dout", *spec.keywords}
    assert case.empty_rows or not has_empty_rows(call, spec)


@settings(max_examples=200)
@given(limited_cases)
def test_every_layout_delivers_the_values_that_the_reference_sees(spec_and_case):
    spec, case = spec_and_case
    executor, buffers = Executor(lambda q, k, v: q, "identity", "cpu"), {}
    arguments = present(build(case, spec), spec).arguments
    tensors = {name: executor._tensor(argument, buffers) for name, argument in arguments.items()}
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(tensor.double().numpy(), arguments[name].values)
        assert tensor.is_contiguous() or not spec.contiguous


@given(st.lists(st.floats(-400, 400, width=32), min_size=1), st.sampled_from(["float16", "bfloat16", "float8_e4m3fn"]))
def test_rounding_agrees_with_torch(numbers, dtype):
    expected = torch.tensor(numbers).to(getattr(torch, dtype)).float().numpy()
    np.testing.assert_array_equal(rounded(np.array(numbers, np.float32), dtype), expected)


@pytest.mark.parametrize("limits", [{"equal_lengths": True}, {"length_multiple": 128}, {"head_dims": (256,)}])
def test_limits_that_round_sizes_up_never_make_a_case_huge(limits):
    schedule = Schedule([reference], Spec(**limits), "a")
    assert max(cost(schedule.next().step.case) for _ in range(3000)) <= CEILING
    assert max(cost(schedule.small_turn(reference).step.case) for _ in range(1000)) <= CEILING / 10


@settings(max_examples=200)
@given(cases(wanted=["far_sinks", "one_hot_at_edge"]), st.sampled_from(["", "nan_propagates", "dropout_rate"]))
def test_a_case_comes_back_from_a_ledger_as_it_was(case, property_name):
    text = tomli_w.dumps(as_toml(case, property_name))
    assert read_case(tomllib.loads(text), "kernel", property_name) == case


def test_a_stored_case_keeps_the_choices_that_its_release_took_from_the_seed():
    stored = {"sinks": "high", "offset": 16.0, "values": "one_hot"}
    odd, even = (read_case(stored | {"seed": seed}, "kernel", "nan_propagates") for seed in (5, 4))
    assert (odd.far_sinks, odd.offset_alternates, odd.one_hot_at_edge, odd.nan_in) == (True, True, True, "v")
    assert even == Case(**stored, nan_in="k", seed=4)


def test_a_serving_engine_takes_every_kind_of_step():
    strategy, rng = cases(wanted=["steps"]), random.Random(0)
    actions = {action for _ in range(30) for action, _, _ in draw_from(strategy, rng)[0].steps}
    assert actions == {"prefill", "decode", "fork", "roll_back", "free"}


def test_a_huge_stride_puts_an_element_past_2_to_the_31():
    spec = replace(EVERY_FEATURE, layout="bshd")
    k = present(build(Case(kv_len=5, head_dim=8, k_layout="huge_stride"), spec), spec).arguments["k"]
    assert max(k.strides) < 2**31 <= 4 * k.strides[1] < k.size


def test_editing_an_unknown_field_is_an_error():
    with pytest.raises(TypeError, match="kv_length"):
        Case().edit(kv_length=3)
