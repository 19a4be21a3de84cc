"""Four projects' ways of testing attention, restated and given every dense feature, as rivals to attncheck.

Each keeps its project's inputs and tolerances. Batch and head counts shrink to suit one CPU core.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any

import torch
from torch import Tensor

Kernel = Callable[..., Any]
Tensors = dict[str, Tensor]
F64, F32, F16, BF16 = torch.float64, torch.float32, torch.float16, torch.bfloat16


def reference(q: Tensor, k: Tensor, v: Tensor, **o: Any) -> tuple[Tensor, Tensor]:
    """Eager attention in q's dtype. Products round once, as on a GPU."""
    dtype, wide, lq, lk = q.dtype, torch.promote_types(q.dtype, F32), q.shape[2], k.shape[2]
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1).to(wide) for x in (k, v))
    j, n = torch.arange(lk), o.get("kv_lens", torch.tensor([lk])).view(-1, 1, 1, 1)
    ahead = j - (torch.arange(lq)[:, None] + n - lq)
    s = ((q * o.get("scale", q.shape[-1] ** -0.5)).to(wide) @ k.mT).to(dtype)
    s = (o["softcap"] * torch.tanh(s / o["softcap"]) if "softcap" in o else s) + o.get("bias", 0)
    if "alibi_slopes" in o:
        s = s - (o["alibi_slopes"][:, None, None] * ahead.abs()).to(dtype)
    left, right = (lq + lk if side is None else side for side in o.get("window", (None, None)))
    visible = (j < n) & (ahead >= -left) & (ahead <= (0 if o.get("causal") else right)) & o.get("mask", True)
    s = s.where(visible & o["key_mask"][:, None, None] if "key_mask" in o else visible, -math.inf)
    if "sinks" in o:
        s = torch.cat([s, o["sinks"].to(dtype)[:, None, None].expand(*s.shape[:3], 1)], -1)
    lse = s.detach().to(wide).logsumexp(-1)
    empty = lse.isneginf()[..., None]
    p = s.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)[..., :lk]
    p = p * o["kept"] / (1 - o["dropout_p"]) if "kept" in o else p
    return (p.to(wide) @ v).to(dtype), lse


def draw_options(rng: Random, q: Tensor, lk: int) -> dict[str, Any]:
    b, h, lq, _ = q.shape
    broadcast = (rng.choice([1, b]), rng.choice([1, h]), lq, lk)[rng.choice([0, 0, 0, 2]) :]
    makers: dict[str, Callable[[], Any]] = {
        "causal": lambda: True,
        "scale": lambda: rng.choice([0.05, 0.125, 0.3]),
        "mask": lambda: torch.rand(broadcast) < 0.8,
        "bias": lambda: torch.randn(broadcast).to(q.dtype),
        "kv_lens": lambda: torch.randint(1, lk + 1, (b,), dtype=torch.int32),
        "key_mask": lambda: (torch.arange(lk) < torch.randint(1, lk + 1, (b, 1))).flip(rng.choice([0, 1])),
        "window": lambda: (rng.randrange(lk), rng.choice([None, 0, rng.randrange(lk)])),
        "softcap": lambda: rng.choice([5.0, 15.0, 50.0]),
        "alibi_slopes": lambda: torch.rand(h) * 0.3,
        "sinks": lambda: torch.randn(h),
        "dropout_p": lambda: rng.choice([0.17, 0.3, 0.48]),
        "return_lse": lambda: True,
    }
    return {n: make() for n, make in makers.items() if rng.random() < (0.5 if n == "causal" else 0.25)}


def results(kernel: Kernel, inputs: Tensors, options: dict[str, Any], upstream: Tensor) -> Tensors:
    x = {name: t.detach().requires_grad_() for name, t in inputs.items()}
    answer = kernel(x["q"], x["k"], x["v"], **options, **({"bias": x["bias"]} if "bias" in x else {}))
    found = dict(zip(("out", "lse"), answer, strict=True)) if isinstance(answer, tuple) else {"out": answer}
    if found["out"].requires_grad:
        grads = torch.autograd.grad(found["out"], list(x.values()), upstream.to(found["out"], copy=True))
        found |= {f"d{name}": grad for name, grad in zip(x, grads, strict=True)}
    return {name: t.detach() for name, t in found.items()}


