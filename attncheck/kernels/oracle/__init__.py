"""The right answer to a Call, and what rounding may do to it."""
