"""Guess a number from 1 to 7 in three turns. Without the feedback, at most 3 in 7 games are won."""

import random
import re


class Guess:
    def __init__(self, shuffled: bool = False, highest: int = 7, turns: int = 3) -> None:
        """`shuffled` is the control: its feedback is a toss of a coin."""
        self.shuffled = shuffled
        self.highest = highest
        self.turns_left = turns

    def reset(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.number = self.random.randint(1, self.highest)

    def step(self, text: str) -> tuple[str, float, bool]:
        self.turns_left -= 1
        found = re.search(r"\d{1,9}", text)
        guess = int(found[0]) if found else 0
        if guess == self.number:
            return "right", 1.0, True
        too_low = self.random.random() < 0.5 if self.shuffled else guess < self.number
        return "higher" if too_low else "lower", 0.0, self.turns_left == 0