def error(got: Tensor, want: Tensor) -> Tensor:
    return (got.double() - want.double()).abs().masked_fill(got == want, 0)


def in_nan_margins(rng: Random, x: Tensor) -> Tensor:
    """A copy of `x` with its outer axes in a random order, and NaN in the gaps and on both sides."""
    order, margins = [*rng.sample(range(3), 3), 3], (0, rng.choice([0, 8]), 0, 0, 0, 0, 1, 1)
    buffer = torch.nn.functional.pad(x.permute(order), margins, value=math.nan)
    return buffer[1:-1, ..., : x.shape[3]].permute([order.index(axis) for axis in range(4)])


@dataclass(frozen=True)
class Recipe:
    dtypes: list[torch.dtype]
    sizes: Callable[[Random], tuple[int, ...]]  # Lq, Lk, Dk, Dv
    values: Callable[..., Tensor]
    tolerance: Callable[[str, torch.dtype], tuple[float, float]] | None = None  # atol, rtol
    times_eager: dict[str, float] | None = None  # or: a multiple of eager attention's largest error
    exact: torch.dtype = F32
    habits: tuple[str, ...] = ()

    def case(self, rng: Random) -> tuple[Tensors, dict[str, Any], Tensor]:
        dtype, (lq, lk, dk, dv) = rng.choice(self.dtypes), self.sizes(rng)
        counts = [(b, h, g) for b in (1, 2) for h, g in ((1, 1), (2, 1), (1, 2), (2, 2), (2, 3))]
        affordable = [c for c in counts if math.prod(c) * (lq + 32) * lk * (dk + 128) <= 6e8]
        b, h, g = rng.choice(affordable or counts[:1])
        shapes = {"q": (b, h * g, lq, dk), "k": (b, h, lk, dk), "v": (b, h, lk, dv)}
        x = {name: self.values(shape).to(dtype) for name, shape in shapes.items()}
        options = draw_options(rng, x["q"], lk)
        if "low_rows" in self.habits:  # one row in 16 scores -200 to -490
            options["scale"], x["k"][..., 0], x["q"][..., 0] = 0.125, 2, 0
            x["q"][:, :, rng.randrange(16) :: 16, 0] = -rng.uniform(800, 1960)
        if "square_causal" in self.habits and lq != lk:
            options.pop("causal", None)
        if "no_dropout" in self.habits or lk > 1024:
            options.pop("dropout_p", None)
        x = {name: in_nan_margins(rng, t) for name, t in x.items()} if "strides" in self.habits else x
        return x, options, self.values((b, h * g, lq, dv)).to(dtype)

    def __call__(self, kernel: Kernel, rng: Random) -> bool:
        """Try one random case; True if the kernel is rejected."""
        torch.manual_seed(rng.getrandbits(32))
        x, options, upstream = self.case(rng)
        options = {n: value for n, value in options.items() if n in inspect.signature(kernel).parameters}
        x |= {"bias": options.pop("bias")} if "bias" in options else {}
        pristine, random_state = {name: t.clone() for name, t in x.items()}, torch.get_rng_state()
        try:
            got = results(kernel, x, options, upstream)
            if p := options.get("dropout_p"):  # with q = 0 and an identity for V, the output shows the mask
                torch.set_rng_state(random_state)
                eye = torch.eye(x["k"].shape[2]).to(x["k"]).repeat(*x["k"].shape[:2], 1, 1)
                kept = options["kept"] = kernel(torch.zeros_like(x["q"]), x["k"], eye, dropout_p=p) != 0
                if abs(kept.float().mean() - (1 - p)) > 5 * (p * (1 - p) / kept.numel()) ** 0.5:
                    return True
        except Exception as exception:
            return not isinstance(exception, NotImplementedError)
        return got["out"].dtype != upstream.dtype or not self.accepts(got, pristine, options, upstream)

    def accepts(self, got: Tensors, x: Tensors, options: dict[str, Any], upstream: Tensor) -> bool:
        want = results(reference, {name: t.to(self.exact) for name, t in x.items()}, options, upstream)
        eager = results(reference, x, options, upstream) if self.times_eager else {}

        def limit(name: str) -> Tensor:
            if self.times_eager:
                return self.times_eager[name] * error(eager[name], want[name]).max() + 1e-5
            atol, rtol = self.tolerance(name, upstream.dtype)
            return atol + rtol * want[name].abs().nan_to_num(posinf=0)

        return all(t.shape == want[n].shape and (error(t, want[n]) <= limit(n)).all() for n, t in got.items())


