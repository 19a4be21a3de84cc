"""From a seed to a Case, and from a Case to its Call."""
