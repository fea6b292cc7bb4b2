"""Time the bridge from 1,000 to 32,000 response tokens, and at 10 and 100 turns, on one core.

    python -m benchmarks.bridge [--policy MODEL] [--foreign MODEL] [--chat MODEL] [--only PART]

Exits with status 1 if the critic or the reference codec handles fewer than 100,000 policy tokens
a second, or if a token costs twice as much in the longest response as in the shortest, or
if in any codec a token costs 1.5 times as much at 100 turns as at 10.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pydoc_data.topics import topics
from typing import Any, TypeVar

from actors.bridge import (
    CriticCodec,
    PairCodec,
    PolicyCodec,
    ReferenceCodec,
    Row,
    ScorerCodec,
    Transcript,
    Vocabulary,
)
from actors.config import RolloutConfig, TextConfig
from actors.types.context import Context
from actors.types.episode import Ask
from actors.types.transcript import Ints

T = TypeVar("T")
LENGTHS = (1_000, 2_000, 4_000, 8_000, 16_000, 32_000)
TOKENS = 64_000
"""Every length is timed on the same tokens, cut into responses of that length."""
REPEATS = 3
TARGET = 100_000
ROW = Row("Explain Python.")
TURNS = (10, 100)
EXCHANGES = 300
"""Turns in all, for each count of turns. Each has 64 actions and an observation of that size."""


def load(role: str, model: str, template: str | None = None) -> tuple[Vocabulary, TextConfig]:
    """No model runs, so the context may be as long as the responses need."""
    config = TextConfig(model=model, template=template)
    return replace(Vocabulary.load(role, config), context=2**20), config


def manual(characters: int) -> str:
    return " ".join(" ".join(topics.values()).split())[:characters]


def responses(policy: PolicyCodec, awkward: bool) -> dict[int, list[Transcript]]:
    """Python's own manual: prose and code. Awkward text has unnormalised and partial characters."""
    text = manual(8 * TOKENS)
    sample = policy.from_text(ROW, text.replace(" the ", " the\u0301 🦜 ") if awkward else text)
    actions = sample.action_ids[:TOKENS].copy()
    if awkward:
        actions[::500] = policy.vocabulary.segmenter.spellings.index(b"\xf0")
    return {
        length: [
            policy.transcript(ROW, sample.prompt_ids, ids) for ids in actions.reshape(-1, length)
        ]
        for length in LENGTHS
    }


def play(policy: PolicyCodec, exchanges: list[tuple[str, Ints]]) -> Transcript:
    """All that the driver and the rollout role ask of the bridge during one episode."""
    turns: dict[int, Transcript] = {}
    for turn, (observed, actions) in enumerate(exchanges):
        context = Context.of(Ask(turn, turn - 1 if turn else None, observed), turns)
        turns[turn] = policy.transcript(ROW, policy.encode_context(context).ids, actions, context)
    return Transcript.joined(turns)


def rate(encode: Callable[[T], object], samples: list[T], tokens: int = TOKENS) -> float:
    """Policy tokens for each second of processor time, in the best of a few passes."""
    seconds = []
    for _ in range(REPEATS):
        start = time.process_time()
        for sample in samples:
            encode(sample)
        seconds.append(time.process_time() - start)
    return tokens / min(seconds)


def by_length(models: argparse.Namespace) -> bool:
    policy = PolicyCodec(*load("policy", models.policy), RolloutConfig())
    foreign = load("foreign", models.foreign)
    codecs: dict[str, Callable[[Transcript], object]] = {
        "policy": lambda t: policy.transcript(t.row, t.prompt_ids, t.action_ids),
        "critic": CriticCodec(*foreign, max(LENGTHS)).encode,
        # What the first step pays, before the critic has seen any action.
        "critic, cold": lambda t: CriticCodec(*foreign, max(LENGTHS)).encode(t),
        "reference": ReferenceCodec(*foreign, policy.vocabulary.fingerprint).encode,
        "scorer": ScorerCodec(*foreign).encode,
    }
    print("Policy tokens a second, by response length\n")
    print("| Codec | Text |", " | ".join(f"{length:,}" for length in LENGTHS), "|")
    print("|---|---|" + "---:|" * len(LENGTHS))
    met = True
    for text in ("plain", "awkward"):
        samples = responses(policy, awkward=text == "awkward")
        for name, encode in codecs.items():
            rates = [rate(encode, samples[length]) for length in LENGTHS]
            print(f"| {name} | {text} |", " | ".join(f"{round(r, -3):,.0f}" for r in rates), "|")
            if name in ("critic", "reference"):
                met &= min(rates) >= TARGET and rates[-1] >= rates[0] / 2
    print(f"\nLinear, and at least {TARGET:,} a second: {'yes' if met else 'no'}\n")
    return met


def by_turns(models: argparse.Namespace) -> bool:
    """Both vocabularies write the chat model's template."""
    own = load("policy", models.chat)
    foreign = load("foreign", models.foreign, own[0].tokenizer.chat_template)
    policy = PolicyCodec(*own, RolloutConfig())
    ids = policy.from_text(ROW, manual(1_024 * EXCHANGES)).action_ids[: 128 * EXCHANGES]
    spell = policy.vocabulary.segmenter.spell
    exchanges = [(spell(a).decode(errors="replace"), b) for a, b in ids.reshape(-1, 2, 64)]
    scripts = [[exchanges[at : at + n] for at in range(0, EXCHANGES, n)] for n in TURNS]
    episodes = [[play(policy, script) for script in each] for each in scripts]
    tokens = [sum(episode.tokens for episode in each) for each in episodes]
    narrow = replace(foreign[0], context=1_024), foreign[1]
    codecs: dict[str, Callable[[Any], object]] = {
        "policy, sampling": lambda script: play(policy, script),
        "policy, training": policy.sequences,
        "critic, same vocabulary": CriticCodec(*own, 64).sequences,
        "critic": CriticCodec(*foreign, 64).sequences,
        "critic, context of 1,024": CriticCodec(*narrow, 64).sequences,
        "reference": ReferenceCodec(*foreign, policy.vocabulary.fingerprint).sequences,
        "scorer": ScorerCodec(*foreign).encode,
        "pair": PairCodec(*foreign).encode,
    }
    print("Policy tokens a second, observations included, by turns in an episode\n")
    print("| Codec |", " | ".join(map(str, TURNS)), "|\n|---|---:|---:|")
    met = True
    for name, encode in codecs.items():
        inputs = scripts if name == "policy, sampling" else episodes
        rates = [rate(encode, each, count) for each, count in zip(inputs, tokens, strict=True)]
        print(f"| {name} |", " | ".join(f"{round(r, -3):,.0f}" for r in rates), "|")
        met &= rates[-1] >= rates[0] / 1.5
    print(f"\nLinear in the turns: {'yes' if met else 'no'}")
    return met


def main() -> int:
    parts = {"length": by_length, "turns": by_turns}
    parser = argparse.ArgumentParser(description="Time the bridge on one core.")
    parser.add_argument("--policy", default="distilbert/distilgpt2")
    parser.add_argument("--foreign", default="EleutherAI/pythia-70m")
    parser.add_argument("--chat", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", choices=parts)
    models = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    met = [part(models) for name, part in parts.items() if models.only in (None, name)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