def listed_sizes(lengths: list[tuple[int, int]], dims: list[int], rng: Random) -> tuple[int, ...]:
    return (*rng.choice(lengths), *[rng.choice(dims)] * 2)


def random_sizes(longest: int, picked: list[tuple[int, ...]], rng: Random) -> tuple[int, ...]:
    dk, dv = (8 * rng.randint(1, 16) for _ in range(2))
    drawn = (rng.randint(1, longest), rng.randint(1, longest), dk, rng.choice([dk, dk, dv]))
    return rng.choice(picked) if picked and rng.random() < 0.1 else drawn


def xformers_tolerance(name: str, dtype: torch.dtype) -> tuple[float, float]:
    forward = {F32: (3e-4, 2e-5), F16: (4e-3, 4e-4), BF16: (2e-2, 5e-3)}
    backward = {F32: (9e-4, 1e-4), F16: (0.2, 2e-2), BF16: (0.9, 0.1)}
    return (2e-4, 2e-4) if name == "lse" else (forward if name == "out" else backward)[dtype]


FLASH_LENGTHS = [(113, 203), (128, 217), (108, 256), (256, 512), (512, 256), (1023, 1024), (2048, 2048)]
FLASH_LENGTHS += [(1, 239), (3, 799), (16, 20000)]
XFORMERS_PICKED = [(1, 65537, 8, 8), (32, 32, 30, 30), (33, 65, 32, 64), (129, 127, 256, 256), (1, 1, 8, 8)]
SDPA_LENGTHS = [(lq, lk) for lq in (4, 143, 2048) for lk in (4, 127, 579, 2048)]

RECIPES: dict[str, Callable[[Kernel, Random], bool]] = {
    "flash_attention": Recipe(
        [F16, BF16], partial(listed_sizes, FLASH_LENGTHS, [32, 40, 59, 64, 96, 111, 128, 160, 192, 256]),
        torch.randn, times_eager={"out": 2, "lse": 2, "dq": 3, "dk": 3, "dv": 3, "dbias": 3},
    ),
    "xformers": Recipe(
        [F32, F16, BF16], partial(random_sizes, 500, XFORMERS_PICKED),
        lambda shape: 3 * torch.randn(shape), xformers_tolerance,
    ),
    "cudnn": Recipe(
        [F16, BF16], partial(random_sizes, 1024, []),
        lambda shape: torch.randint(-2, 3, shape) * (torch.rand(shape) >= 0.8),
        lambda name, dtype: (7e-2, 7e-2) if name in ("dk", "dv") and dtype == BF16 else (2e-2, 2e-2),
        habits=("no_dropout", "strides", "low_rows"),
    ),
    "pytorch_sdpa": Recipe(
        [F32, F16, BF16], partial(listed_sizes, SDPA_LENGTHS, [8, 203, 256]), torch.rand,
        times_eager={"out": 4, "lse": 4, "dq": 180, "dk": 16, "dv": 4, "dbias": 16},
        exact=F64, habits=("square_causal",),
    ),
}  # fmt: skip
