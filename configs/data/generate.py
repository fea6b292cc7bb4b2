"""Writes the .jsonl files beside it, from templates: `python configs/data/generate.py`.

The support desk has two styles of reply. Demonstrations show both, and preferences favour the
helpful one. Held-out rows are about products that no training row names.
"""

import itertools
import json
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

PRODUCTS = [
    *("lamp", "kettle", "phone", "chair", "clock", "radio", "camera", "printer", "desk", "watch"),
    *("bike", "fan", "oven", "laptop", "mirror", "guitar", "tent", "jacket", "drill", "table"),
]
HELD_OUT_PRODUCTS = ["speaker", "heater", "piano", "helmet", "tablet", "sofa", "keyboard", "bag"]
COMPLAINTS = [
    "My {} is broken.",
    "The {} never arrived.",
    "You sent the wrong {}.",
    "My {} came with a scratch.",
    "I paid twice for my {}.",
    "A part of the {} is missing.",
    "The {} smells odd.",
    "My new {} is too small.",
]
# A reply is an opening and a closing of one style.
HELPFUL = (
    ["Sorry about your {}.", "Thanks for telling us.", "I can help with that."],
    ["We will send a new {}.", "We will refund you today.", "I will fix it now."],
)
CURT = (
    ["Nobody cares about your {}.", "That is your problem.", "I cannot help with that."],
    ["Go and buy a new {}.", "We will not refund you.", "Do not write again."],
)

TOPICS = [
    *("Monday mornings", "rainy days", "the night bus", "waiting rooms", "washing dishes"),
    *("long meetings", "cold coffee", "moving house", "traffic jams", "homework", "airports"),
    *("the dentist", "winter", "tax forms", "slow trains", "camping", "exams", "ironing"),
]
QUESTIONS = ["What do you think of {}?", "Describe {}.", "Give a short review of {}."]
LEAD_INS = [
    [],
    [{"role": "system", "content": "Answer in one sentence."}],
    [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hello there."}],
    [
        {"role": "system", "content": "You are a critic."},
        {"role": "user", "content": "Are you ready?"},
        {"role": "assistant", "content": "Yes."},
    ],
]

Record = dict[str, Any]
chance = random.Random(0)


def tickets(products: list[str]) -> Iterator[tuple[str, str]]:
    for product, complaint in itertools.product(products, COMPLAINTS):
        yield product, f"Customer: {complaint.format(product)}\nAgent:"


def reply(style: tuple[list[str], list[str]], product: str) -> str:
    return "".join(f" {chance.choice(sentences).format(product)}" for sentences in style)


def demonstrations(products: list[str]) -> Iterator[Record]:
    """One reply in three is helpful, which leaves PPO room to improve."""
    for (product, prompt), style in zip(tickets(products), itertools.cycle([HELPFUL, CURT, CURT])):
        yield {"prompt": prompt, "response": reply(style, product)}


def pairs(products: list[str]) -> Iterator[Record]:
    for product, prompt in tickets(products):
        chosen, rejected = reply(HELPFUL, product), reply(CURT, product)
        yield {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def conversations() -> Iterator[Record]:
    questions = itertools.product(TOPICS, QUESTIONS)
    for (topic, question), lead_in in zip(questions, itertools.cycle(LEAD_INS)):
        yield {"prompt": [*lead_in, {"role": "user", "content": question.format(topic)}]}


def write(name: str, records: Iterable[Record]) -> None:
    lines = "".join(json.dumps(record) + "\n" for record in records)
    Path(__file__).with_name(f"{name}.jsonl").write_text(lines, encoding="utf-8")


if __name__ == "__main__":
    for suffix, products in (("", PRODUCTS), ("-held-out", HELD_OUT_PRODUCTS)):
        write(f"support-replies{suffix}", demonstrations(products))
        write(f"support-pairs{suffix}", pairs(products))
        write(f"support-prompts{suffix}", ({"prompt": prompt} for _, prompt in tickets(products)))
    write("conversations", conversations())
