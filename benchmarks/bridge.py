"""Time the bridge from 1,000 to 32,000 response tokens, on one core.

    python -m benchmarks.bridge [--policy MODEL] [--foreign MODEL]

Exits with status 1 if the critic or the reference codec handles fewer than 100,000 policy tokens
a second, or if a token costs twice as much in the longest response as in the shortest.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pydoc_data.topics import topics

from actors.bridge import (
    CriticCodec,
    PolicyCodec,
    ReferenceCodec,
    Row,
    ScorerCodec,
    Transcript,
    Vocabulary,
)
from actors.config import RolloutConfig, TextConfig

LENGTHS = (1_000, 2_000, 4_000, 8_000, 16_000, 32_000)
TOKENS = 64_000
"""Every length is timed on the same tokens, cut into responses of that length."""
REPEATS = 3
TARGET = 100_000
ROW = Row("Explain Python.")


def load(role: str, model: str) -> tuple[Vocabulary, TextConfig]:
    """No model runs, so the context may be as long as the responses need."""
    config = TextConfig(model=model)
    return replace(Vocabulary.load(role, config), context=2**20), config


def responses(policy: PolicyCodec, awkward: bool) -> dict[int, list[Transcript]]:
    """Python's own manual: prose and code. Awkward text has unnormalised and partial characters."""
    text = " ".join(" ".join(topics.values()).split())[: 8 * TOKENS]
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


def rate(encode: Callable[[Transcript], object], transcripts: list[Transcript]) -> float:
    """Policy tokens for each second of processor time, in the best of a few passes."""
    seconds = []
    for _ in range(REPEATS):
        start = time.process_time()
        for transcript in transcripts:
            encode(transcript)
        seconds.append(time.process_time() - start)
    return TOKENS / min(seconds)


def main() -> int:
    parser = argparse.ArgumentParser(description="Time the bridge on one core.")
    parser.add_argument("--policy", default="distilbert/distilgpt2")
    parser.add_argument("--foreign", default="EleutherAI/pythia-70m")
    models = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"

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
    print(f"\nLinear, and at least {TARGET:,} a second: {'yes' if met else 'no'}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
