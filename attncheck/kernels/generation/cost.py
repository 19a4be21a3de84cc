"""What a case costs, and how one that costs too much is cut down."""

from attncheck.harness.choices import Draw, chance, weighted
from attncheck.kernels.case import Case
from attncheck.kernels.contract import Spec
from attncheck.kernels.generation.limits import fit

# Spend by cost: most cases are tiny, and a few are large.
ALLOWANCES = {20_000: 72, 60_000: 21, 200_000: 5.5, 1_200_000: 1.5}
CEILING = 6_000_000  # room for 65,537 batch rows of head dim 64

# Each cut lowers one size to a number. They are made in order, until the case is affordable.
Cut = tuple[str, int]
WIDTH_CUTS = [("v_dim", 8), ("head_dim", 8), ("batch", 2), ("kv_heads", 2), ("group", 3), ("batch", 1)]
WIDTH_CUTS += [("kv_heads", 1), ("group", 1), ("head_dim", 2), ("v_dim", 2)]
# These keep batch rows and grouped heads beside long sequences.
NARROW_FIRST = [("v_dim", 2), ("head_dim", 2), ("batch", 2), ("kv_heads", 2), ("group", 2), ("kv_heads", 1)]
NARROW_FIRST += [("batch", 1), ("kv_heads", 1), ("group", 1)]
LENGTHS = ("q_len", "kv_len")


def cost(case: Case) -> float:
    """Roughly the reference's work, in scores."""
    heads, dim = case.batch * case.q_heads, case.head_dim + case.out_dim
    return (case.scores * (1 + dim / 128) + heads * (case.q_len + case.kv_len) * dim / 3) * (1 + bool(case.grads))


def work(case: Case) -> tuple[int, ...]:
    queries, keys = map(max, zip(*case.sequences, strict=True)) if case.sequences else (case.q_len, case.kv_len)
    return case.batch * len(case.sequences or "1"), case.q_heads, queries // 4, keys // 4


def effort(case: Case) -> float:
    """Roughly a kernel's own work, in scores."""
    return (case.own_scores * (1 + case.head_dim / 64) + case.elements) * (1 + 2 * bool(case.grads))


def generous_bytes(case: Case) -> int:
    """Lengths padded to tiles of 128, eight copies of the scores, and q * k unsummed."""
    queries, keys = (-(-length // 128) * 128 for length in (case.q_len, case.kv_len))
    return case.batch * case.q_heads * queries * keys * (32 + 4 * max(case.head_dim, case.out_dim))


def affordable(draw: Draw, case: Case, spec: Spec, largest: float) -> Case:
    """Cuts sizes down until the case is affordable, sparing one of them, so that any can be extreme."""
    allowance = min(largest, draw(weighted("allowance", ALLOWANCES)))
    if _price(case, spec) <= allowance:
        return case
    extremes = {
        "kv_len": case.kv_len / 64,
        "q_len": case.q_len / 64,
        "batch": case.batch / 2,
        "kv_heads": case.kv_heads / 2,
        "group": case.group / 2,
        "head_dim": max(case.head_dim, case.out_dim) / 24,
    }
    spared = draw(weighted("spared", extremes))
    is_rare = extremes[spared] > 100  # seldom drawn, so worth its price when it is
    if is_rare:
        allowance = min(largest, max(allowance, 500_000))
    stays_square = case.q_len == case.kv_len and not is_rare
    kept = {spared, "v_dim"} if spared == "head_dim" else {spared}
    if stays_square and spared in LENGTHS:
        kept.update(LENGTHS)
    cuts = [cut for cut in _draw_cuts(draw) if cut[0] not in kept]
    if not is_rare:
        cuts += [(spared, most) for most in (513, 129, 65)]
    case = _cut_down(case, spec, cuts, allowance, stays_square)
    # Limits that tie lengths together, or round them up, can leave even the spared size far too costly.
    last_cuts = [(name, most) for most in (2049, 513, 129, 17, 1) for name in (spared, *LENGTHS)]
    return _cut_down(case, spec, last_cuts, min(CEILING, 8 * largest), stays_square)


def _draw_cuts(draw: Draw) -> list[Cut]:
    widths = NARROW_FIRST if draw(chance("narrow first", 0.4)) else WIDTH_CUTS
    long, short = ([(name, most) for most in steps for name in LENGTHS] for steps in ((513, 129, 65), (17, 3, 1)))
    at = draw(weighted("lengths cut at", {0: 1, 2: 1, 5: 2, 8: 3}))
    return [*widths[:at], *long, *widths[at:], *short]


def _cut_down(case: Case, spec: Spec, cuts: list[Cut], allowance: float, stays_square: bool) -> Case:
    price = _price(case, spec)
    for name, most in cuts:
        if price <= allowance:
            break
        size = getattr(case, name) or 0
        if size > most:
            smaller = (size - 2) % (most - 1) + 2 if most > 8 else most  # keeps a length's place in its tile
            names = LENGTHS if stays_square and name in LENGTHS else (name,)
            case = case.edit(**dict.fromkeys(names, smaller))
            price = _price(case, spec)
    return case


def _price(case: Case, spec: Spec) -> float:
    """Its cost once it is fitted. Only these limits make a case larger."""
    return cost(fit(case, spec) if spec.head_dims or spec.equal_lengths or spec.length_multiple > 1 else case)
