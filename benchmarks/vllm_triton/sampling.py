"""Finds the lines that the adapter reaches, and draws the benchmark's mutants from those on them."""

import random
import sys
from pathlib import Path

import numpy as np
import torch

from vllm_triton import kernel
from vllm_triton.mutation import Mutant, every_mutant

SEED, SIZE = 0, 72


def sample() -> list[Mutant]:
    """All are shuffled first, so that a line more or less in another Python's trace cannot redraw the rest."""
    mutants, reached = every_mutant(), reached_lines()
    shuffled = random.Random(SEED).sample(mutants, len(mutants))
    return sorted([each for each in shuffled if (each.file, each.before.lineno) in reached][:SIZE])


def reached_lines() -> set[tuple[str, int]]:
    attention, reached = kernel.backend_of(kernel.sources()), set()
    files = {f"vllm/{file}" for file in kernel.FILES}

    def tracer(frame, event, argument):
        if frame.f_code.co_filename not in files:
            return None
        if event == "line":
            reached.add((Path(frame.f_code.co_filename).name, frame.f_lineno))
        return tracer

    previous = sys.gettrace()
    sys.settrace(tracer)
    try:
        with np.errstate(all="ignore"):
            for call in _calls():
                attention(**call)
    finally:
        sys.settrace(previous)
    return reached


def _calls():
    """Each feature, on the paths where it has lines of its own."""
    one = torch.ones(1)
    yield _call(2, causal=True, softcap=5.0, alibi_slopes=one, sinks=one)
    yield _call(1, causal=True, window=(3, 3))
    yield _call(2, causal=True, prefix_lens=torch.tensor([20], dtype=torch.int32))
    yield _call(2, window=(3, 3))
    yield _call(16, causal=True, chunk=4)
    yield _call(9, dim=256, causal=True, window=(3, 3))
    yield _call(9, dim=256, causal=True, window=(1023, 1023))
    yield _call(9, storage=torch.float8_e4m3fn, k_scale=one, v_scale=one)
    yield _call(9, storage=torch.int8, k_scale=one, v_scale=one)
    yield _call(9, storage=torch.int8, k_scale=one, v_scale=one) | {"v": torch.ones(2, 16, 1, 32, dtype=torch.int8)}
    yield _call(3, cu_seqlens_q=torch.tensor([0, 2, 3], dtype=torch.int32), sequences=2, variant="2d")
    yield _call(136, cu_seqlens_q=torch.arange(18, dtype=torch.int32) * 8, sequences=17, causal=True)  # scratch is full


def _call(queries, dim=32, storage=torch.float32, sequences=1, **options):
    k, v = torch.ones(2, 16, 1, 2 * dim).to(storage).split(dim, -1)
    table, lengths = (torch.tensor([row] * sequences, dtype=torch.int32) for row in ([0, 1], 20))
    q = torch.ones(1, queries, 1, dim)
    return {"q": q, "k": k, "v": v, "block_table": table, "kv_lens": lengths, "scale": 1.0, **options}
