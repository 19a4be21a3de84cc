"""The invariants run through pages and packed batches as they do on plain tensors."""

import pytest

from attncheck.harness.trial import by_name
from attncheck.kernels.properties import PROPERTIES
from harnessing import CountedSearch, first_failure
from storages import REQUIRED

# Each needs no keyword but those that every one of these backends has. With it, a fault that it catches.
INVARIANTS = {
    "value_range": "epsilon_in_denominator",
    "linearity": "partial_key_tile_dropped",
    "future_perturbation": "causal_sees_next_key",
    "padding_isolation": None,
    "hidden_key_isolation": "window_left_one_long",
    "window_edges": "window_left_one_long",
    "key_permutation": "partial_key_tile_dropped",
    "query_permutation": "partial_key_tile_dropped",
    "batch_independence": "partial_key_tile_dropped",
    "head_independence": "kv_heads_tiled",
    "split_merge": "partial_key_tile_dropped",
    "incremental_decoding": "causal_top_left",
    "nan_propagates": None,
    "nan_scores": None,
    "score_overflow": None,
    "determinism": None,
    "invalid_input": None,
}


@pytest.mark.parametrize("storage", REQUIRED)
def test_every_invariant_is_checked_on_a_backend_that_requires(backends, storage):
    search = CountedSearch(backends(f"storages:{storage}"), 500)
    failure = first_failure(search)
    assert failure is None, (failure.message, str(failure.case))
    names = [*INVARIANTS, *(["serving_life"] if storage not in ("packed", "left_padded") else [])]
    assert [name for name in names if not search.tallies[name].checked] == []


@pytest.mark.parametrize("storage", ["paged", "packed"])
@pytest.mark.parametrize("name", [name for name, fault in INVARIANTS.items() if fault])
def test_an_invariant_catches_a_fault_through(backends, storage, name):
    subject = backends(f"storages:{storage}__{INVARIANTS[name]}")
    failure = first_failure(CountedSearch(subject, 300, [by_name(PROPERTIES, name)]))
    assert failure and all(keyword in call for call in failure.calls for keyword in REQUIRED[storage][-2:-1])
