"""Recipes for the numbers in a case: sizes, values, mask patterns and an engine's steps."""
