"""A Case: small, frozen data from which a call's tensors are built. Standard library only."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from attncheck.harness.data.case import BaseCase, Dtype, Layout, Storage

Logits = Literal[
    "normal", "zero", "integers", "sparse", "peaked", "sharp", "rising", "falling", "spike", "needle", "last_wins"
]  # fmt: skip
Values = Literal["normal", "one_hot", "bands", "index", "ones", "shifted", "tiny", "huge"]
Upstream = Literal["normal", "ones", "one_column", "one_row", "tiny", "huge"]
MaskPattern = Literal[
    "random", "last_only", "ends", "prefix", "suffix", "blocks", "sparse", "triangle", "rows", "all", "none",
    "pinholes", "documents",
]  # fmt: skip
MaskShape = Literal[
    "bhqk", "b1qk", "1hqk", "11qk", "b11k", "bh1k", "1h1k", "111k", "hqk", "qk", "1k", "k", "bhq1", "q1"
]

LAYOUT_FIELDS = ("q_layout", "k_layout", "v_layout", "mask_layout", "bias_layout", "dout_layout")
CACHE_FIELDS = ("q_lens", "kv_starts", "cache_rows", "page_size", "append", "rotary", "storage")
STORAGE_FIELDS = ("sequences", *CACHE_FIELDS)


@dataclass(frozen=True)
class Case(BaseCase):
    """Every default is the plainest value. Each field past the sizes has a definition in `features/`."""

    kind_name: ClassVar[str] = "kernel"
    always_shown: ClassVar[tuple[str, ...]] = ("batch", "q_heads", "kv_heads", "q_len", "kv_len", "head_dim", "dtype")
    __pydantic_config__: ClassVar[Any] = {"extra": "forbid"}

    batch: int = 1
    q_heads: int = 1
    kv_heads: int = 1
    q_len: int = 1
    kv_len: int = 1
    head_dim: int = 1
    v_dim: int | None = None  # None: the same as head_dim
    dtype: Dtype = "float32"
    variant: str | None = None

    causal: bool = False
    scale: float | None = None
    window: tuple[int | None, int | None] | None = None
    chunk: int | None = None
    prefix_lens: tuple[int, ...] | None = None
    tree_mask: Literal["tree", "chain", "siblings", "random"] | None = None
    softcap: float | None = None
    alibi: bool = False
    alibi_shape: Literal["h", "bh"] = "h"
    sinks: Literal["normal", "high", "low"] | None = None
    far_sinks: bool = False  # high sinks are near 96, not 8
    dropout_p: float = 0.0
    return_lse: bool = False
    mask: MaskPattern | None = None
    mask_shape: MaskShape = "bhqk"
    bias: Literal["normal", "fine", "zero", "large", "shifted", "sentinel"] | None = None
    bias_holes: MaskPattern | None = None
    bias_shape: MaskShape = "bhqk"
    bias_float32: bool = False
    key_mask: Literal["right", "left", "both", "empty_row", "slight"] | None = None
    kv_lens: tuple[int, ...] | None = None  # after any append
    empty_rows: bool = False  # False: every query is given a visible key

    sequences: tuple[tuple[int, int], ...] | None = None  # packed: (queries, keys) of each
    q_lens: tuple[int, ...] | None = None  # packed queries on a paged cache; `q_len` is then the largest
    kv_starts: tuple[int, ...] | None = None
    cache_rows: bool = False
    page_size: int | None = None
    shared_prefix: bool = False
    last_row_apart: bool = False  # it has no share in the prefix
    append: bool = False
    rotary: Literal["halves", "interleaved"] | None = None
    rotary_partial: bool = False
    storage: Storage | None = None
    scale_shape: Literal["head", "token"] = "head"
    v_codes: Literal["middle", "subnormal", "whole"] = "middle"  # the part of its dtype's range that a quantised V uses
    nan_slots: bool = False
    freed_slots: bool = False  # those behind every query's window hold NaN
    steps: tuple[tuple[str, int, int], ...] | None = None  # an engine's life: (action, sequence, tokens)

    grads: tuple[Literal["q", "k", "v", "bias"], ...] = ()
    forward_between: bool = False  # another forward call comes before the backward one, as in any deep network
    refilled: bool = False  # the same q, k and v objects were passed just before, holding other values
    mode: Literal["default", "no_grad", "inference_mode"] = "default"

    logits: Logits = "normal"
    offset: float = 0.0  # added to every score, through q and k
    offset_alternates: bool = False  # only every other query has the offset
    values: Values = "normal"
    one_hot_at_edge: bool = False  # a one-hot V reads the keys from a tile's edge on, not the last ones
    upstream: Upstream = "normal"
    q_layout: Layout = "contiguous"
    k_layout: Layout = "contiguous"
    v_layout: Layout = "contiguous"
    mask_layout: Layout = "contiguous"
    bias_layout: Layout = "contiguous"
    dout_layout: Layout = "contiguous"
    sliced_vectors: bool = False  # kv_lens, alibi_slopes and sinks are contiguous slices of longer tensors

    # Each of these is read by a few properties only.
    nan_in: Literal["q", "k", "v"] = "q"
    huge_hidden_keys: bool = False
    dropout_room: Literal["even", "keys", "queries", "batch"] = "even"
    dropout_ragged: bool = False

    seed: int = 0  # of its numbers, and of nothing else

    @property
    def group(self) -> int:
        return self.q_heads // self.kv_heads

    @property
    def out_dim(self) -> int:
        return self.v_dim or self.head_dim

    @property
    def uses_cache(self) -> bool:
        return Case.has_cache(self)

    @staticmethod
    def has_cache(fields: Any) -> bool:
        """For a case, or a draft of one."""
        return any(getattr(fields, name) for name in CACHE_FIELDS)

    @property
    def is_stored(self) -> bool:
        """Whether k and v are passed otherwise than as plain tensors that hold every key."""
        return self.uses_cache or self.freed_slots

    @property
    def q_rows(self) -> tuple[int, int, int]:
        """The first three axes of q and of the output."""
        return (1, self.q_heads, sum(self.q_lens)) if self.q_lens else (self.batch, self.q_heads, self.q_len)

    @property
    def is_history(self) -> bool:
        return bool(self.steps)

    @property
    def lengths(self) -> tuple[tuple[int, int], ...]:
        """The queries and the keys of each sequence."""
        if self.q_lens and self.kv_lens:
            return tuple(zip(self.q_lens, self.kv_lens, strict=False))
        return self.sequences or tuple((self.q_len, keys) for keys in self.kv_lens or [self.kv_len])

    @property
    def scores(self) -> int:
        """That the reference works out. Where queries are packed, each meets the keys of every sequence."""
        if self.q_lens and self.kv_lens:
            return self.q_heads * max(1, sum(self.q_lens) * sum(self.kv_lens))
        return self.batch * self.q_heads * self.q_len * self.kv_len

    @property
    def own_scores(self) -> int:
        """Each query with the keys of its own sequence alone: what a kernel works out."""
        if self.sequences or self.q_lens:
            return self.q_heads * sum(queries * keys for queries, keys in self.lengths)
        return self.scores

    @property
    def elements(self) -> int:
        """The size of the larger of q and k, or of v if that is wider."""
        keys = self.batch * self.kv_heads * max(self.kv_len, self.page_size or 0)
        return max(math.prod(self.q_rows), keys) * max(self.head_dim, self.out_dim)

    def edit(self, **changes: Any) -> Case:
        """A changed copy. `group` may be set, and is kept when `kv_heads` alone changes."""
        if "group" in changes or ("kv_heads" in changes and "q_heads" not in changes):
            changes["q_heads"] = changes.pop("group", self.group) * changes.get("kv_heads", self.kv_heads)
        return super().edit(**changes)

    def for_predicates(self) -> Case:
        return self.edit(v_dim=self.out_dim)
