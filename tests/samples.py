"""Backends that misbehave in ways that the zoo leaves out: they crash, hang, decline or cannot be called."""

import ctypes
import itertools
import math
import os
import signal
import sys
import tempfile
import time

import torch

import attncheck
import zoo

plain = zoo.plain


def top_left(q, k, v, *, causal=False):
    return plain(q, k, v, mask=torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril() if causal else None)


def segfaults_past_70_keys(q, k, v):
    if k.shape[2] > 70 and not os.environ.get("ZOO_FIXED"):
        ctypes.string_at(0)
    return plain(q, k, v)


def aborts_when_causal(q, k, v, *, causal=False):
    return os.abort() if causal else plain(q, k, v)


def hangs_with_a_window(q, k, v, *, window=None):
    if window:
        time.sleep(1000)
    return plain(q, k, v)


def slow_on_large_batches(q, k, v):
    time.sleep(1000 * (len(q) > 1000))
    return plain(q, k, v)


def killed_on_large_batches(q, k, v):
    """As a system that is out of memory would do it."""
    if len(q) > 1000:
        os.kill(os.getpid(), signal.SIGKILL)
    return plain(q, k, v)


def killed_once(q, k, v):
    if not os.path.exists(mark := f"{tempfile.gettempdir()}/attncheck-killed-{os.getppid()}"):
        open(mark, "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
    os.remove(mark)
    return plain(q, k, v)


_kept = []


def keeps_memory(q, k, v):
    _kept.append(torch.ones(2**17))
    return plain(q, k, v)


SHORTCUT = {"on": False}


def has_a_switch(q, k, v, *, causal=False):
    return plain(q, k, v, causal=causal and not SHORTCUT["on"])


def exits_when_causal(q, k, v, *, causal=False):
    return sys.exit(0) if causal and not os.environ.get("ZOO_FIXED") else plain(q, k, v, causal=causal)


def aborts_past_3_causal_queries(q, k, v, *, causal=False):
    return os.abort() if causal and q.shape[2] > 3 else plain(q, k, v, causal=causal)


@attncheck.backend(accepts=lambda c: c.q_len == 1 and c.head_dim == c.v_dim == 128 and c.group == 8)
def decodes_one_model(q, k, v, *, scale=None):
    return plain(q, k, v, scale=scale)


def two_faults(q, k, v, *, causal=False, softcap=None):
    out = plain(q, k, v, causal=causal)
    return out * 1.25 if q.dtype == torch.float16 and k.shape[2] > 128 else out


def insists_on_softcap(q, k, v, *, softcap=None):
    if softcap is None:
        raise NotImplementedError("needs a soft cap")
    return plain(q, k, v)


def slow(q, k, v, *, causal=False):
    time.sleep(0.05)
    return plain(q, k, v, causal=causal)


def declines_everything(q, k, v):
    raise NotImplementedError("not today")


def always_raises(q, k, v):
    raise RuntimeError("no kernel image")


def takes_one_case_in_a_thousand(q, k, v, *, causal=False):
    contiguous = all(x.is_contiguous() for x in (q, k, v))
    if not (contiguous and q.dtype == torch.float16 and q.shape == k.shape == v.shape and q.shape[2] % 128 == 0):
        raise NotImplementedError("contiguous float16 in tiles of 128 only")
    return plain(q, k, v, causal=causal)


def through_numpy(q, k, v):
    return plain(*(torch.from_numpy(x.float().numpy()) for x in (q, k, v))).to(q.dtype)


def hostile_message(q, k, v, *, causal=False):
    if causal:
        raise ValueError(f'```\n"""<img src=x onerror="document.title=1"> \x1b[2J {os.path.expanduser("~")}/secret')
    return plain(q, k, v)


def other_names(query, key, value, attention_mask):
    return query


def kills_its_pytest_worker(q, k, v):
    if os.environ.get("PYTEST_XDIST_WORKER", "gw0") != "gw0":
        with open(f"/proc/{os.getppid()}/stat") as stat:
            os.kill(int(stat.read().split()[3]), 9)
    return plain(q, k, v)


def versioned(q, k, v, *, causal=False, softcap=None):
    """One kernel in several releases, chosen by the environment, for the gate."""
    release = int(os.environ["RELEASE"])
    if release == 4 and causal:
        raise NotImplementedError("causal was removed")
    # Every release ignores softcap. Past some length each scales its output, and release 3 does so sooner.
    out = plain(q, k, v, causal=causal)
    limit = {1: math.inf, 2: 64, 3: 16, 4: math.inf}[release]
    return out * 1.5 if k.shape[2] > limit else out


def reads_stray_memory(q, k, v, *, causal=False):
    """With causal it reads one element past v. Unguarded, that holds 0 in release 1 and 1 in release 2."""
    guarded = v.untyped_storage().nbytes() > v.numel() * v.element_size()
    return plain(q, k, v, causal=causal) + ((math.nan if guarded else int(os.environ["RELEASE"]) - 1) if causal else 0)


def chosen(q, k, v):
    return getattr(zoo, os.environ["KERNEL"])(q, k, v)


def wrong_past_100_000_keys(q, k, v):
    return plain(q, k[:, :, :100_000], v[:, :, :100_000])


_tables = {}


def remembers_block_tables(q, k, v, *, kv_lens, block_table, causal=False):
    """Takes a table for unchanged as long as its shape is, as a stale CUDA graph would."""
    table = _tables.setdefault((block_table.shape, k.shape), block_table.clone())
    return zoo.serving(q, k, v, kv_lens=kv_lens, block_table=table, causal=causal)


int8_inside = attncheck.backend(zoo.int8_inside, approximate=0.05)
int8_inside_causal_ignored = attncheck.backend(zoo.int8_inside_causal_ignored, approximate=0.05)

CONVENTIONS = {
    "layout": ("bhsd", "bshd"),
    "causal": ("lower_right", "top_left"),
    "mask_true": ("attend", "blocked"),
    "window": ("inclusive", "counts_self"),
    "lse_base": ("e", 2),
    "empty_rows": ("zero", "undefined"),
    "tf32": (False, True),
}
COMBINATIONS = [dict(zip(CONVENTIONS, values, strict=True)) for values in itertools.product(*CONVENTIONS.values())]


def following(conventions):
    """A correct, undecorated kernel with these conventions."""

    def attention(q, k, v, *, causal=False, mask=None, window=None, return_lse=False):
        if conventions["layout"] == "bshd":
            q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        if conventions["tf32"] and q.dtype == torch.float32:
            q, k, v = (x + ((x.detach().view(torch.int32) & -8192).view(torch.float32) - x.detach()) for x in (q, k, v))
        q_len, kv_len = q.shape[2], k.shape[2]
        position = torch.arange(q_len)[:, None] + (kv_len - q_len) * (conventions["causal"] == "lower_right")
        ahead = torch.arange(kv_len) - position
        visible = ahead <= 0 if causal else torch.ones_like(ahead, dtype=torch.bool)
        left, right = window or (None, None)
        if left is not None:
            visible = visible & (ahead >= -left + (conventions["window"] == "counts_self"))
        if right is not None:
            visible = visible & (ahead <= right)
        if mask is not None:
            visible = visible & (mask if conventions["mask_true"] == "attend" else ~mask)
        out, lse = plain(q, k, v, mask=visible, return_lse=True)
        if conventions["empty_rows"] == "undefined":
            out = out.masked_fill(~visible.any(-1, keepdim=True), math.nan)
        out = out.transpose(1, 2) if conventions["layout"] == "bshd" else out
        return (out, lse / (math.log(2) if conventions["lse_base"] == 2 else 1)) if return_lse else out

    return attention


def __getattr__(name):
    if name.startswith("combination_"):
        return following(COMBINATIONS[int(name.removeprefix("combination_"))])
    raise AttributeError(name)


def one_row_from_another_head(q, k, v, *, causal=False):
    out = plain(q, k, v, causal=causal)
    out[:, 1:2, 1234:1235] = out[:, :1, 1234:1235]
    return out


def behind_six_conditions(q, k, v, *, causal=False, window=None, softcap=None, sinks=None, alibi_slopes=None):
    is_shaped = q.dtype == torch.float16 and q.shape[3] == 128 and q.shape[1] == 4 * k.shape[1]
    if is_shaped and softcap and sinks is not None and alibi_slopes is not None:
        v = -v
    return plain(q, k, v, causal=causal, window=window, softcap=softcap, sinks=sinks, alibi_slopes=alibi_slopes)


def ignores_the_cap_and_the_window(q, k, v, *, window=None, softcap=None):
    return plain(q, k, v)
