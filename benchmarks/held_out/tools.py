"""Small pieces that several held-out faults share."""

from dataclasses import replace

from blind.steps import Attention
from blind.tools import on_gradient


def visible_without_causal(call, b):
    """What every mask but the causal one allows."""
    return Attention.visible(replace(call, causal=False), b)


def attend_counting_rows(call, b, times):
    """Correct attention, except that each query row goes into dK and dV as often as `times` [Lq,1] says."""
    out, lse = Attention.attend(call, b)
    frozen = {name: x.detach() for name in ("bias", "sinks", "alibi_slopes") if (x := getattr(call, name)) is not None}
    again, _ = Attention.attend(replace(call, **frozen), replace(b, q=b.q.detach()))
    again = on_gradient(again, lambda grad: grad * (times - 1))
    return out + (again - again.detach()), lse
