from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(
    "module", ["module", "additive_mask", pytest.param("triton_kernel", marks=pytest.mark.interpreted)]
)
def test_the_example_passes(shell, module):
    ran = shell("pytest", "--backend", f"{module}:attention", "--attn-profile", "quick")
    assert ran.returncode == 0, ran.stdout


@pytest.mark.interpreted
def test_the_triton_kernels_limits_are_discovered_from_its_asserts(shell):
    ran = shell("attncheck", "discover", "triton_kernel:undeclared")
    assert ran.returncode == 0, ran.stdout
    assert "head_dims=[16, 32, 64, 128]" in ran.stdout and "length_multiple=128" in ran.stdout


def test_a_projects_own_tests(shell):
    ran = shell("pytest", EXAMPLES / "test_own_property.py")
    assert "2 passed" in ran.stdout, ran.stdout
