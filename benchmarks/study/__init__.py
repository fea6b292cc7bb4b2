"""Do a foreign critic and reference learn as well as native ones? docs/study.md has the answer."""
