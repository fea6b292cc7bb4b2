"""What the PPO step in `orchestrator.stages.ppo` is written in."""
