"""A step's arithmetic on single actions, which the policy's ranks do in chunks of whole groups.

Whatever depends on the whole step, such as whitening, is pooled from the chunks' moments.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, TypeVar

from actors.types.held import Held
from actors.types.sample import Sample
from actors.types.trajectory import Trajectory
from actors.types.transcript import Floats
from orchestrator.algorithm import advantages, teachers
from orchestrator.algorithm.advantages import Whitening
from orchestrator.algorithm.moments import Tally, pooled
from orchestrator.clients.chunks import chunks, compute
from orchestrator.cluster.trainers import TrainerGroup
from orchestrator.config.schema import TrainConfig
from orchestrator.stages import metrics

T = TypeVar("T")


class PerToken:
    def __init__(self, ranks: TrainerGroup[Any]) -> None:
        self._ranks = ranks

    async def with_advantages(
        self, batch: Sequence[Sample], kl_coef: float, config: TrainConfig
    ) -> list[Sample]:
        """The estimator's, whitened, plus the teachers' credit."""
        algorithm, step, whitening = config.algorithm, pooled([]), Whitening()
        own, whitens = algorithm.has_own_advantage, advantages.whitens(algorithm)
        held = [each.rewarded(with_scores=own) for each in batch]
        # A user's estimator sees the whole step.
        parts = [Held.all(held[part]) for part in ([slice(None)] if own else chunks(batch))]
        if whitens or config.teachers:
            step = pooled(await self._map(_survey, parts, kl_coef, config))
        if whitens:
            whitening = Whitening.of(step["estimates"], batch, algorithm)
        found = await self._map(_finish, parts, kl_coef, config, whitening, step)
        return [
            each._replace(trajectory=trajectory, credit=credit)
            for each, (trajectory, credit) in zip(batch, chain(*found), strict=True)
        ]

    async def tally(
        self,
        batch: Sequence[Sample],
        logprobs: Sequence[Held[Floats]],
        step: int,
        config: TrainConfig,
    ) -> Tally:
        """The figures of `metrics.tally`, with the trainer's log-probs before the update."""
        parts = [
            Held.all(each.trajectory for each in batch[part]).then(
                metrics.tally, Held.all(logprobs[part]), step, config
            )
            for part in chunks(batch)
        ]
        return pooled(await compute(self._ranks, parts))

    async def read(self, held: Sequence[Held[T]]) -> list[T]:
        """For small results of large values, which `fetch` would bring to the driver whole."""
        return (await compute(self._ranks, [Held.all(held)]))[0] if held else []

    async def _map(
        self, function: Callable[..., T], parts: Sequence[Held[Any]], *arguments: object
    ) -> list[T]:
        return await compute(self._ranks, [part.then(function, *arguments) for part in parts])


def _survey(batch: list[Trajectory], kl_coef: float, config: TrainConfig) -> Tally:
    """It keeps nothing, so `_finish` estimates again. That spares the store a copy of the step."""
    tally = dict(teachers.baselines(batch, config.teachers))
    if advantages.whitens(config.algorithm):
        tally["estimates"] = advantages.moments(batch, kl_coef, config.algorithm)
    return tally


def _finish(
    batch: list[Trajectory], kl_coef: float, config: TrainConfig, whitening: Whitening, step: Tally
) -> list[tuple[Held[Trajectory], float]]:
    """Whole copies, so that the updates need nothing from the engines' and the scorers' nodes."""
    batch = advantages.with_advantages(batch, kl_coef, config.algorithm, whitening)
    batch = teachers.with_credit(batch, config.teachers, step)
    return [(Held.of(t), 0.0 if t.credit is None else float(t.credit.mean())) for t in batch]
