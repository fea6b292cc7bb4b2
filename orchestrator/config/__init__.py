"""Typed configs: their classes, and reading them from YAML and the command line."""
