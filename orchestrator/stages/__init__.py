"""PPO, SFT and reward training: one step each, and its state."""
