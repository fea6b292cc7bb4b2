"""Rewarders turn transcripts into scores. Importing this loads neither torch nor transformers."""

from actors.rewards.registry import rewarder_class
from actors.rewards.rewarder import Fallback, Rewarder, RewarderConfig
from actors.types.score import Score

__all__ = ["Fallback", "Rewarder", "RewarderConfig", "Score", "rewarder_class"]
