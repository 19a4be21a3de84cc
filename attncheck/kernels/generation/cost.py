"""What a case costs, and how one that costs too much is cut down."""

from attncheck.harness.chooser import Chooser, Weights
from attncheck.kernels.case import Case
from attncheck.kernels.contract import Spec
from attncheck.kernels.generation.limits import fit

# Spend by cost: most cases are tiny, and a few are large.
ALLOWANCES: Weights = {20_000: 72, 60_000: 21, 200_000: 5.5, 1_200_000: 1.5}
CEILING = 6_000_000  # room for 65,537 batch rows of head dim 64


def cost(case: Case) -> float:
    """Roughly the reference's work, in scores."""
    heads, dim = case.batch * case.q_heads, case.head_dim + case.out_dim
    return (case.scores * (1 + dim / 128) + heads * (case.q_len + case.kv_len) * dim / 3) * (1 + bool(case.grads))


def work(case: Case) -> tuple[int, ...]:
    return case.batch * len(case.sequences or "1"), case.q_heads, case.q_len // 4, case.kv_len // 4


def generous_bytes(case: Case) -> int:
    """Lengths padded to tiles of 128, eight copies of the scores, and q * k unsummed."""
    queries, keys = (-(-length // 128) * 128 for length in (case.q_len, case.kv_len))
    return case.batch * case.q_heads * queries * keys * (32 + 4 * max(case.head_dim, case.out_dim))


def trimmed(case: Case, spec: Spec, choose: Chooser, largest: float) -> Case:
    """Cuts sizes down until the case is affordable, sparing one of them, so that any can be extreme."""
    allowance = min(largest, choose.pick("allowance", ALLOWANCES))
    if cost(case) <= allowance or spec.compiles:
        return case
    extremes = {
        "kv_len": case.kv_len / 64,
        "q_len": case.q_len / 64,
        "batch": case.batch / 2,
        "kv_heads": case.kv_heads / 2,
        "group": case.group / 2,
        "head_dim": max(case.head_dim, case.out_dim) / 24,
    }
    spared = choose.pick("spared", extremes)
    rare = extremes[spared] > 100  # seldom drawn, so worth its price when it is
    allowance = min(largest, max(allowance, 500_000)) if rare else allowance
    square = case.q_len == case.kv_len and not rare
    cuts = [("v_dim", 8), ("head_dim", 8), ("batch", 2), ("kv_heads", 2), ("group", 3), ("batch", 1)]
    cuts += [("kv_heads", 1), ("group", 1), ("head_dim", 2), ("v_dim", 2)]
    if choose.chance("narrow_first", 0.4):  # keeps batch rows and grouped heads beside long sequences
        cuts = [("v_dim", 2), ("head_dim", 2), ("batch", 2), ("kv_heads", 2), ("group", 2), ("kv_heads", 1), *cuts[5:8]]
    lengths = [(name, most) for most in (513, 129, 65, 17, 3, 1) for name in ("q_len", "kv_len")]
    at = choose.pick("cut_lengths_at", {0: 1, 2: 1, 5: 2, 8: 3})
    order = [*cuts[:at], *lengths[:6], *cuts[at:], *lengths[6:]]
    kept = {"q_len", "kv_len"} if square and "_len" in spared else {spared}
    kept |= {"v_dim"} if spared == "head_dim" else set()
    order = [cut for cut in order if cut[0] not in kept] + [(spared, most) for most in (513, 129, 65) if not rare]
    for name, most in order:
        if cost(fit(case, spec) if spec.head_dims or spec.equal_lengths else case) <= allowance:
            break
        if (size := getattr(case, name) or 0) > most:
            smaller = (size - 2) % (most - 1) + 2 if most > 8 else most  # keeps a length's place in its tile
            names = ("q_len", "kv_len") if square and "_len" in name else (name,)
            case = case.edit(**dict.fromkeys(names, smaller))
    return case


def capped(case: Case, spec: Spec, largest: float) -> Case:
    """Halves sizes of a fitted case: limits that round lengths up, or tie them, can multiply its cost."""
    while cost(case) > min(CEILING, 8 * largest) and not spec.compiles:
        names = ("batch", "kv_heads", "group", "q_len", "kv_len", "head_dim")
        smaller = min((fit(case.edit(**{name: (getattr(case, name) + 1) // 2}), spec) for name in names), key=cost)
        if cost(smaller) >= cost(case):
            break
        case = smaller
    return case
