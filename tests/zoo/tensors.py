"""Tricks that a real kernel gets for free: raw memory, its own backward pass, rounding."""

import torch


class _WithGradientOf(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value, carrier):
        return value.clone()

    @staticmethod
    def backward(ctx, grad):
        return None, grad


def with_gradient_of(value, carrier):
    """`value` in the forward pass, `carrier` in the backward pass."""
    return _WithGradientOf.apply(value.detach(), carrier) if carrier.requires_grad else value.detach()


def on_gradient(x, change):
    """`x`, with the gradient that flows back through it replaced by `change(gradient)`."""
    if x.requires_grad:
        x = x.view_as(x)
        x.register_hook(change)
    return x


def rounded(x, dtype):
    """`x` with the precision of `dtype`, but not its overflow. Gradients pass through unrounded."""
    exact = x.detach()
    near = exact.to(dtype).to(x.dtype)
    return with_gradient_of(torch.where(near.isinf(), exact, near), x)


def contiguous_strides(x):
    return torch.empty(x.shape, device="meta").stride()


def addresses(x, strides=None, shape=None):
    """Each element's distance from the first, in elements."""
    total = torch.zeros((), dtype=torch.int64, device=x.device)
    for size, stride in zip(shape or x.shape, strides or x.stride(), strict=True):
        total = total[..., None] + torch.arange(size, device=x.device) * stride
    return total


def _storage(x):
    return x.data.as_strided((x.untyped_storage().nbytes() // x.element_size(),), (1,), 0)


def peek(x, offsets):
    """The memory at `offsets` from x's first element; zero outside the allocation, so nothing crashes."""
    memory, wanted = _storage(x), offsets + x.storage_offset()
    allowed = wanted.clamp(0, len(memory) - 1)
    return memory[allowed].masked_fill(allowed != wanted, 0)


def misread(x, strides):
    """What a kernel loads if it takes `strides` to be x's strides."""
    if x.numel() == 0 or tuple(strides) == x.stride():
        return x
    return with_gradient_of(peek(x, addresses(x, strides)), x)


def read_as_contiguous(x):
    return x if x.is_contiguous() else misread(x, contiguous_strides(x))


def overwrite(x, values):
    """Store into `x` behind autograd's back, even if its elements overlap."""
    _storage(x)[addresses(x) + x.storage_offset()] = values.detach().to(x.dtype)
