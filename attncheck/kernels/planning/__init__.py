"""A kernel's plan: its core obligations, its production sizes, and the deep paths of the open search."""
