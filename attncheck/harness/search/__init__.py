"""The loop that tries steps on one backend, or on two versions of it."""
