import math

import numpy as np
import pytest
from hypothesis import given, settings

from attncheck import cases
from attncheck.harness.data.call import Tensor
from attncheck.kernels.call import Call
from attncheck.kernels.case import CACHE_FIELDS, Case
from attncheck.kernels.generation.build import build
from attncheck.kernels.generation.limits import fit
from attncheck.kernels.oracle.expected import ANY_FINITE, expect
from harnessing import EVERY_FEATURE


def solve(q, k, v, dout=None, **options):
    arrays = {"q": q, "k": k, "v": v} | ({} if dout is None else {"dout": dout, "bias": [[0.0] * len(k)]})
    tensors = {name: Tensor(np.array(x, np.float64, ndmin=4), "float64") for name, x in arrays.items()}
    case = Case(dtype="float64", grads=("q", "bias") if dout else ())
    return expect(Call(case, tensors, options), EVERY_FEATURE)


def test_worked_example_forward_and_backward():
    got = solve([[2, -1]], [[0, 0], [1, 0], [1, 1]], [[0, 0], [1, 0], [0, 1]], dout=[[-1, 0]])
    assert got.weights.ravel() == pytest.approx([0.140, 0.576, 0.284], abs=5e-4)
    assert got.ranges["out"].value.ravel() == pytest.approx([0.576, 0.284], abs=5e-4)
    assert got.ranges["dbias"].value.ravel() == pytest.approx([0.081, -0.244, 0.164], abs=5e-4)
    assert got.ranges["dq"].value.ravel() == pytest.approx([-0.057, 0.116], abs=5e-4)


def test_worked_lse_and_merging_two_halves():
    def part(scores, values):
        ranges = solve([[1]], [[s] for s in scores], [[v] for v in values], return_lse=True).ranges
        return ranges["out"].value.item(), ranges["lse"].value.item()

    assert part([1, 3, 2, 5], [1, 2, 3, 4]) == pytest.approx((3.6881, 5.1852), abs=5e-5)
    halves = part([1, 3], [1, 2]), part([2, 5], [3, 4])
    merged = sum(out * math.exp(lse) for out, lse in halves) / sum(math.exp(lse) for _, lse in halves)
    assert merged == pytest.approx(3.6881, abs=5e-5)


def test_equal_causal_scores_give_one_over_t():
    got = solve([[0]] * 5, [[1]] * 5, [[1]] + [[0]] * 4, causal=True)
    assert got.ranges["out"].value.ravel() == pytest.approx([1 / t for t in range(1, 6)])


def test_causal_is_lower_right():
    got = solve([[0]] * 4, [[0]] * 1004, [[0]] * 1004, causal=True)
    assert np.flatnonzero(got.weights[0, 0, 0]).tolist() == list(range(1001))


def test_four_query_heads_read_two_kv_heads_in_groups():
    got = solve(np.zeros((1, 4, 1, 1)), np.zeros((1, 2, 1, 1)), np.arange(2).reshape(1, 2, 1, 1))
    assert got.ranges["out"].value.ravel().tolist() == [0, 0, 1, 1]


def scalar_row(call, b, h, i):
    """One query's output and LSE, straight from the contract's table."""
    q, k, v, options = call["q"].tolist(), call["k"].tolist(), call["v"].tolist(), call.options
    shape = (*call["q"].shape[:3], call["k"].shape[2])
    n, head = int(call["kv_lens"][b]) if "kv_lens" in call else shape[3], h // call.case.group
    position, (left, right) = i + n - shape[2], options.get("window", (None, None))
    logits, values = [], []
    for j in range(n):
        score = options.get("scale", len(q[b][h][i]) ** -0.5) * sum(map(float.__mul__, q[b][h][i], k[b][head][j]))
        if cap := options.get("softcap"):
            score = cap * math.tanh(score / cap)
        if "bias" in call:
            score += float(np.broadcast_to(call["bias"], shape)[b, h, i, j])
        if "alibi_slopes" in call:
            score -= float(np.broadcast_to(call["alibi_slopes"], shape[:2])[b, h]) * abs(position - j)
        hidden = [
            options.get("causal") and j > position and not ("prefix_lens" in call and j < call["prefix_lens"][b]),
            "chunk" in options and j // options["chunk"] != position // options["chunk"],
            "tree_mask" in call and j >= n - shape[2] and not call["tree_mask"][b, i, j - (n - shape[2])],
            left is not None and j < position - left,
            right is not None and j > position + right,
            "mask" in call and not np.broadcast_to(call["mask"], shape)[b, h, i, j],
            "key_mask" in call and not call["key_mask"][b, j],
            score == -math.inf,
        ]
        if not any(hidden):
            logits.append(score)
            values.append(v[b][head][j])
    if "sinks" in call:
        logits.append(float(call["sinks"][h]))
        values.append([0.0] * call.case.out_dim)
    if not logits:
        return [0.0] * call.case.out_dim, -math.inf
    weights = [math.exp(logit - max(logits)) for logit in logits]
    out = [sum(map(float.__mul__, weights, column)) / sum(weights) for column in zip(*values, strict=True)]
    return out, max(logits) + math.log(sum(weights))


