"""Run each from the repository root, as `python -m benchmarks.NAME`, on an idle machine."""
