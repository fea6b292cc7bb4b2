"""A run of any stage: its folder, its checkpoints, and what carries it from step to step."""