def dense(case):
    return fit(case.without("sequences", "dropout_p", "freed_slots", *CACHE_FIELDS), EVERY_FEATURE)


@settings(max_examples=200)
@given(cases(largest=1500).map(dense).filter(lambda case: case.scores < 3000))
def test_reference_agrees_with_a_scalar_loop(case):
    call = build(case.edit(return_lse=True), EVERY_FEATURE)
    ranges = expect(call, EVERY_FEATURE).ranges
    for row in list(np.ndindex(call["q"].shape[:3]))[::-7][:6]:
        out, lse = scalar_row(call, *row)
        assert ranges["out"].value[row] == pytest.approx(out, rel=1e-7, abs=1e-7 * float(abs(call["v"]).max()))
        assert ranges["lse"].value[row] == pytest.approx(lse, rel=1e-9, abs=1e-9)


@settings(max_examples=40)
@given(cases(wanted=["grads"], largest=1500).map(dense).filter(lambda case: case.scores < 3000))
def test_gradients_agree_with_finite_differences(case):
    case = case.without("offset", "values", "logits").edit(dtype="float64", bias_float32=False)
    call = build(case, EVERY_FEATURE)
    ranges = expect(call, EVERY_FEATURE).ranges
    for name in (name for name in case.grads if f"d{name}" in ranges):
        direction = np.random.default_rng(0).standard_normal(call[name].shape)
        ends = [expect(call.changed(**{name: call[name] + step * direction}), EVERY_FEATURE) for step in (1e-6, -1e-6)]
        slope = ((ends[0].ranges["out"].value - ends[1].ranges["out"].value) * call["dout"]).sum() / 2e-6
        assert (ranges[f"d{name}"].value * direction).sum() == pytest.approx(slope, rel=1e-4, abs=1e-4)


@settings(max_examples=150)
@given(cases(largest=20_000))
def test_the_bound_is_never_nan_and_torch_computes_the_same_one(case):
    call = build(case, EVERY_FEATURE)
    on_numpy, on_torch = expect(call, EVERY_FEATURE), expect(call, EVERY_FEATURE, device="cpu")
    for name, (value, allowed) in on_numpy.ranges.items():
        assert (allowed >= 0).all()
        other = on_torch.ranges[name]
        judged = (allowed < ANY_FINITE) & np.isfinite(value)
        assert (abs(other.value[judged] - value[judged]) <= allowed[judged] * 1e-3).all()
        assert np.median(np.append(other.allowed[judged] / (allowed[judged] + 1e-300), 1)) < 1.01


def test_the_bound_is_zero_where_no_visible_value_is_non_zero():
    got = solve([[1], [1]], [[1], [2]], [[0], [100]], causal=True)
    assert got.ranges["out"].allowed[0, 0, 0, 0] == 0 < got.ranges["out"].allowed[0, 0, 1, 0]


def test_a_bound_too_wide_to_show_anything_is_not_a_pass():
    case = Case(q_len=1, kv_len=64, head_dim=4, dtype="bfloat16", offset=-1e5)
    assert not expect(build(case, EVERY_FEATURE), EVERY_FEATURE).sharp
    assert expect(build(case.edit(values="ones"), EVERY_FEATURE), EVERY_FEATURE).sharp
