"""Any kernel at the pace of a real one: `paced:PACE__MODULE__NAME`, such as `paced:slow__zoo__plain`."""

import functools
import importlib
import time

import torch

import attncheck


def shapes_and_options(arguments):
    """What torch.compile compiles for: each tensor's shape, dtype and need for a gradient, and each option's value."""
    return tuple(
        (name, (tuple(x.shape), x.dtype, x.requires_grad) if torch.is_tensor(x) else x)
        for name, x in sorted(arguments.items())
    )


def specialisation(arguments):
    """What Triton compiles for: the constants, and whether each size and stride is 1 or a multiple of 16."""
    q, k, v = (arguments[name] for name in "qkv")
    numbers = (*q.shape[2:3], k.shape[2], *q.stride(), *k.stride(), *v.stride())
    constants = (q.dtype, q.shape[3], v.shape[3], q.shape[1] // k.shape[1], q.requires_grad, *sorted(arguments))
    return *constants, *((number == 1, number % 16 == 0) for number in numbers)


# Seconds for each call, seconds for each new key, that key, and whether `compiles=True` is declared.
PACES = {
    "slow": (0.15, 0, specialisation, False),
    "triton": (0, 1, specialisation, False),
    "compiled": (0, 0.5, shapes_and_options, True),
}


def __getattr__(name):
    if name.count("__") != 2 or name.startswith("__"):
        raise AttributeError(name)
    pace, module, attribute = name.split("__")
    kernel, compiled = getattr(importlib.import_module(module), attribute), set()
    each_call, each_key, key_of, declares = PACES[pace]

    @functools.wraps(kernel, updated=())
    def at_that_pace(q, k, v, **options):
        key = key_of({"q": q, "k": k, "v": v, **options})
        time.sleep(each_call + each_key * (key not in compiled))
        compiled.add(key)
        return kernel(q, k, v, **options)

    declarations = getattr(getattr(kernel, "__wrapped__", kernel), "declarations", {})
    return attncheck.backend(at_that_pace, **declarations, compiles=declares)
