"""What a step can show of itself: its metrics, and some of its samples."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from actors.rewards.columns import response_parts
from actors.types.batches import ReferenceLogprobs, Sample, Values
from orchestrator.algorithm.episodes import Episode, discounted
from orchestrator.algorithm.rewards import Rewards
from orchestrator.ppo.experience import Batch


def explained_variance(episodes: Sequence[Episode], gamma: float) -> dict[str, float]:
    """Of the rewards that really followed. GAE's targets are largely the critic's own values."""
    values = [episode.values for episode in episodes if episode.values is not None]
    if not values:
        return {}
    returns = np.concatenate(discounted([episode.rewards for episode in episodes], gamma))
    errors = returns - np.concatenate(values)
    spread = float(returns.var())
    return {"critic/explained_variance": 1 - float(errors.var()) / spread if spread else math.nan}


def tied_prompts(batch: Batch) -> dict[str, float]:
    """The share of prompts whose samples all have one reward, and so cannot be ranked by it."""
    rewards = defaultdict(set)
    for each in batch:
        rewards[each.prompt].add(each.reward)
    tied = sum(len(distinct) == 1 for distinct in rewards.values())
    return {"response/tied": tied / len(rewards)} if rewards else {}


def sample_metrics(
    samples: Sequence[Sample],
    rewards: Rewards,
    values: Sequence[Values] | None,
    reference: Sequence[ReferenceLogprobs] | None,
) -> dict[str, float]:
    actions = sum(len(sample.logprobs) for sample in samples)
    cut = sum(sample.transcript.finish == "length" for sample in samples)
    metrics = rewards.metrics | {
        "response/length": actions / len(samples),
        "response/truncated": cut / len(samples),
    }
    for role, results in (("policy", samples), ("critic", values), ("reference", reference)):
        counts: Counter[str] = Counter()
        for result in results or ():
            counts.update(result.counts)
        metrics |= {f"bridge/{role}/{key}": float(count) for key, count in counts.items()}
    metrics["bridge/noncanonical"] = metrics.pop("bridge/policy/noncanonical") / len(samples)
    for key in [key for key in metrics if key.endswith("/response_tokens")]:
        metrics[key.removesuffix("response_tokens") + "inflation"] = metrics.pop(key) / actions
    return metrics


def held_out_metrics(found: Mapping[str, float], rewarders: Iterable[str]) -> dict[str, float]:
    """Those of `sample_metrics` that an evaluation reports, under its names."""
    names = {"reward/mean": "reward", **{f"reward/{name}": f"reward/{name}" for name in rewarders}}
    names |= {"response/length": "length", "response/dropped": "dropped"}
    return {f"eval/{new}": found[old] for old, new in names.items() if old in found}


def sample_records(samples: Sequence[Sample], rewards: Rewards, most: int) -> list[dict[str, Any]]:
    """Up to `most`, spread evenly over the batch."""
    return [
        {
            "prompt": samples[index].transcript.row.prompt,
            "response": samples[index].transcript.text,
            **response_parts(samples[index].transcript),
            "reward": rewards.total[index],
            "rewards": rewards.parts[index],
        }
        for index in np.linspace(0, len(samples) - 1, min(most, len(samples))).round().astype(int)
    ]
