"""The rule that stored runs and copies of the gsm8k recipe may name. The `math` rule equals it."""

from typing import Any

from actors.rewards.rules.builtin import math_answer


def correct(prompt: Any, response: str, answer: str, **columns: Any) -> float:
    return math_answer(response, answer)
