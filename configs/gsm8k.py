"""The maths rule, for labels that give a worked solution before the answer."""

from typing import Any

from actors.rewards.rules.builtin import math_answer


def correct(prompt: Any, response: str, answer: str, **columns: Any) -> float:
    """GSM8K ends each solution with `#### 1,234`."""
    return math_answer(response, answer.rpartition("####")[2].strip().replace(",", ""))
