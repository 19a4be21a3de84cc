"""A project's own tests: the built-in properties, and one more."""

from additive_mask import attention

import attncheck


def test_attention():
    attncheck.check(attention, profile="quick")


@attncheck.invariant(without=["grads", "empty_rows", "offset", "bias"], fixes={"dtype": "float32"})
def negation(t: attncheck.Trial):
    """Rounding is symmetric about 0, so negating both q and k changes no bit of the output."""
    t.run()
    t.run(t.call.changed(q=-t.call["q"], k=-t.call["k"]))
    t.claim("negating q and k changes the output", expected=0.0, allowed=0.0, measure="change")


def test_negation():
    report = attncheck.check(attention, [negation], time=1)
    assert report.runs[0].properties["negation"].checked
