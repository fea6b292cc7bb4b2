"""The clients of a PPO run."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple, Self

from orchestrator.algorithm.rewards import RewardMix
from orchestrator.algorithm.staleness import in_lockstep
from orchestrator.clients.critic import CriticClient
from orchestrator.clients.environment import EnvironmentClient
from orchestrator.clients.policy import PolicyClient
from orchestrator.clients.reference import ReferenceClient, SharedReferenceClient
from orchestrator.clients.rewarder import RewarderClient
from orchestrator.clients.rollout import RolloutClient
from orchestrator.cluster.fleet import Fleet
from orchestrator.config.schema import TrainConfig
from orchestrator.rollout.episodes import Episodes
from orchestrator.rollout.pipeline import Pipeline, Teacher


class Roles(NamedTuple):
    policy: PolicyClient
    critic: CriticClient | None
    pipeline: Pipeline

    @classmethod
    def of(
        cls,
        config: TrainConfig,
        fleet: Fleet,
        fingerprint: str,
        max_prompt_tokens: int,
        warn: Callable[[str], None],
        warn_once: Callable[[str], None],
        longest: int | None = None,
    ) -> Self:
        """Adds their worker groups to the fleet.

        `fingerprint` is of the policy's tokenizer, and `longest` an episode's longest sequence.
        """
        algorithm, sampling, run = config.algorithm, config.rollout, config.run
        policy = PolicyClient(fleet, config.policy, sampling, algorithm, run)
        critic = None
        if algorithm.needs_critic:
            critic = CriticClient(fleet, config.critic, algorithm, sampling.max_new_tokens, run)
        rollout = RolloutClient(
            fleet,
            sampling,
            policy,
            config.policy,
            max_prompt_tokens,
            not in_lockstep(algorithm),
            longest,
        )
        episodes = None
        if environment := config.environment:
            assert longest is not None
            client = EnvironmentClient(fleet, environment, run.in_process, warn_once)
            episodes = Episodes(client, rollout, environment, environment.max_tokens or longest)
            rollout.follow(episodes)
        common = config.policy, fingerprint, sampling.temperature, warn
        reference: ReferenceClient | SharedReferenceClient | None = None
        if "reference" in config.roles():
            reference = ReferenceClient(fleet, "reference", config.reference, *common)
        elif algorithm.kl_coef:
            reference = SharedReferenceClient(policy)
        teachers = {
            name: Teacher(ReferenceClient(fleet, f"teachers.{name}", each, *common), each.where)
            for name, each in config.teachers.items()
        }
        rewarders = {
            name: RewarderClient(fleet, name, each, run.in_process, warn)
            for name, each in config.rewards.items()
        }
        mix = RewardMix(config.reward_terms).without_statistics()
        pipeline = Pipeline(rollout, reference, rewarders, mix, episodes, teachers)
        if not algorithm.max_staleness:  # Otherwise the trainers need the GPU while engines work.
            for scorer in pipeline.scorers:
                scorer.follow(rollout)
        return cls(policy, critic, pipeline)

    def reconfigured(self, config: TrainConfig, started: Mapping[str, RewarderClient]) -> Self:
        """Tells every role its new settings. The `started` rewarders take their places."""
        sampling, old = config.rollout, self.pipeline
        self.policy.reconfigure(config.policy, sampling.temperature, config.run)
        if self.critic:
            self.critic.reconfigure(config.critic, config.run)
        old.rollout.reconfigure(sampling)
        for scorer in old.scorers:
            if isinstance(scorer, ReferenceClient):
                scorer.reconfigure(sampling.temperature)
        if not config.algorithm.max_staleness:
            for rewarder in started.values():
                rewarder.follow(old.rollout)
        rewarders = {name: started.get(name) or old.rewarders[name] for name in config.rewards}
        mix = RewardMix(config.reward_terms).without_statistics()
        return self._replace(pipeline=replace(old, rewarders=rewarders, mix=mix))
