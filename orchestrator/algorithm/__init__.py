"""The arithmetic of PPO that needs no model: pure functions on one array for each sample."""
