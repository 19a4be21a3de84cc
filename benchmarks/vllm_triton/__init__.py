"""vLLM's Triton attention kernel as backends: `vllm_triton:attention`, and `vllm_triton:mutant_17` for each mutant."""

from vllm_triton import mutation, wrapper
from vllm_triton.kernel import load, sources


def __getattr__(name):
    if name == "attention":
        return wrapper.around(load(sources()))
    if name.startswith("mutant_"):
        mutant = mutation.every_mutant()[int(name.removeprefix("mutant_"))]
        return wrapper.around(load(mutant.sources(), name))
    raise AttributeError(name)
