"""What the PPO step in `orchestrator.loop` is written in."""
