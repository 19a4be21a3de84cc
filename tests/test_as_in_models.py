"""What models and serving engines really pass comes up among the deep paths of a default run."""

import functools

import numpy as np
import pytest

import zoo
from attncheck.harness.search.deep_paths import DeepPaths
from attncheck.kernels.case import Case
from attncheck.kernels.kind import KIND
from harnessing import EVERY_FEATURE, spec_of

DENSE = {
    "left padding under a causal mask": lambda c: c.causal and c.key_mask == "left" and c.empty_rows,
    "keys expanded over heads, in backward": lambda c: c.k_layout == "broadcast_heads" and c.grads and c.head_dim >= 64,
    "a head dim of 8 past a multiple of 16": lambda c: c.head_dim > 64 and c.head_dim % 16 == 8,
    "a bias that is a mask too": lambda c: c.bias_holes and c.kv_len > 64,
    "a window that is causal by itself": lambda c: c.window and c.window[1] == 0 and not c.causal,
    "thousands of queries on a few keys": lambda c: c.q_len > 2048 and c.kv_len < 512 and c.grads,
}
SERVING = {
    "a padding row beside a long one": lambda c: c.kv_lens and min(c.kv_lens) == 0 and max(c.kv_lens) > 256,
    "an append to token-major pages": lambda c: c.append and c.page_size and c.k_layout == "transposed",
    "a prefix that only some rows share": lambda c: c.last_row_apart and c.batch > 2,
    "an append that starts a page": lambda c: (
        c.append and (c.page_size or 0) >= 16 and any(n > c.q_len == n % c.page_size for n in c.kv_lens)
    ),
    "calibrated scales": lambda c: c.v_codes == "whole",
}


@functools.cache
def deep_paths(kernel):
    paths = DeepPaths(KIND.planner(spec_of(kernel), None, False), "0")
    return [paths.next() for _ in range(600)]


@pytest.mark.parametrize("kind", DENSE)
def test_dense(kind):
    assert any(map(DENSE[kind], deep_paths(zoo.plain)))


@pytest.mark.parametrize("kind", SERVING)
def test_serving(kind):
    assert any(map(SERVING[kind], deep_paths(zoo.serving)))


def built(**fields):
    case = KIND.fit(Case(batch=3, kv_len=64, head_dim=16, kv_lens=(64, 40, 50), **fields), EVERY_FEATURE)
    return KIND.build(case, EVERY_FEATURE)


@pytest.mark.parametrize(
    ("storage", "part", "least", "most"),
    [("float8_e4m3fn", "whole", 448, 448), ("int8", "whole", 110, 127), ("float8_e4m3fn", "subnormal", 2**-9, 2**-4)],
)
def test_the_codes_of_v_reach_the_ends_of_their_range(storage, part, least, most):
    assert least <= np.abs(built(storage=storage, v_codes=part)["v"][:, :, :40]).max() <= most


def test_the_last_row_can_keep_its_own_pages():
    first, second, last = built(page_size=16, shared_prefix=True, last_row_apart=True)["block_table"][:, :2]
    assert list(first) == list(second) and not set(first) & set(last)
