"""q, k and v themselves: the recipes for their values, and where they lie in memory."""

from collections.abc import Sequence
from typing import get_args

from attncheck.harness.data.case import Layout
from attncheck.harness.data.layouts import ALIASED
from attncheck.kernels.case import Case, Logits, Values
from attncheck.kernels.contract import Spec
from attncheck.kernels.features.definition import Draft, KernelFeature, evenly

V_DIM = KernelFeature(
    "v_dim",
    often=0,  # it is drawn with the sizes
    of_the_model=True,
    plainest=lambda draft: 16,
    instead=lambda case: [case.without("v_dim"), case.edit(v_dim=None, head_dim=case.out_dim)],
    words="when v has another head dim",
)

# The relative limit of an approximate backend is stated for data of ordinary range.
LOGITS = KernelFeature(
    "logits",
    values=evenly(get_args(Logits)[1:-1], zero=2, needle=2, sparse=2),  # the last is a needle's simplest form
    is_recipe=True,
    often=1.4,
    allowed=lambda spec: ("normal", "zero") if spec.approximate else None,
    instead=lambda case: [case.without("logits")],
    simplest=("zero", "integers", "normal"),
)
OFFSET = KernelFeature(
    "offset",
    in_values=True,
    values={100.0: 2, -100.0: 4, -200.0: 3, 16.0: 0.5, -16.0: 0.5, -2e4: 1, 2e4: 0.3, -1e5: 1, 1e5: 0.3},
    often=1.3,
    fit=lambda draft, spec: 0.0 if spec.approximate else draft.offset,
    simplest=(16.0, -16.0, 100.0, -100.0, -200.0),
    in_triggers=False,  # `extreme_scores` stands for it
)
# The rows without the offset keep a sharp bound.
OFFSET_ALTERNATES = KernelFeature("offset_alternates", in_values=True, share=0.75, needs=("offset",), in_triggers=False)
VALUES = KernelFeature(
    "values",
    values=evenly(get_args(Values)[1:], one_hot=3, bands=2),
    is_recipe=True,
    allowed=lambda spec: ("normal", "one_hot", "ones") if spec.approximate else None,
    simplest=("index", "one_hot", "normal"),
)
ONE_HOT_AT_EDGE = KernelFeature(
    "one_hot_at_edge",
    is_recipe=True,
    share=0.5,  # otherwise the last keys, since a ragged last tile is the likeliest to be wrong
    fit=lambda draft, spec: draft.values == "one_hot",
    needs=("values",),
    simplest=(False,),
)
NAN_IN = KernelFeature("nan_in", values=evenly(["k", "v"]), on_request=True, is_recipe=True)
HUGE_HIDDEN_KEYS = KernelFeature(
    "huge_hidden_keys", in_values=True, on_request=True, words="when hidden keys score about 1e5"
)


def _layouts_of(spec: Spec) -> Sequence[str]:
    return ("contiguous", "guarded") if spec.contiguous else ("contiguous", *spec.layouts)


def _layout_of(tensor: str, often: float = 1.0, needs: tuple[str, ...] = ()) -> KernelFeature:
    def fit(draft: Draft, spec: Spec) -> str:
        layout: str = getattr(draft, f"{tensor}_layout")
        is_cached = Case.has_cache(draft) or draft.nan_slots or draft.freed_slots
        if layout == "huge_stride" and draft.grads:  # autograd may allocate a whole storage
            return "contiguous"
        if layout in ALIASED and is_cached and tensor in ("k", "v"):  # slots that are written to cannot share memory
            return "contiguous"
        return layout

    return KernelFeature(
        f"{tensor}_layout",
        values=evenly(get_args(Layout)[1:], guarded=3, transposed=5, broadcast_heads=2.5, huge_stride=0.4),
        often=often,
        allowed=_layouts_of,
        fit=fit,
        needs=needs,
        simplest=("guarded", "transposed", "wider_buffer"),
        words=f"when {tensor} is not plainly contiguous",
        names_values=True,
    )


Q_LAYOUT = _layout_of("q", often=0.8)
K_LAYOUT = _layout_of("k", often=1.1)
V_LAYOUT = _layout_of("v", often=0.7)
MASK_LAYOUT = _layout_of("mask", needs=("mask", "key_mask"))
BIAS_LAYOUT = _layout_of("bias", needs=("bias",))
DOUT_LAYOUT = _layout_of("dout", needs=("grads",))

SLICED_VECTORS = KernelFeature(
    "sliced_vectors",
    in_values=True,
    fit=lambda draft, spec: "guarded" in _layouts_of(spec),
    needs=("kv_lens", "alibi", "sinks"),
    words="when kv_lens, alibi_slopes or sinks is a slice of a longer tensor",
)
