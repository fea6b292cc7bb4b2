"""Saved state: writing it beside training, choosing the best, and exporting a model from it."""
