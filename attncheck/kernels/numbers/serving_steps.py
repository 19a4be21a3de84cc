"""Draws what happens to a serving engine's sequences: the steps that `serving_life` plays."""

from attncheck.harness.choices import Draw, one_of, weighted

Steps = tuple[tuple[str, int, int], ...]  # action, sequence, tokens
SEQUENCES = 3
TOKEN_COUNTS = (1, 2, 3, 5, 8, 15, 16, 17, 33, 64)
DECODE = ("decode", 0, 1)


def draw_steps(draw: Draw) -> Steps:
    steps, living = [], set[int]()
    for index in range(draw(weighted("step count", {2: 1, 4: 1, 8: 2, 12: 4}))):
        # A new sequence takes the lowest free slot, and so reuses what an ended one left there.
        vacant = sorted(set(range(SEQUENCES)) - living)
        action = draw(one_of(f"action {index}", _possible_actions(bool(living), bool(vacant))))
        sequence = vacant[0] if action == "start" else draw(one_of(f"sequence {index}", sorted(living)))
        if action == "decode":
            steps.append(DECODE)
        elif action in ("fork", "free"):
            steps.append((action, sequence, 0))
        else:
            tokens = draw(one_of(f"tokens {index}", TOKEN_COUNTS))
            steps.append(("prefill" if action == "start" else action, sequence, tokens))
        if action in ("start", "fork"):
            living.add(vacant[0])
        elif action == "free":
            living.remove(sequence)
    return (*steps, DECODE)


def _possible_actions(any_living: bool, any_vacant: bool) -> list[str]:
    actions = ["start"] if any_vacant else []
    if any_living:
        actions += ["decode", "prefill", "roll_back", "free"]
    if any_living and any_vacant:
        actions.append("fork")
    return actions
