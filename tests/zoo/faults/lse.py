"""The output is right and the log-sum-exp is not."""

from dataclasses import replace
from math import log

from ..kernel import Kernel, row_max, zero_if_empty
from ..registry import fault


@fault(cause="lse_base_2", needs=("return_lse",), source="sgl-project/sglang#35045")
class lse_in_base_2(Kernel):
    def store_lse(self, c, lse):
        return lse / log(2)


@fault(cause="lse_base_2", needs=("return_lse", "kv_len"), keys=257)
class lse_in_base_2_after_split_decode(Kernel):
    def store_lse(self, c, lse):
        return lse / log(2) if c.q_len == 1 and c.kv_len > 256 else lse


@fault(needs=("return_lse",))
class lse_without_the_maximum(Kernel):
    def softmax(self, c, s):
        p, lse = super().softmax(c, s)
        return p, lse - zero_if_empty(row_max(s))


@fault(cause="lse_without_sinks", needs=("return_lse", "sinks"))
class lse_without_sinks(Kernel):
    def softmax(self, c, s):
        return super().softmax(c, s)[0], s.logsumexp(-1, keepdim=True)


@fault(needs=("return_lse", "softcap"))
class lse_of_uncapped_scores(Kernel):
    def store_lse(self, c, lse):
        if c.softcap is None:
            return lse
        return self.run(replace(c, softcap=None, dropout_p=0.0))[1].detach().squeeze(-1)


@fault(needs=("return_lse",))
class lse_stored_with_heads_last(Kernel):
    def store_lse(self, c, lse):
        return lse.mT.reshape(lse.shape)


@fault(needs=("return_lse", "q_len"))
class lse_keeps_its_padding(Kernel):
    def store_lse(self, c, lse):
        return lse[..., c.arange(c.q_len + -c.q_len % 32) % c.q_len] if c.q_len > 32 else lse
