"""Prompts, demonstrations and preference pairs, from files, saved data sets and the hub."""

from actors.types.batches import Demonstration, Pair
from orchestrator.data.examples import Examples
from orchestrator.data.loading import load_demonstrations, load_pairs, load_prompts, read_responses
from orchestrator.data.prompting import Prompting

__all__ = [
    "Demonstration",
    "Examples",
    "Pair",
    "Prompting",
    "load_demonstrations",
    "load_pairs",
    "load_prompts",
    "read_responses",
]
