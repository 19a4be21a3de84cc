"""A small serving engine: keeps a cache for several sequences, and calls the backend at each step."""

import numpy as np

from attncheck.harness.data.call import Tensor
from attncheck.harness.data.dtypes import Array, rounded
from attncheck.kernels.call import Call
from attncheck.kernels.generation.values import normal
from attncheck.kernels.trial import Trial

SEQUENCES = 3


class ServingEngine:
    """An unpaged cache is the case of one large page for each sequence.

    Each call is judged on the cache that it is given, and an append on the cache that it leaves, so by
    induction every step is attention over all the tokens so far. Steps that make no sense are passed
    over, so that any subset of a life can be played.
    """

    def __init__(self, trial: Trial) -> None:
        self.trial, self.case = trial, trial.case
        longest = sum(tokens for action, _, tokens in self.case.steps or () if action in ("prefill", "decode"))
        self.page_size = self.case.page_size or max(1, longest)
        self.width = max(1, -(-longest // self.page_size))
        self.pages: dict[int, list[int]] = {}
        self.lengths: dict[int, int] = {}
        self.spare = SEQUENCES * self.width
        shape = (self.spare + 1, self.case.kv_heads, self.page_size)
        filler = np.nan if self.case.nan_slots else 100
        dims = {"k": self.case.head_dim, "v": self.case.out_dim}
        self.cache = {name: np.full((*shape, dim), filler, np.float32) for name, dim in dims.items()}

    def play(self, action: str, sequence: int, tokens: int) -> None:
        vacant = sorted(set(range(SEQUENCES)) - set(self.lengths))
        if action == "prefill" and sequence in range(SEQUENCES):
            self.lengths.setdefault(sequence, 0)
            self.pages.setdefault(sequence, [])
            self._extend([sequence], tokens)
        elif action == "decode" and self.lengths:
            self._extend(sorted(self.lengths), tokens)
        elif action == "fork" and sequence in self.lengths and vacant:
            self.lengths[vacant[0]], self.pages[vacant[0]] = self.lengths[sequence], list(self.pages[sequence])
        elif action == "roll_back" and sequence in self.lengths:
            self.lengths[sequence] = max(0, self.lengths[sequence] - tokens)
            del self.pages[sequence][-(-self.lengths[sequence] // self.page_size) :]
        elif action == "free" and sequence in self.lengths:
            del self.lengths[sequence], self.pages[sequence]

    def _own_pages(self, sequence: int, tokens: int) -> None:
        """Gives the sequence a page of its own for every new slot: shared pages are copied on write."""
        pages, start = self.pages[sequence], self.lengths[sequence]
        for index in range(start // self.page_size, (start + tokens - 1) // self.page_size + 1):
            in_use = [page for owned in self.pages.values() for page in owned]
            if index < len(pages) and in_use.count(pages[index]) == 1:
                continue
            fresh = max(set(range(self.spare)) - set(in_use))
            if index < len(pages):
                for pool in self.cache.values():
                    pool[fresh] = pool[pages[index]]
            pages[index : index + 1] = [fresh]

    def _extend(self, sequences: list[int], tokens: int) -> None:
        case, batch = self.case, len(sequences)
        for sequence in sequences:
            self._own_pages(sequence, tokens)
        table = np.array([(self.pages[s] + [self.spare] * self.width)[: self.width] for s in sequences])
        starts = np.array([self.lengths[sequence] for sequence in sequences])
        new = {name: self._random(batch, case.kv_heads, tokens, x.shape[3]) for name, x in self.cache.items()}
        before = {name: pool.copy() for name, pool in self.cache.items()}
        slots = starts[:, None] + np.arange(tokens)
        for name, pool in self.cache.items():
            pages = np.take_along_axis(table, slots // self.page_size, 1)
            pool[pages, :, slots % self.page_size] = new[name].swapaxes(1, 2)
        self.lengths |= {sequence: self.lengths[sequence] + tokens for sequence in sequences}

        given = before if case.append else {name: pool.copy() for name, pool in self.cache.items()}
        tensors = {name: t for name, t in self.trial.call.tensors.items() if name in ("alibi_slopes", "sinks")}
        if case.page_size:
            tensors["block_table"] = Tensor(table.astype(np.int32), "int32")
        elif case.cache_rows:
            tensors["cache_rows"] = Tensor(table[:, 0].astype(np.int32), "int32")
        else:
            given = {name: pool[table[:, 0]] for name, pool in given.items()}
        tensors["q"] = Tensor(self._random(batch, case.q_heads, tokens, case.head_dim), case.dtype)
        tensors["kv_lens"] = Tensor((starts + (0 if case.append else tokens)).astype(np.int32), "int32")
        for name in "kv":
            tensors[name] = Tensor(given[name], case.dtype)
            if case.append:
                tensors[f"{name}_new"] = Tensor(new[name], case.dtype)
        lengths = tuple(self.lengths[sequence] for sequence in sequences)
        step = case.edit(batch=batch, q_len=tokens, kv_len=self.width * self.page_size, kv_lens=lengths)
        step = step.without("steps", "q_layout", "k_layout", "v_layout")
        self.trial.run(Call(step, tensors, self.trial.call.options))

    def _random(self, *shape: int) -> Array:
        return rounded(normal(self.trial.rng, *shape), self.case.dtype)
