"""vLLM's Triton attention kernel as backends: `vllm_triton:attention`, and `vllm_triton:mutant_17` for each mutant."""

from vllm_triton import mutation
from vllm_triton.kernel import backend_of, sources


def __getattr__(name):
    if name == "attention":
        return backend_of(sources())
    if name.startswith("mutant_"):
        mutant = mutation.every_mutant()[int(name.removeprefix("mutant_"))]
        return backend_of(mutant.sources(), name)
    raise AttributeError(name)
