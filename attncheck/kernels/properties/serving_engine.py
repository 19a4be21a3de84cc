"""A small serving engine: keeps a cache for several sequences, and calls the backend at each step."""

import numpy as np

from attncheck.harness.data.call import Tensor
from attncheck.harness.data.dtypes import Array, rounded
from attncheck.kernels.call import Call
from attncheck.kernels.case import Case
from attncheck.kernels.features import FEATURES
from attncheck.kernels.features.caches import filler
from attncheck.kernels.features.definition import Tensors, int32_tensor
from attncheck.kernels.generation.limits import fit
from attncheck.kernels.numbers.serving_steps import SEQUENCES
from attncheck.kernels.numbers.values import normal
from attncheck.kernels.trial import Trial

SCALES = ("k_scale", "v_scale")
# The engine makes the others' tensors itself.
BUILT_FOR_EACH_STEP = [each for each in FEATURES if each.build and each.field not in ("kv_lens", "kv_starts")]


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
        if self.case.scale_shape == "token":
            self.cache |= {name: self._pool(1, "float32") for name in SCALES}

    def _pool(self, dim: int, dtype: str) -> Tensor:
        shape = (self.spare + 1, self.case.kv_heads, self.page_size, dim)
        return Tensor(rounded(np.full(shape, filler(self.case, dtype), np.float32), dtype), dtype)

    def play(self, action: str, sequence: int, tokens: int) -> None:
        vacant = sorted(set(range(SEQUENCES)) - set(self.lengths))
        if action == "prefill" and sequence in range(SEQUENCES):
            self.lengths.setdefault(sequence, 0)
            self.pages.setdefault(sequence, [])
            self._step(self._beside(sequence, tokens) | {sequence: tokens})
        elif action == "decode" and self.lengths:
            self._step(dict.fromkeys(sorted(self.lengths), tokens))
        elif action == "fork" and sequence in self.lengths and vacant:
            self.lengths[vacant[0]], self.pages[vacant[0]] = self.lengths[sequence], list(self.pages[sequence])
        elif action == "roll_back" and sequence in self.lengths:
            self.lengths[sequence] = max(0, self.lengths[sequence] - tokens)
            del self.pages[sequence][-(-self.lengths[sequence] // self.page_size) :]
        elif action == "free" and sequence in self.lengths:
            del self.lengths[sequence], self.pages[sequence]

    def _beside(self, prefilled: int, tokens: int) -> dict[int, int]:
        """With packed queries, the other sequences come along in a prefill: by turns decoding, and idle."""
        if not self.case.q_lens:
            return {}
        return {each: min(tokens, (each + prefilled) % 2) for each in sorted(self.lengths)}

    def _step(self, new_tokens: dict[int, int]) -> None:
        """One call, in which each of these sequences gets so many more tokens."""
        sequences, counts = list(new_tokens), tuple(new_tokens.values())
        for sequence, tokens in new_tokens.items():
            self._own_pages(sequence, tokens)
        before = self._as_given(sequences)
        written = [self._write(sequence, tokens) for sequence, tokens in new_tokens.items()]
        case = self._case_of_step(counts, tuple(self.lengths[each] for each in sequences))

        tensors = {name: each for name, each in self.trial.call.tensors.items() if name in SCALES}
        tensors |= before if case.append else self._as_given(sequences)
        tensors["q"] = Tensor(self._random(case.dtype, *case.q_rows, case.head_dim), case.dtype)
        tensors["kv_lens"] = int32_tensor(case.kv_lens)
        if case.kv_starts:
            tensors["kv_starts"] = int32_tensor(case.kv_starts)
        call = Call(case, tensors, self.trial.call.options)
        for feature in BUILT_FOR_EACH_STEP:
            if feature.build and case.has(feature.field):
                tensors |= feature.build(call, self.trial.spec, self.trial.rng)
        if case.append:
            tensors["kv_lens"] = int32_tensor(np.subtract(call["kv_lens"], counts))
            tensors |= {f"{name}_new": Tensor(np.stack([each[name] for each in written]), case.dtype) for name in "kv"}
        self.trial.run(call)

    def _case_of_step(self, counts: tuple[int, ...], lengths: tuple[int, ...]) -> Case:
        case = self.case.without("steps", "q_layout", "k_layout", "v_layout").edit(
            batch=len(counts),
            q_len=max(counts),
            kv_len=self.width * self.page_size,
            q_lens=self.case.q_lens and counts,
            kv_lens=lengths,
            kv_starts=self.case.kv_starts and (0,),
        )
        fitted = fit(case, self.trial.spec)
        if fitted.lengths != case.lengths or (fitted.kv_len != case.kv_len and not case.page_size):
            self.trial.skip("a step is longer than the backend's limits")
        return fitted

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
            shape = (self.case.kv_heads, tokens, pool.values.shape[3])
            written[name] = (
                self.trial.rng.uniform(0.02, 0.1, shape) if name in SCALES else self._random(pool.dtype, *shape)
            )
            pool.values[pages, :, slots % self.page_size] = written[name].swapaxes(0, 1)
        self.lengths[sequence] += tokens
        return written

    def _as_given(self, sequences: list[int]) -> Tensors:
        """A copy of the cache as it is now, and the way to these sequences in it."""
        table = np.array([(self.pages[each] + [self.spare] * self.width)[: self.width] for each in sequences])
        tensors = {name: pool._replace(values=pool.values.copy()) for name, pool in self.cache.items()}
        if self.case.page_size:
            return tensors | {"block_table": int32_tensor(table)}
        if self.case.cache_rows:
            return tensors | {"cache_rows": int32_tensor(table[:, 0])}
        return {name: pool._replace(values=pool.values[table[:, 0]]) for name, pool in tensors.items()}

    def _random(self, dtype: str, *shape: int) -> Array:
        numbers = normal(self.trial.rng, *shape)
        return rounded(np.rint(numbers * 20).clip(-100, 100) if dtype == self.case.storage else numbers, dtype)
