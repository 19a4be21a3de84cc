"""From a failure to a small, explained, recorded fault."""
