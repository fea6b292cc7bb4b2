"""What a PPO step can show of itself: its metrics, and some of its samples."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from statistics import fmean
from typing import Any

import numpy as np

from actors.rewards.columns import response_parts
from actors.types.sample import Sample
from actors.types.trajectory import Trajectory, Unanswered
from actors.types.transcript import Floats
from orchestrator.algorithm import kl, teachers
from orchestrator.algorithm.moments import Moments, Tally
from orchestrator.algorithm.returns import discounted, groups, tied
from orchestrator.algorithm.rewards import Rewards
from orchestrator.config.algorithm import AlgorithmConfig
from orchestrator.config.schema import TrainConfig


def of_samples(
    batch: Sequence[Sample], rewards: Rewards, algorithm: AlgorithmConfig, rewarded: bool = True
) -> dict[str, float]:
    """`batch` includes the samples that were dropped."""
    actions = sum(each.actions for each in batch)
    kept = [each for each in batch if not each.dropped]
    metrics = defaultdict(float, rewards.metrics if rewarded else {})
    metrics["response/length"] = actions / len(batch)
    metrics["response/truncated"] = fmean(map(_is_truncated, batch))
    metrics["response/dropped"] = len(batch) - len(kept)
    if kept and rewarded and algorithm.compares_samples:
        metrics["response/tied"] = fmean(map(tied, groups(kept)))
    for role in dict.fromkeys(role for each in batch for role in each.counts):
        own = [each.counts[role] for each in batch if role in each.counts]
        prefix = "episode/" if role == "environment" else f"bridge/{role}/"
        for key in dict.fromkeys(chain(*own)):
            metrics[prefix + key] = float(sum(counts.get(key, 0) for counts in own))
    if "environment" in batch[0].counts:
        metrics["episode/turns"] = fmean(len(each.turn_lengths) for each in batch)
        metrics["episode/tokens"] = fmean(each.tokens for each in batch)
    metrics["bridge/noncanonical"] = metrics.pop("bridge/policy/noncanonical", 0) / len(batch)
    for key in [key for key in metrics if key.endswith("/response_tokens")]:
        role = key.split("/")[1]
        read = sum(t.actions for t in batch if role in t.counts) or actions
        metrics[f"bridge/{role}/inflation"] = metrics.pop(key) / read
    return dict(metrics) | _teachers_failures(batch)


def _teachers_failures(batch: Sequence[Sample]) -> dict[str, float]:
    drops = (drop for each in batch for drop in each.dropped if isinstance(drop, Unanswered))
    failed = [drop.by.removeprefix("teachers.") for drop in drops]
    names = {*failed, *(name for each in batch for name in each.teachers)}
    return {f"teacher/{name}/failures": failed.count(name) for name in sorted(names)}


def _is_truncated(sample: Sample) -> bool:
    out_of_room = sample.counts.get("environment", {}).get("max_tokens")
    return sample.finish == "length" or bool(out_of_room)


def tally(
    batch: Sequence[Trajectory], logprobs: Sequence[Floats], step: int, config: TrainConfig
) -> dict[str, Moments]:
    """Of some of a step's samples, each with the trainer's log-probs before the update."""
    gaps = [np.abs(each.logprobs - own) for each, own in zip(batch, logprobs, strict=True)]
    fresh = (each.versions == step - 1 for each in batch)
    figures = {
        "gap": Moments.of(gaps),
        "fresh gap": Moments.of(list(map(np.extract, fresh, gaps))),
        "kl": kl.log_ratio_sums(batch, logprobs),
        **teachers.distances(batch, config.teachers),
    }
    if values := [each.values for each in batch if each.values is not None]:
        # The rewards that really followed. GAE's targets are largely the critic's own values.
        returns = discounted([each.token_rewards for each in batch], config.algorithm.gamma)
        figures["returns"] = Moments.of(returns)
        figures["errors"] = Moments.of(list(map(np.subtract, returns, values)))
    return figures


def of_actions(batch: Sequence[Sample], figures: Tally) -> dict[str, float]:
    """From the pooled `tally` of a step."""
    metrics = {"rollout/logprob_gap": figures["gap"].mean, **teachers.samples_taught(batch)}
    metrics |= {name: each.mean for name, each in figures.items() if name.startswith("teacher")}
    if returns := figures.get("returns"):
        unexplained = figures["errors"].squares / returns.squares if returns.squares else math.nan
        metrics["critic/explained_variance"] = 1 - unexplained
    return metrics


async def records(batch: Sequence[Sample], rewards: Rewards, most: int) -> list[dict[str, Any]]:
    """Up to `most` samples for the log, spread evenly over the batch."""
    chosen = np.linspace(0, len(batch) - 1, min(most, len(batch))).round().astype(int)
    return [record(await batch[index].sampled.fetch(), rewards, index) for index in chosen]


def record(sample: Trajectory, rewards: Rewards, index: int) -> dict[str, Any]:
    """`index` is the sample's place in the batch that `rewards` are of."""
    return {
        "prompt": sample.transcript.row.prompt,
        "response": sample.transcript.text,
        **response_parts(sample.transcript),
        **({"messages": sample.transcript.messages} if "environment" in sample.counts else {}),
        "reward": rewards.total[index],
        "rewards": rewards.parts[index],
    }
