"""Small pieces that faults are made from."""

from dataclasses import replace

import torch.nn.functional as F

from .steps import Attention


def ceil_div(a, b):
    return -(-a // b)


def round_down(a, multiple):
    return a // multiple * multiple


def round_up(a, multiple):
    return ceil_div(a, multiple) * multiple


def tiled(x, size, fill=0):
    """Splits the last axis into [tiles, size], padding the last tile."""
    return F.pad(x, (0, -x.shape[-1] % size), value=fill).unflatten(-1, (ceil_div(x.shape[-1], size), size))


def on_gradient(x, change):
    """x, but the gradient that flows back through it goes through `change`."""
    if x.requires_grad:
        x = x.view_as(x)
        x.register_hook(change)
    return x


def with_gradient_of(value, other):
    """`value` in the forward pass, and `other` in the backward pass."""
    return value.detach() + (other - other.detach())


def dots_with_partial_gradient(call, b, operand, keep):
    """The correct q.k, of which only the entries in `keep` send a gradient to `operand` ("q" or "k")."""
    rest = "k" if operand == "q" else "q"
    to_operand = Attention.dots(call, replace(b, **{rest: getattr(b, rest).detach()}))
    to_rest = Attention.dots(call, replace(b, **{operand: getattr(b, operand).detach()}))
    return on_gradient(to_operand, lambda grad: grad * keep) + (to_rest - to_rest.detach())
