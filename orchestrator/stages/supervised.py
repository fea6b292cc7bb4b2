"""The stages before PPO. Each adds its data and its loss to what the runner does for all."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

import numpy as np

from actors.bridge import SupervisedCodec
from actors.types.batches import Demonstration, Pair
from actors.types.transcript import Floats
from orchestrator.algorithm.schedule import lr_scale
from orchestrator.checkpoint.best import Evaluation
from orchestrator.clients.supervised import SupervisedClient
from orchestrator.config.schema import RmConfig, SupervisedConfig
from orchestrator.data import Examples
from orchestrator.stages.evaluation import basis
from orchestrator.stages.stage import StepResult
from orchestrator.telemetry.timeline import Timeline

E = TypeVar("E")
P = TypeVar("P")


class Supervised(ABC, Generic[E, P]):
    done = None

    def __init__(
        self,
        config: SupervisedConfig,
        model: SupervisedClient[E, P],
        train: Examples[E],
        held_out: Examples[E] | None,
        timeline: Timeline,
    ) -> None:
        self.trainers = [model]
        self.evaluates = bool(held_out)
        self._config = config
        self._model = model
        self._train = train
        self._held_out = held_out
        self._timeline = timeline
        self._cursor = 0

    async def step(self, step: int) -> StepResult:
        config, data = self._config, self._config.data
        rows = self._train.batch(step, data.batch_size, config.run.seed, data.shuffle, self._cursor)
        scale = lr_scale(config, step, config.run.steps)
        with self._timeline.phase("train"):
            trained = await self._model.train(*self._weighted(rows), scale)
        self._cursor += len(rows)
        return StepResult({**trained.metrics, "lr": scale * config.lr})

    async def evaluate(self, step: int) -> Evaluation:
        assert self._held_out is not None
        metrics = self._measure(await self._predict(self._held_out))
        return Evaluation(
            metrics, -metrics["eval/loss"], basis(self._held_out, self._config.eval.rows, {})
        )

    async def state(self) -> dict[str, Any]:
        return {"cursor": self._cursor}

    async def calibration(self) -> dict[str, Any]:
        return {}

    async def reconfigure(self, config: SupervisedConfig, rewarders: object) -> None:
        self._config, lr = config, config.lr
        self._model.group.adjust(lambda model: model.set_rates(lr))

    def abandon(self) -> None:
        """Nothing outlasts a step."""

    def restore(self, step: int, state: Mapping[str, Any]) -> None:
        self._cursor = state.get("cursor", 0)

    @abstractmethod
    def _weighted(self, examples: Sequence[E]) -> tuple[Sequence[E], float]:
        """What to train on, and the weight of each loss term."""

    @abstractmethod
    def _measure(self, predictions: Sequence[P]) -> dict[str, float]: ...

    async def _predict(self, source: Examples[E]) -> list[P]:
        return await self._model.predict(source.fixed_sample(self._config.eval.rows))


class Sft(Supervised[Demonstration, Floats]):
    def __init__(
        self,
        config: SupervisedConfig,
        model: SupervisedClient[Demonstration, Floats],
        train: Examples[Demonstration],
        held_out: Examples[Demonstration] | None,
        timeline: Timeline,
        codec: SupervisedCodec,
    ) -> None:
        super().__init__(config, model, train, held_out, timeline)
        self._codec = codec

    def _weighted(self, examples: Sequence[Demonstration]) -> tuple[Sequence[Demonstration], float]:
        encoded = (self._codec.encode(e.row.prompt, e.response, e.row.tools) for e in examples)
        return examples, 1 / sum(len(each.reads) for each in encoded)

    def _measure(self, predictions: Sequence[Floats]) -> dict[str, float]:
        return {"eval/loss": -float(np.concatenate(predictions).mean())}


class RewardTraining(Supervised[Pair, tuple[float, float]]):
    _config: RmConfig

    def _weighted(self, examples: Sequence[Pair]) -> tuple[Sequence[Pair], float]:
        usual = self._config.margin
        pairs = [replace(p, margin=usual) if p.margin is None else p for p in examples]
        return pairs, 1 / len(pairs)

    def _measure(self, predictions: Sequence[tuple[float, float]]) -> dict[str, float]:
        chosen, rejected = np.array(predictions).T
        loss = float(np.logaddexp(0, rejected - chosen).mean())
        return {"eval/loss": loss, "eval/accuracy": float((chosen > rejected).mean())}

    async def calibration(self) -> dict[str, Any]:
        """Only differences of scores are trained, so their level has to be measured."""
        if not self._config.center:
            return {}
        return {"offset": float(np.mean(await self._predict(self._train)))}
