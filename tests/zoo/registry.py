"""The table of faulty kernels and their labels."""

from collections.abc import Callable
from dataclasses import dataclass

from .serving_kernel import ServingKernel

CAUSES = {
    "top_left_causal", "causal_off_by_one", "inverted_mask", "kv_heads_tiled", "first_kv_head",
    "wrong_scale", "window_off_by_one", "window_sides_swapped", "lse_base_2", "softcap_after_bias",
    "bias_scaled", "option_ignored", "first_batch_row", "first_head", "strides_ignored", "key_dropped",
    "empty_rows_nan", "empty_rows_mean", "row_term_missing", "softcap_derivative_missing", "group_not_summed",
    "queries_padded_to_longest", "queries_split_evenly", "prefix_off_by_one", "tree_transposed", "lse_without_sinks",
    "chunk_slides", "chunk_off_by_one",
}  # fmt: skip
CONDITIONS = {
    "causal", "scale", "mask", "bias", "kv_lens", "key_mask", "window", "softcap", "alibi", "sinks",
    "dropout", "return_lse", "grads", "dtype", "layout", "logits", "empty_rows", "batch", "heads",
    "group", "q_len", "kv_len", "head_dim", "v_dim", "packed", "kv_starts", "cache_rows", "paged",
    "append", "rotary", "quantised", "ragged", "prefix", "tree", "freed", "chunk",
}  # fmt: skip


@dataclass(frozen=True)
class Fault:
    kernel: Callable
    cause: str | None  # None if nothing in CAUSES describes it
    needs: tuple[str, ...]  # it cannot fire without these; a size is listed only if it must exceed 2
    keys: int | None  # the fewest keys at which it can show, if above 2
    source: str | None
    serving: bool


FAULTS: dict[str, Fault] = {}


def fault(
    *,
    cause: str | None = None,
    needs: tuple[str, ...] = (),
    keys: int | None = None,
    source: str | None = None,
):
    """Register a kernel class under its own name."""

    def register(cls):
        assert cls.__name__ not in FAULTS, f"{cls.__name__} is defined twice"
        assert cause is None or cause in CAUSES, cause
        assert CONDITIONS.issuperset(needs), needs
        FAULTS[cls.__name__] = Fault(cls(), cause, needs, keys, source, issubclass(cls, ServingKernel))
        return cls

    return register
