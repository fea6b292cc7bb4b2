"""What an evaluation reports, and what it can be compared with."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import xxhash

from actors.rewards import RewarderConfig
from actors.types.trajectory import Sampling, Trajectory
from actors.types.transcript import Row
from orchestrator.algorithm import seeds, teachers
from orchestrator.algorithm.kl import log_ratio_sums
from orchestrator.algorithm.rewards import RewardMix, Rewards
from orchestrator.checkpoint.best import Evaluation
from orchestrator.cluster.tasks import together
from orchestrator.config.schema import TrainConfig
from orchestrator.data import Examples
from orchestrator.rollout.pipeline import Pipeline, joined
from orchestrator.stages.estimates import Outcome, estimates, value_of
from orchestrator.stages.metrics import record
from orchestrator.stages.passing import pass_scores, passed
from orchestrator.telemetry.text import logs_of, reason_of

_SCORING = ("kind", "clip", "where", "args")
_TEACHING = (
    "model",  # The whole path, since the folders that runs export all have one name.
    "served_model",
    "revision",
    "weight",
    "where",
    "prompt_template",
    "template_args",
    "charge_odd_splits",
)
_FILES = ("function", "model")


def basis(held_out: Examples[Any], most: int, rewarders: Mapping[str, RewarderConfig]) -> str:
    """A digest of the held-out rows, and of the weights that their scores are summed by."""
    weights = sorted((name, float(rewarder.weight)) for name, rewarder in rewarders.items())
    return _digest((held_out.digest(), min(most, len(held_out)), weights))


async def evaluate(pipeline: Pipeline, held_out: Examples[Row], config: TrainConfig) -> Evaluation:
    """With the weights that the engines hold."""
    rows, sampling = held_out.fixed_sample(config.eval.rows), _sampling(config)
    groups = seeds.requests(rows, config.eval.samples_per_prompt, config.run.seed, step=0)
    pending = [pipeline.start([replace(r, sampling=sampling) for r in group]) for group in groups]
    scored = await joined(group.scored for group in pending)
    scored, rewards = RewardMix.of(config).without_statistics().reward(scored)
    # Every response is written to the run's folder, so these do come to the driver.
    batch = await together(each.rewarded().fetch() for each in scored)
    return evaluation(batch, rewards, held_out, config)


def evaluation(
    batch: Sequence[Trajectory], rewards: Rewards, held_out: Examples[Any], config: TrainConfig
) -> Evaluation:
    """Of a PPO run, from its held-out samples, which come prompt by prompt."""
    least, group_by = pass_scores(config), config.eval.group_by
    # The mean log-ratio estimates the KL only over responses that are drawn as in training.
    name = "kl" if _sampling(config) == _in_training(config) else "log_ratio"
    outcomes = [
        Outcome(
            each,
            total if config.has_reward else None,
            passed(each.scores, least),
            {} if each.dropped else teachers.distances_of(each, config.teachers, name),
        )
        for each, total in zip(batch, rewards.total, strict=True)
    ]
    groups = [list(group) for _, group in groupby(outcomes, lambda each: each.sample.key.group)]
    kept = [each for each in batch if not each.dropped]
    metrics = estimates(groups, group_by) | {"eval/dropped": len(batch) - len(kept)}
    if config.algorithm.kl_coef and kept:
        metrics[f"eval/{name}"] = log_ratio_sums(kept, [each.logprobs for each in kept]).mean
    metrics |= {f"eval/{key}": count for key, count in teachers.samples_taught(kept).items()}
    totals = [total for total in rewards.total if total is not None]
    return Evaluation(
        metrics,
        score=_score(metrics, config.has_reward),
        basis=basis(held_out, config.eval.rows, config.rewards),
        settings=_digest(_settings(config)),
        scored=len(totals) / len(batch),
        lowest=min(totals, default=None) if config.has_reward else None,
        samples=[
            record(each.sample, rewards, index) | _details(each, group_by)
            for index, each in enumerate(outcomes)
        ],
    )


def _score(metrics: Mapping[str, float], rewarded: bool) -> float:
    """Without a reward, the best policy is the nearest to its teachers."""
    if not rewarded and "eval/teacher_kl" in metrics:
        return -metrics["eval/teacher_kl"]
    return metrics.get("eval/reward" if rewarded else "eval/teacher_logprob", -math.inf)


def _in_training(config: TrainConfig) -> Sampling:
    return Sampling(config.rollout.temperature, config.rollout.top_p, config.rollout.top_k)


def _sampling(config: TrainConfig) -> Sampling:
    own, usual = config.eval, _in_training(config)
    if own.temperature == 0:
        return Sampling(0.0)
    top_k = usual.top_k if own.top_k is None else own.top_k or None
    return Sampling(own.temperature or usual.temperature, own.top_p or usual.top_p, top_k)


def _details(outcome: Outcome, group_by: str | None) -> dict[str, Any]:
    sample = outcome.sample
    row, scores = sample.transcript.row, sample.scores.items()
    return {
        "row": row.name,
        "sample": sample.key.sample,
        **({"by": value_of(row, group_by)} if group_by else {}),
        "passed": outcome.passed,
        "length": len(sample.logprobs),
        "finish": sample.transcript.finish,
        "logs": {name: logs for name, score in scores if (logs := logs_of(score))},
        "reasons": {name: reason for name, score in scores if (reason := reason_of(score))},
    }


def _settings(config: TrainConfig) -> tuple[object, ...]:
    """How responses are sampled and scored. Checkpoints hold its digest, so its form is fixed."""
    rollout, sampling = config.rollout, _sampling(config)
    rewarders = [rewarder for _, rewarder in sorted(config.rewards.items())]
    # These count only where they are set, so that a run without them keeps its digest.
    optional: dict[str, object]
    optional = {"top_k": sampling.top_k, "more samples": config.eval.samples_per_prompt - 1}
    optional["versions"] = [each.version for each in rewarders if each.version]
    if environment := config.environment:
        code = [Path(reference).name for _, reference in environment.references()]
        optional["environment"] = code, environment.args, environment.max_turns
    if not config.has_reward:
        optional["teachers"] = [
            [getattr(each, key, None) for key in _TEACHING]
            for _, each in sorted(config.teachers.items())
        ]
    return (
        [
            rollout.max_new_tokens,
            sampling.temperature,
            sampling.top_p,
            rollout.stop,
            rollout.ignore_eos,
        ],
        [getattr(r, key, None) for r in rewarders for key in _SCORING],
        # Only the names, since a folder may move.
        [Path(str(getattr(r, key, ""))).name for r in rewarders for key in _FILES],
        config.algorithm.unfinished_penalty,
        *((key, value) for key, value in optional.items() if value),
    )


def _digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(value).encode())
