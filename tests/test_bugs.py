"""The real bugs of docs/bugs.md: the right value of each by a second route, and that the search finds them."""

import math
from importlib.resources import files

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from attncheck import adapters, engine
from attncheck.adapters import xformers
from attncheck.adapters.mha import mha
from attncheck.harness.data.call import Tensor
from attncheck.harness.data.settings import Settings
from attncheck.harness.faults.ledger import read_ledgers
from attncheck.harness.trial import Step, by_name
from attncheck.kernels.call import Call
from attncheck.kernels.case import Case
from attncheck.kernels.generation.build import build
from attncheck.kernels.oracle.expected import expect
from attncheck.kernels.properties import PROPERTIES
from harnessing import EVERY_FEATURE, CountedSearch

CPU = torch.device("cpu")
SHIPPED = read_ledgers([files(adapters) / "known_findings.toml"]).known


def ours(q, k, v, **arguments):
    tensors = {name: x for name, x in {"q": q, "k": k, "v": v, **arguments}.items() if torch.is_tensor(x)}
    options = {name: value for name, value in arguments.items() if name not in tensors}
    tensors = {name: Tensor(x.numpy(), str(x.dtype).removeprefix("torch.")) for name, x in tensors.items()}
    return expect(Call(Case(), tensors, options), EVERY_FEATURE).ranges["out"].value


