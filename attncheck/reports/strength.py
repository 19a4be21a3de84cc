"""What a verdict is worth, in words: the obligations met, the largest sizes checked, and what was left."""

from attncheck.harness.data.findings import Outcome, Run, Strength, listed

LEFT: dict[Outcome, str] = {
    "declined": "declined",
    "known": "hidden by a finding",
    "out of reach": "out of reach",
    "open": "not met",
}


def strength_text(run: Run) -> str:
    strength = run.strength
    if strength is None:
        return ""
    parts = [f"met {_share(strength.core)} core obligations"]
    if strength.scale:
        parts[0] += f" and {_share(strength.scale)} at scale"
    if strength.largest:
        parts.append("up to " + ", ".join(f"{size:,} {name}" for name, size in strength.largest.items()))
    limit = _limit_that_cut_it_short(run, strength)
    for outcome, names in left_over(strength).items():
        if outcome != LEFT["open"] or not limit:
            parts.append(f"{outcome}: {listed(names)}")
    text = "; ".join(parts)
    return f"Partial, under {limit}: {text}" if limit else text[0].upper() + text[1:]


def left_over(strength: Strength) -> dict[str, list[str]]:
    """The obligations that were not met, by the reason."""
    outcomes = strength.core | strength.scale
    names = {words: [name for name in outcomes if outcomes[name] == outcome] for outcome, words in LEFT.items()}
    return {words: each for words, each in names.items() if each}


def _share(outcomes: dict[str, Outcome]) -> str:
    possible = [outcome for outcome in outcomes.values() if outcome != "ruled out"]
    return f"{possible.count('met')} of {len(possible)}"


def _limit_that_cut_it_short(run: Run, strength: Strength) -> str | None:
    if not run.has_every_shard:
        return f"shard {', '.join(run.shards)}"
    is_whole = strength.core_is_done and not {"open", "out of reach"} & {
        *strength.core.values(),
        *strength.scale.values(),
    }
    return None if is_whole else strength.limited_by
