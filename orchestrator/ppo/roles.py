"""The roles of a PPO run, and what the step can ask of them."""

from collections.abc import Mapping, Sequence
from typing import Any

from actors.bridge import Floats, Transcript
from actors.rewards import Score, rewarder_class
from actors.types.batches import ReferenceLogprobs, Update, Values, Weighted
from orchestrator.algorithm.rewards import RewardMix
from orchestrator.algorithm.schedule import lr_scale
from orchestrator.check.preflight import Preflight
from orchestrator.cluster.engines import Engines
from orchestrator.cluster.fleet import Fleet
from orchestrator.cluster.group import Role
from orchestrator.cluster.replicas import FrozenGroup
from orchestrator.cluster.trainers import TrainerGroup
from orchestrator.config.schema import TrainConfig
from orchestrator.plan.shares import divide
from orchestrator.updates import Trained, combine

Minibatch = Mapping[int, float]
"""The loss weight of each of its samples, by index."""


def cast(config: TrainConfig, preflight: Preflight) -> list[Role]:
    """The class and the arguments of each role that starts workers."""
    rollout = config.rollout
    training = {"loss": config.algorithm, "seed": config.run.seed}
    fingerprint = preflight.roles["policy"].vocabulary.fingerprint
    parts: dict[str, tuple[str, dict[str, Any]]] = {
        "rollout": (
            "actors.roles.rollout:Rollout",
            {"policy": config.policy, "max_prompt_tokens": preflight.max_prompt_tokens},
        ),
        "policy": ("actors.roles.policy:Policy", training | {"rollout": rollout}),
        "critic": (
            "actors.roles.critic:Critic",
            training | {"max_new_tokens": rollout.max_new_tokens},
        ),
        "reference": (
            "actors.roles.reference:Reference",
            {"policy_fingerprint": fingerprint, "temperature": rollout.temperature},
        ),
    }
    for name, rewarder in config.rewards.items():
        kind = rewarder_class(rewarder.kind)
        parts[f"rewards.{name}"] = (f"{kind.__module__}:{kind.__qualname__}", {"name": name})
    return [
        Role(name, parts[name][0], each, parts[name][1]) for name, each in config.roles().items()
    ]


class Roles:
    def __init__(self, config: TrainConfig, fleet: Fleet, mix: RewardMix) -> None:
        self._config = config
        self._fleet = fleet
        self._mix = mix
        self._policy = fleet.trainers["policy"]
        self._critic = fleet.trainers.get("critic")
        self._fp32: bool | None = None
        retries = config.run.max_retries
        self.engines = Engines(fleet.frozen["rollout"], self._policy, config.rollout, retries)

    async def policy_is_fp32(self) -> bool:
        if self._fp32 is None:
            self._fp32 = await self._policy.ranks("precision", [()]) == ["fp32"]
        return self._fp32

    async def logprobs(self, transcripts: Sequence[Transcript]) -> list[Floats]:
        return await _map(self._policy, "logprobs", transcripts)

    async def rounding_noise(self, transcripts: Sequence[Transcript]) -> list[Floats]:
        return await _map(self._policy, "rounding_noise", transcripts)

    async def values(self, transcripts: Sequence[Transcript]) -> list[Values] | None:
        return await _map(self._critic, "values", transcripts) if self._critic else None

    async def reference(self, transcripts: Sequence[Transcript]) -> list[ReferenceLogprobs] | None:
        if not self._config.algorithm.kl_coef:
            return None
        group = self._fleet.frozen.get("reference", self._policy)
        return await _map(group, "reference_logprobs", transcripts)

    async def scores(self, name: str, transcripts: Sequence[Transcript]) -> list[Score]:
        wanted = [i for i, each in enumerate(transcripts) if self._mix.applies(name, each.row)]
        group = self._fleet.frozen[f"rewards.{name}"]
        scores = await _map(group, "score", [transcripts[index] for index in wanted])
        found = dict(zip(wanted, scores, strict=True))
        return [found.get(index, Score()) for index in range(len(transcripts))]

    async def train_policy(
        self, examples: Sequence[Any], minibatches: Sequence[Minibatch], step: int, kl_coef: float
    ) -> Trained:
        scale = lr_scale(self._config.policy, step, self._config.run.steps)
        trained = await _train(self._policy, examples, minibatches, scale, kl_coef)
        return trained.named("policy/", lr=scale * self._config.policy.lr)

    async def train_critic(
        self, examples: Sequence[Any], minibatches: Sequence[Minibatch], step: int
    ) -> Trained:
        if not self._critic:
            return Trained()
        scale = lr_scale(self._config.critic, step, self._config.run.steps)
        trained = await _train(self._critic, examples, minibatches, scale)
        return trained.named("critic/", lr=scale * self._config.critic.lr)


def _shares(transcripts: Sequence[Transcript], workers: int) -> list[list[int]]:
    costs = [len(each.prompt_ids) + len(each.action_ids) for each in transcripts]
    return divide(costs, workers, kin=[each.row.name for each in transcripts])


async def _map(
    group: FrozenGroup | TrainerGroup, method: str, transcripts: Sequence[Transcript]
) -> list[Any]:
    return await group.map(method, transcripts, _shares(transcripts, group.size))


async def _train(
    group: TrainerGroup, examples: Sequence[Any], minibatches: Sequence[Minibatch], *args: float
) -> Trained:
    steps: list[list[Update]] = []
    outputs: dict[int, Floats] = {}
    for minibatch in minibatches:
        indices = list(minibatch)
        batch = [Weighted(examples[index], weight) for index, weight in minibatch.items()]
        shares = _shares([item.example.transcript for item in batch], group.size)
        steps.append(await group.scatter("update", batch, shares, *args))
        for share, update in zip(shares, steps[-1], strict=True):
            for place, output in zip(share, update.outputs, strict=True):
                outputs.setdefault(indices[place], output)
    return Trained(combine(steps), [outputs[index] for index in sorted(outputs)])
