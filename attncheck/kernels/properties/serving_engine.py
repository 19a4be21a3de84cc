"""A small serving engine: keeps a cache for several sequences, and calls the backend at each step."""

import numpy as np

from attncheck.harness.data.call import Tensor
from attncheck.harness.data.dtypes import Array, rounded
from attncheck.kernels.call import Call
from attncheck.kernels.features.caches import filler
from attncheck.kernels.features.definition import Tensors
from attncheck.kernels.generation.serving_steps import SEQUENCES
from attncheck.kernels.generation.values import normal
from attncheck.kernels.trial import Trial

SAME_IN_EVERY_STEP = ("alibi_slopes", "sinks", "k_scale", "v_scale")


class ServingEngine:
    """An unpaged cache is the case of one large page for each sequence.

    Each call is judged on the cache that it is given, and an append on the cache that it leaves, so by
    induction every step is attention over all the tokens so far. Steps that make no sense are passed
    over, so that any subset of them can be played.
    """

    def __init__(self, trial: Trial) -> None:
        self.trial, self.case = trial, trial.case
        longest = sum(tokens for action, _, tokens in self.case.steps or () if action in ("prefill", "decode"))
        self.page_size = self.case.page_size or max(1, longest)
        self.width = max(1, -(-longest // self.page_size))
        self.pages: dict[int, list[int]] = {}
        self.lengths: dict[int, int] = {}
        self.spare = SEQUENCES * self.width
        stored = self.case.storage or self.case.dtype
        self.cache = {"k": self._pool(self.case.head_dim, stored), "v": self._pool(self.case.out_dim, stored)}

    def _pool(self, dim: int, dtype: str) -> Tensor:
        shape = (self.spare + 1, self.case.kv_heads, self.page_size, dim)
        return Tensor(rounded(np.full(shape, filler(self.case, dtype), np.float32), dtype), dtype)

    def play(self, action: str, sequence: int, tokens: int) -> None:
        vacant = sorted(set(range(SEQUENCES)) - set(self.lengths))
        if action == "prefill" and sequence in range(SEQUENCES):
            self.lengths.setdefault(sequence, 0)
            self.pages.setdefault(sequence, [])
            self._step({sequence: tokens})
        elif action == "decode" and self.lengths:
            self._step(dict.fromkeys(sorted(self.lengths), tokens))
        elif action == "fork" and sequence in self.lengths and vacant:
            self.lengths[vacant[0]], self.pages[vacant[0]] = self.lengths[sequence], list(self.pages[sequence])
        elif action == "roll_back" and sequence in self.lengths:
            self.lengths[sequence] = max(0, self.lengths[sequence] - tokens)
            del self.pages[sequence][-(-self.lengths[sequence] // self.page_size) :]
        elif action == "free" and sequence in self.lengths:
            del self.lengths[sequence], self.pages[sequence]

    def _step(self, new_tokens: dict[int, int]) -> None:
        """One call, in which each of these sequences gets so many more tokens."""
        case, sequences = self.case, list(new_tokens)
        for sequence, tokens in new_tokens.items():
            self._own_pages(sequence, tokens)
        before, lengths_before = self._as_given(sequences), [self.lengths[each] for each in sequences]
        written = [self._write(sequence, tokens) for sequence, tokens in new_tokens.items()]
        lengths = [self.lengths[each] for each in sequences]

        tensors = {name: each for name, each in self.trial.call.tensors.items() if name in SAME_IN_EVERY_STEP}
        tensors |= before if case.append else self._as_given(sequences)
        tensors["kv_lens"] = _whole(lengths_before if case.append else lengths)
        if case.kv_starts:
            tensors["kv_starts"] = _whole([0] * len(sequences))
        for name in "kv" if case.append else ():
            tensors[f"{name}_new"] = Tensor(np.stack([each[name] for each in written]), case.dtype)
        tensors |= self._queries(list(new_tokens.values()))
        step = case.edit(kv_len=self.width * self.page_size).without("steps", "q_layout", "k_layout", "v_layout")
        self.trial.run(Call(step, tensors, self.trial.call.options).changed())

    def _queries(self, counts: list[int]) -> Tensors:
        case = self.case
        return {"q": Tensor(self._random(case.dtype, len(counts), case.q_heads, counts[0], case.head_dim), case.dtype)}

    def _own_pages(self, sequence: int, tokens: int) -> None:
        """Gives the sequence a page of its own for every new slot: shared pages are copied on write."""
        pages, start = self.pages[sequence], self.lengths[sequence]
        for index in sorted({slot // self.page_size for slot in range(start, start + tokens)}):
            in_use = [page for owned in self.pages.values() for page in owned]
            if index < len(pages) and in_use.count(pages[index]) == 1:
                continue
            fresh = max(set(range(self.spare)) - set(in_use))
            if index < len(pages):
                for pool in self.cache.values():
                    pool.values[fresh] = pool.values[pages[index]]
            pages[index : index + 1] = [fresh]

    def _write(self, sequence: int, tokens: int) -> dict[str, Array]:
        """Adds random tokens to the cache, and returns them as [H,tokens,D]."""
        slots = self.lengths[sequence] + np.arange(tokens)
        pages, written = np.array(self.pages[sequence], int)[slots // self.page_size], {}
        for name, pool in self.cache.items():
            written[name] = self._random(pool.dtype, self.case.kv_heads, tokens, pool.values.shape[3])
            pool.values[pages, :, slots % self.page_size] = written[name].swapaxes(0, 1)
        self.lengths[sequence] += tokens
        return written

    def _as_given(self, sequences: list[int]) -> Tensors:
        """A copy of the cache as it is now, and the way to these sequences in it."""
        table = np.array([(self.pages[each] + [self.spare] * self.width)[: self.width] for each in sequences])
        tensors = {name: pool._replace(values=pool.values.copy()) for name, pool in self.cache.items()}
        if self.case.page_size:
            return tensors | {"block_table": _whole(table)}
        if self.case.cache_rows:
            return tensors | {"cache_rows": _whole(table[:, 0])}
        return {name: pool._replace(values=pool.values[table[:, 0]]) for name, pool in tensors.items()}

    def _random(self, dtype: str, *shape: int) -> Array:
        numbers = normal(self.trial.rng, *shape)
        return rounded(np.rint(numbers * 20).clip(-100, 100) if dtype == self.case.storage else numbers, dtype)


def _whole(numbers: Array) -> Tensor:
    return Tensor(np.array(numbers, np.int32), "int32")
