"""The stages before PPO. Each adds its data and its loss to what the runner does for all."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from actors.bridge import SupervisedCodec
from actors.types.batches import Demonstration, Pair, Weighted
from orchestrator.algorithm.schedule import lr_scale
from orchestrator.check.preflight import Preflight
from orchestrator.cluster.fleet import Fleet
from orchestrator.cluster.group import Role
from orchestrator.config.schema import RmConfig, SftConfig, SupervisedConfig
from orchestrator.data import Examples
from orchestrator.plan.shares import divide
from orchestrator.stages.stage import Outcome
from orchestrator.telemetry.journal import Journal
from orchestrator.updates import combine


def cast(config: SupervisedConfig) -> list[Role]:
    seed = {"seed": config.run.seed}
    if isinstance(config, SftConfig):
        arguments = seed | {"add_tokens": config.add_tokens}
        return [Role("model", "actors.roles.supervised:SftTrainer", config, arguments)]
    return [Role("model", "actors.roles.supervised:RewardModelTrainer", config, seed)]


class Supervised:
    done = None

    def __init__(
        self, config: SupervisedConfig, preflight: Preflight, fleet: Fleet, journal: Journal
    ) -> None:
        assert preflight.train is not None
        self._config = config
        self._train = preflight.train
        self._held_out = preflight.held_out
        self._vocabulary = preflight.roles["model"].vocabulary
        self._group = fleet.trainers["model"]
        self._timeline = journal.timeline

    async def step(self, step: int) -> Outcome:
        config, data = self._config, self._config.data
        examples = self._train.batch(step, data.batch_size, config.run.seed, data.shuffle)
        scale = lr_scale(config, step, config.run.steps)
        with self._timeline.phase("train"):
            batch, shares = self._weighted(examples), self._shares(examples)
            ranks = await self._group.scatter("update", batch, shares, scale)
        return Outcome(combine([ranks]) | {"lr": scale * config.lr})

    async def state(self) -> dict[str, Any]:
        return {}

    def restore(self, state: Mapping[str, Any]) -> None:
        """The step decides the data, and the trainer holds the rest."""

    def _weighted(self, examples: Sequence[Any]) -> list[Weighted[Any]]:
        raise NotImplementedError

    def _shares(self, examples: Sequence[Any]) -> list[list[int]]:
        return divide([len(repr(example)) for example in examples], self._group.size)

    async def _predict(self, source: Examples[Any] | None) -> list[Any]:
        assert source is not None
        examples = source.fixed_sample(self._config.eval.rows)
        return await self._group.map("predict", examples, self._shares(examples))


class Sft(Supervised):
    def _weighted(self, examples: Sequence[Demonstration]) -> list[Weighted[Demonstration]]:
        codec = SupervisedCodec(self._vocabulary, self._config)
        encoded = (codec.encode(e.row.prompt, e.response, e.row.tools) for e in examples)
        tokens = sum(len(each.reads) for each in encoded)
        return [Weighted(example, 1 / tokens) for example in examples]

    async def evaluate(self, step: int) -> tuple[float, Mapping[str, float]]:
        loss = -float(np.concatenate(await self._predict(self._held_out)).mean())
        return -loss, {"eval/loss": loss}


class RewardTraining(Supervised):
    _config: RmConfig

    def _weighted(self, examples: Sequence[Pair]) -> list[Weighted[Pair]]:
        usual = self._config.margin
        pairs = (replace(p, margin=usual) if p.margin is None else p for p in examples)
        return [Weighted(pair, 1 / len(examples)) for pair in pairs]

    async def evaluate(self, step: int) -> tuple[float, Mapping[str, float]]:
        chosen, rejected = np.array(await self._predict(self._held_out)).T
        loss = float(np.logaddexp(0, rejected - chosen).mean())
        return -loss, {"eval/loss": loss, "eval/accuracy": float((chosen > rejected).mean())}

    async def state(self) -> dict[str, Any]:
        """Only differences of scores are trained, so their level has to be measured."""
        if not self._config.center:
            return {}
        return {"offset": float(np.mean(await self._predict(self._train)))}
