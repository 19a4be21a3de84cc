"""Faults in packed batches."""

from dataclasses import replace

from blind.bases import Packed
from blind.calls import F16, packed_call
from blind.tools import on_gradient, round_up

from .registry import fault


@fault("serving", lambda: packed_call(F16, (2, 1), [20, 0, 9], [45, 30, 60], 32, causal=True))
class CompactedQueriesOnly(Packed):
    """The host drops sequences without queries from cu_seqlens but not cu_seqlens_k, so later ones get others' keys."""

    def applies(self):
        return self.half and self.cu_seqlens_k is not None and self.q_len > 16 and 0 in self.q_lens

    def prepare(self):
        self.q_lens = sorted(self.q_lens, key=lambda n: n == 0)


@fault("serving", lambda: packed_call(F16, (2, 2), [32, 32], [200, 90], 64, backward=True))
class KeyGridOfQueries(Packed):
    """The grid of the dK and dV kernel is sized by the longest query sequence, so later key tiles get no gradient."""

    def applies(self):
        return self.backward and self.cu_seqlens_k is not None and self.kv_len > round_up(self.q_len, 128)

    def attend(self, b):
        launched = b.key[:, None] < round_up(self.q_len, 128)
        k, v = (on_gradient(x, lambda grad: grad * launched) for x in (b.k, b.v))
        return super().attend(replace(b, k=k, v=v))


@fault("serving", lambda: packed_call(F16, (2, 2), [120, 30, 90], None, 64, window=(64, 64)))
class WindowWiderThanLongest(Packed):
    """A two-sided window is dropped once its whole width covers the longest sequence, though each side does not."""

    def applies(self):
        two_sided = self.left and self.right and not self.causal
        return self.half and two_sided and self.kv_len <= self.left + self.right + 1

    def prepare(self):
        self.left = self.right = None
