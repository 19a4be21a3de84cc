"""The built-in properties: one invariant, one short function."""

from attncheck.harness.trial import Property, reference
from attncheck.kernels.properties import dropout, gradients, hygiene, masking, notes, serving, symmetry, values

TOPICS = (values, masking, symmetry, gradients, dropout, hygiene, serving, notes)
PROPERTIES: tuple[Property, ...] = (
    reference,
    *(each for topic in TOPICS for each in vars(topic).values() if isinstance(each, Property)),
)
