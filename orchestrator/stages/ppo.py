"""PPO. `step` is the whole algorithm. Workers, failures and checkpoints are the runner's."""

import asyncio
import math
from collections.abc import Mapping
from typing import Any

from orchestrator.algorithm import advantages, kl, minibatches, seeds
from orchestrator.algorithm.rewards import RewardMix
from orchestrator.check.preflight import Preflight
from orchestrator.cluster.fleet import Fleet
from orchestrator.cluster.tasks import both
from orchestrator.config.schema import TrainConfig
from orchestrator.ppo.experience import Batch
from orchestrator.ppo.flight import Flight
from orchestrator.ppo.pipeline import Pipeline
from orchestrator.ppo.roles import Roles
from orchestrator.stages import metrics as evidence
from orchestrator.stages.sampler_check import SamplerCheck, logprob_gap
from orchestrator.stages.stage import Outcome
from orchestrator.telemetry.journal import Journal


class PPO:
    def __init__(
        self, config: TrainConfig, preflight: Preflight, fleet: Fleet, journal: Journal
    ) -> None:
        assert preflight.train is not None
        self.config = config
        self.journal = journal
        self.held_out = preflight.held_out
        self.mix = RewardMix(config.rewards, config.algorithm.unfinished_penalty)
        self.roles = Roles(config, fleet, self.mix)
        self.pipeline = Pipeline(config, preflight.train, self.roles)
        self.sampler_check = SamplerCheck(config, self.roles, journal)
        self.kl_coef = config.algorithm.kl_coef
        self.kl = 0.0

    async def step(self, step: int) -> Outcome:
        algorithm, roles, phase = self.config.algorithm, self.roles, self.journal.timeline.phase
        with phase("sync"):
            await roles.engines.sync(version=step - 1)
        with phase("generate"):
            flight = await self.pipeline.take(step)
        with phase("score"):
            batch, metrics, records = await self._score(flight, training=True)
        if not batch:
            self.journal.warn("all dropped", f"step {step} dropped every sample, so nothing trains")
            await self.pipeline.settle()
            return Outcome(metrics, records)

        with phase("train"):
            staleness = step - 1 - batch[0].sample.version
            exact = staleness == 0 and await roles.policy_is_fp32()
            learns = step > algorithm.critic_warmup_steps
            random = seeds.generator(self.config.run.seed, seeds.Purpose.MINIBATCHES, step)
            updates = list(minibatches.split(batch.lengths, algorithm, random))
            # One update supplies its own old log-probs, and an exact sampler those of the penalty.
            if len(updates) > 1 or not learns or (algorithm.kl_is_reward and not exact):
                batch = batch.with_old_logprobs(await roles.logprobs(batch.transcripts))

            episodes = batch.episodes(self.kl_coef, algorithm)
            estimated = advantages.estimate(episodes, algorithm)
            for_policy = batch.for_policy(estimated, algorithm, exact)
            policy, critic = await both(
                roles.train_policy(for_policy, updates if learns else [], step, self.kl_coef),
                roles.train_critic(batch.for_critic(estimated), updates, step),
            )
            await self.pipeline.settle()

        logprobs = batch.old_logprobs or policy.outputs
        gap = logprob_gap(batch.samples, logprobs)
        with phase("sync"):
            await self.sampler_check.verify(step, batch.samples, gap)
        metrics |= {"rollout/logprob_gap": gap, "rollout/staleness": staleness}
        metrics |= {**policy.metrics, **critic.metrics}
        metrics |= evidence.explained_variance(episodes, algorithm.gamma)
        if algorithm.kl_coef:
            self.kl = batch.kl(logprobs)
            metrics |= {"kl": self.kl, "kl/coef": self.kl_coef}
            self.kl_coef = kl.adapted(self.kl_coef, self.kl, len(batch), algorithm)
        return Outcome(metrics, records)

    async def evaluate(self, step: int) -> tuple[float, Mapping[str, float]]:
        assert self.held_out is not None
        rows = self.held_out.fixed_sample(self.config.eval.rows)
        batch, found, _ = await self._score(self.pipeline.held_out(rows, step), training=False)
        metrics = evidence.held_out_metrics(found, self.config.rewards)
        if batch and self.config.algorithm.kl_coef:
            metrics["eval/kl"] = batch.kl([each.logprobs for each in batch])
        return metrics.get("eval/reward", -math.inf), metrics

    async def _score(
        self, flight: Flight, training: bool
    ) -> tuple[Batch, dict[str, float], list[dict[str, Any]]]:
        """The samples that no role dropped; and the metrics and log records of all."""
        samples = await flight.samples()
        transcripts = [sample.transcript for sample in samples]
        valuing = self.roles.values(transcripts) if training else asyncio.sleep(0)
        verdicts, values = await both(flight.verdicts(), valuing)
        mix = self.mix if training else self.mix.without_statistics()
        rewards = mix.combine(transcripts, verdicts.scores)
        batch = Batch.of(samples, flight.prompts, rewards.total, values, verdicts.reference)
        metrics = evidence.sample_metrics(samples, rewards, values, verdicts.reference)
        metrics["response/dropped"] = len(samples) - len(batch)
        if self.config.algorithm.compares_samples:
            metrics |= evidence.tied_prompts(batch)
        records = evidence.sample_records(samples, rewards, self.config.run.logged_samples)
        return batch, metrics, records

    @property
    def done(self) -> str | None:
        return kl.overspent(self.kl, self.config.algorithm)

    async def state(self) -> dict[str, Any]:
        return {
            "kl": self.kl,
            "kl_coef": self.kl_coef,
            "reward_statistics": self.mix.state(),
            "in_flight": self.pipeline.state(),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        algorithm = self.config.algorithm
        self.kl = state.get("kl", 0.0)
        adapted = state.get("kl_coef") if algorithm.kl_target else None
        self.kl_coef = adapted or algorithm.kl_coef
        self.mix.restore(state.get("reward_statistics", {}))
        self.roles.engines.forget()
        self.pipeline.restore(state.get("in_flight"))
