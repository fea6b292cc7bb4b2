"""From scores to rewards: the mix, and rewarders outside a training run."""
