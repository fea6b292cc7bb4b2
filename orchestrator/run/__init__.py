"""Carrying a stage from start to end: recovery, resizing, and requests to stop."""
