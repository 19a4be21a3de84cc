import pytest

import samples
import zoo
from attncheck.kernels.contract import Spec
from attncheck.kernels.discovery import Discovery, decorator_text


@pytest.mark.parametrize(
    "index", [pytest.param(i, marks=[pytest.mark.thorough] * (i % 9 != 1)) for i in range(len(samples.COMBINATIONS))]
)
def test_every_combination_of_conventions_is_discovered(backends, index):
    discovery = Discovery(backends(f"samples:combination_{index}"))
    assert discovery.run()
    assert decorator_text(discovery.spec) == decorator_text(Spec(**samples.COMBINATIONS[index]))
    assert discovery.unknown == []


@pytest.mark.parametrize(
    "name",
    [
        "causal_top_left_in_decode",
        "causal_offset_never_negative",
        "window_of_whole_tiles_one_short",
        "lse_in_base_2_after_split_decode",
        "rows_emptied_by_bias_nan",
        "zero_length_nan_unless_causal",
        "empty_rows_nan_in_dq",
        "weights_rounded_to_bfloat16",
        "kv_heads_tiled",
    ],
)
def test_a_fault_that_resembles_a_convention_is_not_taken_for_one(backends, name):
    assert name in zoo.FAULTS
    discovery = Discovery(backends(f"zoo:{name}"))
    discovery.run()
    assert decorator_text(discovery.spec) == "@attncheck.backend()"


def test_limits_are_discovered_from_what_is_refused(shell):
    ran = shell("attncheck", "discover", "samples:takes_one_case_in_a_thousand")
    assert ran.returncode == 0
    for declaration in (
        'dtypes=["float16"]',
        "gqa=False",
        "equal_lengths=True",
        "length_multiple=128",
        "contiguous=True",
    ):
        assert declaration in ran.stdout


def test_discover_says_what_no_convention_explains(shell):
    ran = shell("attncheck", "discover", "zoo:causal_sees_next_key")
    assert ran.returncode == 1
    assert "Could not tell causal" in ran.stdout and "off by one" in ran.stdout


def test_a_run_prints_the_decorator_only_if_it_explains_every_finding(shell):
    assert (
        '@attncheck.backend(causal="top_left")' in shell("attncheck", "run", "samples:top_left", "--time", "1").stdout
    )
    assert "@attncheck.backend(" not in shell("attncheck", "run", "samples:two_faults", "--time", "1").stdout
