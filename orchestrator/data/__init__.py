"""Prompts, demonstrations and preference pairs, from files, saved data sets and the hub."""

from actors.batches import Demonstration, Pair
from orchestrator.data.config import DataConfig, ExampleConfig
from orchestrator.data.examples import Examples
from orchestrator.data.loading import load_demonstrations, load_pairs, load_prompts, read_responses
from orchestrator.data.prompting import Prompting

__all__ = [
    "DataConfig",
    "Demonstration",
    "ExampleConfig",
    "Examples",
    "Pair",
    "Prompting",
    "load_demonstrations",
    "load_pairs",
    "load_prompts",
    "read_responses",
]
