"""PPO. `step` is the whole algorithm. Workers, failures and checkpoints are the runner's."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from actors.types.sample import Sample
from actors.types.transcript import Row
from orchestrator.algorithm import kl, minibatches, staleness
from orchestrator.algorithm.drops import count_drops, count_ties, failing
from orchestrator.algorithm.returns import groups
from orchestrator.algorithm.rewards import RewardMix
from orchestrator.checkpoint.best import Evaluation
from orchestrator.clients.queue import by_key
from orchestrator.clients.rewarder import RewarderClient
from orchestrator.clients.trainer import Trained
from orchestrator.cluster.tasks import both
from orchestrator.config.schema import TrainConfig
from orchestrator.data import Examples
from orchestrator.rollout.buffer import Buffer
from orchestrator.stages import metrics as measure
from orchestrator.stages.evaluation import evaluate
from orchestrator.stages.per_token import PerToken
from orchestrator.stages.roles import Roles
from orchestrator.stages.sampler_check import SamplerCheck
from orchestrator.stages.stage import StepResult
from orchestrator.telemetry.inspection.record import inspected
from orchestrator.telemetry.journal import Journal


@dataclass(frozen=True)
class _State:
    """What one finished step leaves to the next."""

    kl_coef: float
    kl: float = 0.0
    reward_statistics: Mapping[str, Any] = field(default_factory=dict)
    drops: Mapping[str, int] = field(default_factory=dict)
    tied_steps: int = 0


class PPO:
    def __init__(
        self,
        config: TrainConfig,
        roles: Roles,
        prompts: Examples[Row],
        held_out: Examples[Row] | None,
        journal: Journal,
    ) -> None:
        self.config = config
        self.policy, self.critic, self.pipeline = roles
        self.trainers = [trainer for trainer in (self.policy, self.critic) if trainer]
        self.evaluates = bool(held_out)
        self.prompts, self.held_out = prompts, held_out
        self.recent: Sequence[Sample] = ()
        """A few of the latest samples, on which a new rewarder is tried."""
        self.journal = journal
        self.buffer = Buffer(self.pipeline, prompts, config)
        self.mix = RewardMix.of(config)
        self.per_token = PerToken(self.policy.group)
        self.sampler_check = SamplerCheck(config, self.policy, self.buffer, journal.warn)
        self.last = _State(config.algorithm.kl_coef)

    async def step(self, step: int) -> StepResult:
        config, algorithm, kl_coef = self.config, self.config.algorithm, self.last.kl_coef
        policy, critic, phase = self.policy, self.critic, self.journal.timeline.phase
        with phase("generate"):
            await self.buffer.ready_for_weights()
        with phase("sync"):
            await self.buffer.update_weights(version=step - 1)
        with phase("generate"):
            sampled = await self.buffer.sampled()
        self.recent = [
            s for s in sampled[:: len(sampled) // 16 or 1] if not s.dropped
        ] or self.recent
        with phase("score"):
            scored = await self._with_scores_and_values(sampled)
        scored, rewards = self.mix.reward(scored)
        metrics = measure.of_samples(scored, rewards, algorithm, config.has_reward)
        metrics |= staleness.dropped_ties(scored, algorithm)
        records = await measure.records(scored, rewards, config.run.logged_samples)
        state = self._count_left_out(step, scored)
        if not (batch := [each for each in scored if not (each.dropped or each.tied)]):
            return self._finish(state, StepResult(metrics, records))

        with phase("train"):
            on_policy = not any(staleness.ages(batch, step))
            exact = on_policy and await policy.is_fp32()
            # Log-ratios take an on-policy sampler's log-probs if that spares the policy a turn.
            if config.credits_log_ratios and not exact and not (on_policy and critic):
                batch = await policy.with_old_logprobs(batch)
            batch = await self.per_token.with_advantages(batch, kl_coef, config)
            updates = minibatches.of_step(batch, config, step)
            learns = step > algorithm.critic_warmup_steps
            by_critic, by_policy = await both(
                critic.train(batch, updates, step) if critic else asyncio.sleep(0, Trained()),
                policy.train(batch, updates if learns else [], step, kl_coef, exact),
            )
            figures = await self.per_token.tally(batch, by_policy.outputs, step, config)

        with phase("sync"):
            await self.sampler_check.verify(step, batch, figures["gap"], figures["fresh gap"])
        metrics |= measure.of_actions(batch, figures) | staleness.spread(batch, step, algorithm)
        metrics |= {**by_policy.metrics, **by_critic.metrics}
        if algorithm.kl_coef:
            state = replace(state, kl=figures["kl"].mean)
            metrics |= {"kl": state.kl, "kl/coef": kl_coef}
            if learns:  # A policy that stands still says nothing about the weight.
                state = replace(state, kl_coef=kl.adapted(kl_coef, state.kl, len(batch), algorithm))
        shown = await self.per_token.read(inspected(batch, by_policy.outputs, config))
        return self._finish(state, StepResult(metrics, records, batch, shown))

    async def _with_scores_and_values(self, sampled: Sequence[Sample]) -> list[Sample]:
        """The critic needs no scores, so it works while the last ones come in."""
        wanted = [each for each in sampled if not (each.tied or each.dropped)]
        if not (self.critic and wanted):
            return await self.buffer.scored()
        scored, values = await both(self.buffer.scored(), self.critic.values(wanted))
        found = by_key(wanted, values)
        return [each.with_values(found[each.key]) if each.key in found else each for each in scored]

    def _count_left_out(self, step: int, scored: Sequence[Sample]) -> _State:
        """Warns of a step that has little to train on, and raises if that goes on."""
        config, warn = self.config, self.journal.warn
        for role, reason in failing(scored).items():
            warn(role, f"{role} could score no sample of step {step}: {reason}")
        drops = count_drops(self.last.drops, scored, config.run.steps)
        state = replace(self.last, drops=drops, tied_steps=count_ties(self.last.tied_steps, scored))
        left = groups([each for each in scored if not each.tied])
        if config.algorithm.drop_ties and len(left) < config.data.prompts_per_step:
            warn(
                "ties",
                f"step {step} has only {len(left)} of {config.data.prompts_per_step} groups, since "
                "all others tied. To look for longer, raise algorithm.max_tie_rounds",
            )
        if all(each.dropped for each in scored):
            warn("all dropped", f"step {step} dropped every sample, so nothing trains")
        return state

    def _finish(self, state: _State, result: StepResult) -> StepResult:
        self.last = replace(state, reward_statistics=self.mix.state())
        self.buffer.finish()
        return result

    async def evaluate(self, step: int) -> Evaluation:
        assert self.held_out is not None
        await self.buffer.update_weights(version=step)
        return await evaluate(self.pipeline, self.held_out, self.config)

    @property
    def done(self) -> str | None:
        return kl.overspent(self.last.kl, self.config.algorithm)

    async def state(self) -> dict[str, Any]:
        return self._own_state() | await self.buffer.state()

    async def calibration(self) -> dict[str, Any]:
        return {}

    def _own_state(self) -> dict[str, Any]:
        return asdict(self.last) | {"configured_kl_coef": self.config.algorithm.kl_coef}

    async def reconfigure(
        self, config: TrainConfig, rewarders: Mapping[str, RewarderClient]
    ) -> None:
        """Groups that ran ahead start again if they would now be sampled or scored otherwise."""
        old, own, line = self.config, self._own_state(), None
        if (config.rollout, config.rewards, config.run) != (old.rollout, old.rewards, old.run):
            line = await self.buffer.state()
            line |= {"in_flight": None} if config.rollout != old.rollout else {}
            self.buffer.abandon()
        roles = Roles(self.policy, self.critic, self.pipeline).reconfigured(config, rewarders)
        self.config, self.pipeline, self.mix = config, roles.pipeline, RewardMix.of(config)
        self.buffer.reconfigure(self.pipeline, config)
        self._restore_own(own)
        if line:
            self.buffer.restore(self.journal.step, line)

    def abandon(self) -> None:
        self.buffer.abandon()

    def restore(self, step: int, state: Mapping[str, Any]) -> None:
        self._restore_own(state)
        self.buffer.restore(step, state)

    def _restore_own(self, state: Mapping[str, Any]) -> None:
        algorithm = self.config.algorithm
        same_start = state.get("configured_kl_coef") in (None, algorithm.kl_coef)
        adapted = state.get("kl_coef") if algorithm.kl_target and same_start else None
        self.mix.restore(state.get("reward_statistics", {}))
        self.last = _State(
            adapted or algorithm.kl_coef,
            state.get("kl", 0.0),
            self.mix.state(),
            state.get("drops", {}),
            state.get("tied_steps", 0),
        )
