"""What an evaluation reports, and what it can be compared with."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import xxhash

from actors.rewards import RewarderConfig
from actors.types.trajectory import Trajectory
from actors.types.transcript import Row
from orchestrator.algorithm import seeds
from orchestrator.algorithm.kl import mean_kl
from orchestrator.algorithm.rewards import RewardMix, Rewards
from orchestrator.checkpoint.best import Evaluation
from orchestrator.config.schema import TrainConfig
from orchestrator.data import Examples
from orchestrator.rollout.pipeline import Pipeline, joined
from orchestrator.stages.metrics import of_samples

_SAMPLING = ("max_new_tokens", "temperature", "top_p", "stop", "ignore_eos")
_SCORING = ("kind", "clip", "where", "args")
_FILES = ("function", "model")


def basis(held_out: Examples[Any], most: int, rewarders: Mapping[str, RewarderConfig]) -> str:
    """A digest of the held-out rows, and of the weights that their scores are summed by."""
    weights = sorted((name, float(rewarder.weight)) for name, rewarder in rewarders.items())
    return _digest((held_out.digest(), min(most, len(held_out)), weights))


async def evaluate(pipeline: Pipeline, held_out: Examples[Row], config: TrainConfig) -> Evaluation:
    """With the weights that the engines hold."""
    rows = held_out.fixed_sample(config.eval.rows)
    groups = map(pipeline.start, seeds.requests(rows, 1, config.run.seed, step=0))
    scored = await joined(group.scored for group in groups)
    scored, rewards = RewardMix.of(config).without_statistics().reward(scored)
    return evaluation(scored, rewards, held_out, config)


def evaluation(
    batch: Sequence[Trajectory], rewards: Rewards, held_out: Examples[Any], config: TrainConfig
) -> Evaluation:
    """Of a PPO run, from its held-out samples."""
    found = of_samples(batch, rewards, config.algorithm)
    names = {"reward/mean": "reward", **{f"reward/{n}": f"reward/{n}" for n in config.rewards}}
    names |= {"response/length": "length", "response/dropped": "dropped"}
    metrics = {f"eval/{new}": found[old] for old, new in names.items() if old in found}
    if config.algorithm.kl_coef and (kept := [each for each in batch if not each.dropped]):
        metrics["eval/kl"] = mean_kl(kept, [each.logprobs for each in kept])
    totals = [total for total in rewards.total if total is not None]
    settings = (
        [getattr(config.rollout, key) for key in _SAMPLING],
        [getattr(r, key, None) for _, r in sorted(config.rewards.items()) for key in _SCORING],
        # Only the names, since a folder may move.
        [
            Path(str(getattr(r, key, ""))).name
            for _, r in sorted(config.rewards.items())
            for key in _FILES
        ],
        config.algorithm.unfinished_penalty,
    )
    return Evaluation(
        metrics,
        score=found.get("reward/mean", -math.inf),
        basis=basis(held_out, config.eval.rows, config.rewards),
        settings=_digest(settings),
        scored=len(totals) / len(batch),
        lowest=min(totals, default=None),
    )


def _digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(value).encode())