def by_math(*arguments, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return scaled_dot_product_attention(*arguments, **options)


def randn(*shape, dtype=torch.float32):
    return torch.randn(*shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("scale", [0.0, -1.0])
def test_causal_with_a_scale_of_zero_or_below_is_one(scale):
    x = torch.ones(1, 1, 2, 1)
    assert ours(x, x, x, causal=True, scale=scale).ravel().tolist() == [1, 1]
    assert by_math(x, x, x, is_causal=True, scale=scale).flatten().tolist() == [1, 1]


def test_a_float32_mask_means_what_a_float64_one_does():
    x, mask = randn(1, 1, 16, 4, dtype=torch.float64), torch.full((16, 16), -math.inf).triu(1)
    np.testing.assert_allclose(ours(x, x, x, bias=mask), scaled_dot_product_attention(x, x, x, mask.double()))


def test_an_overlapping_query_means_what_a_contiguous_one_does():
    q, k = randn(1, 1, 10).unfold(-1, 8, 1), randn(1, 1, 5, 8)
    np.testing.assert_allclose(ours(q, k, k), scaled_dot_product_attention(q.contiguous(), k, k), atol=1e-6)


def test_a_row_of_finfo_min_has_a_dv_of_one_eighth():
    v = randn(1, 1, 8, 4).requires_grad_()
    mask = torch.full((1, 8), torch.finfo(torch.float32).min)
    by_math(randn(1, 1, 1, 4), v.detach(), v, mask).sum().backward()
    assert (v.grad == 1 / 8).all()


def test_a_mask_of_rank_1_is_broadcast():
    x, mask = randn(1, 1, 3, 2), torch.tensor([True, False, True])
    np.testing.assert_allclose(ours(x, x, x, mask=mask), by_math(x, x, x, mask), atol=1e-6)


def test_a_row_of_padding_is_zero_on_mhas_training_path():
    x, nothing = randn(1, 2, 1, 4), torch.zeros(1, 2, dtype=torch.bool)
    assert not mha(x, x, x, key_mask=nothing).any()
    assert not ours(*[x.transpose(1, 2)] * 3, key_mask=nothing).any()


def test_255_equal_keys_with_values_0_to_254_give_127():
    v = torch.arange(255.0).view(1, 1, 255, 1)
    assert ours(torch.zeros(1, 1, 1, 1), v, v).item() == pytest.approx(127)


@pytest.mark.parametrize(("length", "right"), [(0, 0), (65, 1), (127, 1)])
def test_nan_in_unused_slots_has_no_effect(length, right):
    cache = torch.ones(1, 1, 128, 1).masked_fill(torch.arange(128)[:, None] >= length, math.nan)
    got = ours(torch.ones(1, 1, 1, 1), cache, cache, kv_lens=torch.tensor([length], dtype=torch.int32))
    assert got.item() == pytest.approx(right)


@pytest.mark.parametrize("entry", SHIPPED, ids=lambda entry: entry.id)
def test_a_shipped_entry_pins_its_fault_down(entry):
    assert entry.when
    assert entry.message or entry.property == "reference"


@pytest.mark.parametrize("entry", [entry for entry in SHIPPED if entry.witness], ids=lambda entry: entry.id)
def test_an_independent_kernel_passes_the_witness(backends, entry):
    case = entry.witness.edit(variant=None, dtype=entry.witness.dtype.replace("64", "32"), bias_float32=False)
    subject = backends("zoo:serving" if case.uses_cache or case.sequences else "zoo:plain")
    chosen = by_name(PROPERTIES, entry.property)
    assert subject.attempt(Step(chosen, chosen.adapt(case, subject.spec))).status == "passed"


@pytest.mark.parametrize(
    ("name", "steps", "bugs"),
    [
        ("sdpa", 8000, "causal-scale float32-mask overlapping-query rank-1-mask"),
        ("mha", 500, "empty-rows"),
        pytest.param("transformers-sdpa", 200, "sinks", marks=pytest.mark.libraries),
        pytest.param("ggml", 2000, "half-accumulator softcap-padding", marks=pytest.mark.libraries),
        pytest.param("onnxruntime", 200, "unused-values", marks=pytest.mark.libraries),
    ],
)
def test_the_search_finds_them_without_their_witnesses(backends, name, steps, bugs):
    subject = backends(name)
    entries = [entry.model_copy(update={"witness": None}) for entry in engine.known_findings(subject, Settings())]
    search = CountedSearch(subject, steps, entries=entries)
    search.run()
    assert {f"{name}-{bug}" for bug in bugs.split()} <= set(search.triage.hits)


@pytest.mark.libraries
def test_jax_lets_rows_padded_with_finfo_min_read_the_future(backends):
    search = CountedSearch(backends("jax"), 12, engine.select(["sentinel_padding"]))
    search.run()
    assert "reads future keys" in search.tallies["sentinel_padding"].remark


@pytest.mark.interpreted
def test_xformers_own_masks_hide_what_its_split_k_kernel_reads():
    xformers._run_on_interpreter()
    gappy = xformers.gappy_bias([2], [1, 3], [2], causal=True, window=None, device=CPU)
    assert gappy.materialize((2, 3)).isfinite().tolist() == [[False, True, False], [False, True, True]]
    local = xformers.cache_bias([2, 2], [2, 2], 2, causal=False, window=(0, 0), table=None, device=CPU)
    assert local.materialize((4, 4)).isfinite().equal(torch.eye(4, dtype=torch.bool))


@pytest.mark.parametrize(("keys", "value"), [(1024, 1.0), (4096, 16.0)], ids=["pytorch#174861", "llama.cpp#12433"])
def test_a_constant_v_comes_back_from_a_long_cache(keys, value):
    q, k = torch.zeros(1, 1, 1, 64), torch.zeros(1, 1, keys, 64)
    np.testing.assert_allclose(ours(q, k, k + value), value)


def test_a_page_table_reads_the_page_that_it_names():
    """vllm#50427."""
    v, table = torch.tensor([1.0, 2.0]).view(2, 1, 1, 1), torch.tensor([[1]], dtype=torch.int32)
    assert ours(torch.zeros(1, 1, 1, 1), v * 0, v, block_table=table, kv_lens=table[0]).item() == 2


def test_a_window_on_both_sides_gives_a_constant_v_back():
    """vLLM 0.36.0 gives 1, 2/3, 1/3 and 0."""
    x = torch.zeros(1, 1, 4, 1)
    np.testing.assert_allclose(ours(x, x, x + 1, window=(1, 1)), 1)


def test_a_sink_of_0_beside_alibi_leaves_the_last_of_two_tokens_1():
    """vLLM 0.36.0 gives 1.364."""
    x, v = torch.zeros(1, 1, 2, 1), torch.tensor([1.0, 2.0]).view(1, 1, 2, 1)
    got = ours(x, x, v, causal=True, alibi_slopes=torch.ones(1), sinks=torch.zeros(1))
    assert got[0, 0, 1, 0] == pytest.approx(1)


def test_a_sink_of_0_beside_a_score_of_minus_100_gives_an_lse_of_0():
    """SGLang 1.0.1 gives inf."""
    one = np.ones((1, 1, 1, 1), np.float32)
    arrays = {"q": -100 * one, "k": one, "v": one, "sinks": np.zeros(1, np.float32)}
    call = Call(Case(return_lse=True), {name: Tensor(x, "float32") for name, x in arrays.items()}, {"return_lse": True})
    assert expect(call, EVERY_FEATURE).ranges["lse"].value.item() == pytest.approx(0)


@pytest.mark.parametrize(("queries", "keys", "options"), [(1, 8192, {}), (64, 1, {"softcap": 1.0})])
def test_ones_come_back_where_ggml_gives_a_fraction(queries, keys, options):
    k = torch.zeros(1, 1, keys, 4)
    np.testing.assert_allclose(ours(torch.zeros(1, 1, queries, 4), k, k + 1, **options), 1)


SIBLINGS = {
    "vllm-alibi-sinks": {"q_len": 1},  # decoding
    "sglang-scale-0": {"variant": "decode"},
    "ggml-half-accumulator": {"q_len": 64},  # its tiled kernel sums in float32
    "ggml-softcap-padding": {"mask": "all"},
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.libraries if "ggml" in name else pytest.mark.interpreted)
        for name in SIBLINGS
    ],
)
def test_the_engines_own_other_path_gets_it_right(backends, name):
    (entry,) = (each for each in SHIPPED if each.id == name)
    subject = backends(entry.backends[-1])
    step = entry.witness_step(PROPERTIES, subject.spec)
    assert subject.attempt(step).status == "failed"
    sibling = step.property.adapt(step.case.edit(**SIBLINGS[name]), subject.spec)
    assert subject.attempt(step._replace(case=sibling)).status == "passed"


def test_nan_behind_the_window_of_a_paged_cache_is_not_read():
    """vllm#30887."""
    case = Case(kv_len=2, kv_lens=(2,), page_size=1, window=(0, None), freed_slots=True, values="index")
    call = build(case, EVERY_FEATURE)
    assert np.isnan(call["v"]).any() and expect(call, EVERY_FEATURE).ranges["out"].value.item() == 2
