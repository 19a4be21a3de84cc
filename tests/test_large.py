"""Large calls are judged in pieces, and on every row if the weights are equal. Both agree with the reference."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import assume, given, settings

from attncheck import cases
from attncheck.harness.trial import Step, reference
from attncheck.kernels import pieces
from attncheck.kernels.case import Case
from attncheck.kernels.generation.build import build
from attncheck.kernels.generation.limits import fit
from attncheck.kernels.oracle.equal_weights import has_equal_weights, mean_of_visible
from attncheck.kernels.oracle.expected import expect
from harnessing import EVERY_FEATURE

widely = settings(backend="attncheck", max_examples=300)


@widely
@given(cases(largest=5000))
def test_the_pieces_make_up_the_whole_answer(case):
    assume("bias" not in case.grads)
    call = build(case, EVERY_FEATURE)
    with np.errstate(all="ignore"), mock.patch.object(pieces, "PIECE", 1):
        whole, joined = expect(call, EVERY_FEATURE), pieces.answer_in_pieces(call, EVERY_FEATURE)
    assert whole.ranges.keys() <= joined.ranges.keys()
    for name, (value, allowed) in whole.ranges.items():
        judged = allowed < 1e100
        assert np.allclose(
            joined.ranges[name].value[judged],
            value[judged],
            1e-6,
            1e-6 * abs(value[judged]).max(initial=1, where=np.isfinite(value[judged])),
            equal_nan=True,
        )


@widely
@given(cases(largest=5000))
def test_equal_weights_give_the_reference_and_never_a_narrower_bound(case):
    plain = case.without("mask", "bias", "alibi", "storage", "offset", "grads").edit(logits="zero")
    call = replace(build(fit(plain, EVERY_FEATURE), EVERY_FEATURE), rows=None)
    assert has_equal_weights(call)
    derived, closed = expect(call, EVERY_FEATURE).ranges["out"], mean_of_visible(call, EVERY_FEATURE)
    assert np.allclose(
        closed.value, derived.value, 1e-9, 1e-9 * abs(call["v"]).max(initial=1, where=np.isfinite(call["v"]))
    )
    assert (closed.allowed >= derived.allowed * (1 - 1e-9) - 1e-100).all()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_one_wrong_row_among_thousands_is_seen(backends, dtype):
    case = Case(
        q_heads=2, q_len=2048, kv_len=2048, head_dim=64, dtype=dtype, causal=True, logits="zero", values="bands"
    )
    assert 1234 not in build(case, EVERY_FEATURE).rows
    assert backends("zoo:plain").attempt(Step(reference, case)).status == "passed"
    assert (
        "[0, 1, 1234,"
        in backends("samples:one_row_from_another_head")
        .attempt(Step(reference, case.edit(kv_heads=2, q_heads=2)))
        .reason
    )
