"""Prompts, demonstrations and preference pairs, from files, saved data sets and the hub."""

from actors.batches import Demonstration, Pair
from orchestrator.data.config import DataConfig, ExampleConfig
from orchestrator.data.examples import Examples
from orchestrator.data.loading import load_demonstrations, load_pairs, load_prompts, read_responses

__all__ = [
    "DataConfig",
    "Demonstration",
    "ExampleConfig",
    "Examples",
    "Pair",
    "load_demonstrations",
    "load_pairs",
    "load_prompts",
    "read_responses",
]
