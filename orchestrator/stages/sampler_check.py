"""The check, in every step, that the engines run the policy that trains."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from actors.errors import RunError
from actors.types.sample import Sample
from actors.types.trajectory import Key, Request, Trajectory
from actors.types.transcript import Floats
from orchestrator.algorithm.moments import Moments
from orchestrator.algorithm.staleness import ages, in_lockstep
from orchestrator.clients.policy import PolicyClient
from orchestrator.config.schema import TrainConfig
from orchestrator.rollout.buffer import Buffer

ROUNDING_MARGIN = 4
"""A gap of more than this many times the policy's rounding noise is a fault."""
NEGLIGIBLE_GAP, _LARGE_GAP = 1e-3, 0.1
_QUANTIZED_GAP = 0.5
"""The trainer cannot measure what an engine's quantization explains, so this limit is coarse."""
_NOISE_SAMPLES = 32
_PROBE_PROMPTS, _PROBE_SEEDS, _PROBE_TOKENS = 4, (0, 1, 2, 3), 16
_PROBE_EVERY = 10
"""Steps, where the trainer would wait for engines that are busy with later ones."""


def logprob_gap(samples: Sequence[Trajectory], trainer: Sequence[Floats]) -> float:
    """The mean absolute difference between the sampler's log-probs and the trainer's."""
    sampler = np.concatenate([sample.logprobs for sample in samples])
    return float(np.abs(sampler - np.concatenate(trainer)).mean())


def tolerated_gap(config: TrainConfig) -> float:
    """The gap up to which no explanation is needed."""
    arguments = config.rollout.engine_args
    cache = arguments.get("kv_cache_dtype", "auto")
    quantized = arguments.get("quantization") or cache not in ("auto", "float16", "bfloat16")
    return config.algorithm.max_logprob_gap or (_QUANTIZED_GAP if quantized else NEGLIGIBLE_GAP)


class SamplerCheck:
    def __init__(
        self,
        config: TrainConfig,
        policy: PolicyClient,
        buffer: Buffer,
        warn: Callable[[str, str], None],
    ) -> None:
        self._stated_limit = config.algorithm.max_logprob_gap
        self._stops = config.algorithm.on_logprob_gap == "fail"
        self._tolerated = tolerated_gap(config)
        self._policy = policy
        self._buffer = buffer
        self._warn = warn
        self._noise = 0.0
        """As last measured. That costs two forward passes, so it waits for a gap to explain."""
        self._known_wrong = False
        self._next_probe = 0
        self._probe_every = 1 if in_lockstep(config.algorithm) else _PROBE_EVERY

    async def verify(
        self, step: int, samples: Sequence[Sample], gaps: Moments, fresh: Moments
    ) -> None:
        """Call it after the step's update, with the gaps before that: those of all actions, and of
        the `fresh` ones, which the weights that it began with had sampled.
        """
        gap = gaps.mean
        if not math.isfinite(gap):
            raise RunError(f"rollout: {_found(gap)}. Check rollout.engine_args and policy.dtype.")
        if gap > self._limit and not self._known_wrong:
            if not any(ages(samples, step)):
                await self._judge(samples, gap)
            elif step >= self._next_probe and (not fresh.count or fresh.mean > self._limit):
                # Training has moved the policy since, so only new samples can tell.
                self._next_probe = step + self._probe_every
                await self._judge(*await self._fresh_samples(samples, version=step))
        if gap > (limit := self._stated_limit or _LARGE_GAP):
            cause, remedy = "Rounding or a quantized engine", "a more precise policy.dtype"
            if any(ages(samples, step)):
                cause, remedy = "The samples' age", "a lower algorithm.max_staleness or policy.lr"
            self._warn(
                "logprob gap",
                f"{_found(gap)}, above {limit:g}. {cause} can do that, and it makes the gradient "
                f"noisy. Try {remedy}, or raise algorithm.max_logprob_gap.",
            )

    @property
    def _limit(self) -> float:
        return max(self._tolerated, ROUNDING_MARGIN * self._noise)

    async def _judge(self, samples: Sequence[Sample], gap: float) -> None:
        if gap > self._limit and not (self._stated_limit and await self._policy.is_fp32()):
            noise = await self._policy.rounding_noise(_spread(samples, _NOISE_SAMPLES))
            self._noise = float(np.concatenate(noise).mean())
        if gap <= self._limit:
            return
        stated = self._limit == self._stated_limit
        bound = "algorithm.max_logprob_gap allows" if stated else "rounding explains"
        message = (
            f"rollout: {_found(gap)}, where {bound} at most {self._limit:.3g}, so the "
            "engine is not running the policy that trains. Check rollout.engine_args, or try "
            "rollout.engine=transformers."
        )
        if self._stops:
            raise RunError(f"{message} To train all the same, set algorithm.on_logprob_gap=warn.")
        self._known_wrong = True
        self._warn("logprob gap", message)

    async def _fresh_samples(
        self, stale: Sequence[Sample], version: int
    ) -> tuple[list[Sample], float]:
        """A few short samples from the current weights, and their gap. They are not trained on."""
        await self._buffer.update_weights(version)
        samples = await self._buffer.pipeline.rollout.submit(
            [
                Request(Key(0, group, seed), each.row, seed, _PROBE_TOKENS)
                for group, each in enumerate(_spread(stale, _PROBE_PROMPTS))
                for seed in _PROBE_SEEDS
            ]
        )
        trainer = [await each.fetch() for each in await self._policy.logprobs(samples)]
        return samples, logprob_gap([await each.sampled.fetch() for each in samples], trainer)


def _spread(samples: Sequence[Sample], count: int) -> list[Sample]:
    """Evenly over the batch. Those of a small one are repeated."""
    return [samples[index * len(samples) // count] for index in range(count)]


def _found(gap: float) -> str:
    return f"the sampler's log-probs differ from the trainer's by {gap:.3g}"
