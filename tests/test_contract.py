import functools

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import attncheck
import samples
import zoo
from attncheck import adapters
from harnessing import spec_of


def check(function, **options):
    return attncheck.check(function, time=0.3, **options)


def test_only_named_keywords_are_passed_and_only_when_used():
    seen = []

    def attention(q, k, v, tile=32, *, scale, causal=None, **others):
        seen.append((tile, type(scale), causal, tuple(others)))
        return zoo.plain(q, k, v, scale=scale, causal=bool(causal))

    check(attention)
    assert set(seen) == {(32, float, None, ()), (32, float, True, ())}


def test_a_feature_that_is_on_by_default_is_switched_off():
    assert check(lambda q, k, v, causal=True: zoo.plain(q, k, v, causal=causal)).runs[0].checked


def test_cases_stay_inside_the_declared_limits():
    @attncheck.backend(dtypes=[torch.float16], head_dims=[8], length_multiple=4, accepts=lambda case: case.batch < 3)
    def attention(q, k, v):
        assert q.dtype == torch.float16 and q.shape[3] == 8 and k.shape[2] % 4 == 0 and len(q) < 3
        return zoo.plain(q, k, v)

    assert check(attention).runs[0].checked


def test_a_declared_convention_is_tested_as_declared():
    lower_right = attncheck.backend(lambda q, k, v, causal=False: zoo.plain(q, k, v, causal=causal), causal="top_left")
    with pytest.raises(AssertionError, match="though top-left is declared"):
        attncheck.check(lower_right, time=3)


def test_declared_float32_scores_make_overflow_a_finding():
    with pytest.raises(AssertionError, match="finding"):
        attncheck.check(attncheck.backend(zoo.eager, float32_scores=True, dtypes=["float16"]), ["row_sums"], time=0.3)


def test_check_sees_what_the_caller_has_patched_or_switched(monkeypatch):
    assert check(samples.has_a_switch).runs[0].remarks == []
    with sdpa_kernel(SDPBackend.MATH):
        assert "choice of SDPA kernels" in check(samples.has_a_switch).runs[0].remarks[0]
    monkeypatch.setitem(samples.SHORTCUT, "on", True)
    with pytest.raises(AssertionError, match="`causal` is ignored"):
        check(samples.has_a_switch)


def test_check_survives_a_crash_in_an_importable_function():
    with pytest.raises(AssertionError, match="SIGABRT"):
        check(samples.aborts_when_causal)


def test_the_callers_inference_mode_does_not_hide_the_backward_pass():
    with torch.inference_mode(), pytest.raises(AssertionError, match=r"dk\[.*\] is 0"):
        attncheck.check(lambda q, k, v: zoo.plain(q, k.detach(), v), ["gradients"], time=1)


def test_an_exit_in_this_process_is_a_finding():
    with pytest.raises(AssertionError, match="SystemExit"):
        check(lambda q, k, v, causal=False: samples.exits_when_causal(q, k, v, causal=causal))


def test_declarations_are_found_on_a_class_on_forward_and_under_a_partial():
    bshd = attncheck.backend(layout="bshd")

    class Plain(torch.nn.Module):
        def forward(self, q, k, v, causal=False): ...

    class OnForward(Plain):
        forward = bshd(Plain.forward)

    placements = [OnForward(), bshd(type("OnClass", (Plain,), {}))(), functools.partial(bshd(samples.top_left))]
    assert {(spec.layout, *spec.keywords) for spec in (spec_of(f, "f") for f in placements)} == {("bshd", "causal")}
    assert spec_of(Plain(), "f").layout == "bhsd"


def test_parameters_that_are_never_passed_are_named():
    (remark, _) = check(lambda q, k, v, is_causal=False: zoo.plain(q, k, v)).runs[0].remarks
    assert remark.startswith("never passed") and remark.endswith("is_causal")


def test_check_fails_when_nothing_was_checked():
    with pytest.raises(AssertionError, match="Nothing was checked"):
        check("samples:declines_everything")


def test_check_writes_nothing_unless_asked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    check("zoo:plain")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("declaration", "words"),
    [
        ({"layot": "bshd"}, "Did you mean 'layout'"),
        ({"causal": "topleft"}, "Did you mean 'top_left'"),
        ({"dtypes": "float16"}, "takes a list"),
        ({"head_dims": [0]}, "above 0"),
        ({"gqa": "no"}, "True or False"),
    ],
)
def test_a_bad_declaration_is_named(declaration, words):
    with pytest.raises(attncheck.UsageError, match=words):
        attncheck.backend(**declaration)


@pytest.mark.parametrize("function", [lambda q, k: q, lambda *args: 0, lambda q, k, v, heads: q, torch.nn.Linear, 3])
def test_a_signature_that_cannot_be_called_is_a_usage_error(function):
    with pytest.raises(attncheck.UsageError):
        spec_of(function, "mine:attention")


def test_another_package_adds_a_backend_through_an_entry_point(tmp_path, monkeypatch):
    info = tmp_path / "theirs-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: theirs\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[attncheck.backends]\ntheirs = zoo:plain\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert adapters.locate("theirs") == "zoo:plain"
    assert check("theirs").runs[0].backend == "theirs"
