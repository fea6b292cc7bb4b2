"""A step's arithmetic on single actions, which the policy's ranks do in chunks of whole groups.

Whatever depends on the whole step, such as whitening, is pooled from the chunks' moments.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any, TypeVar

from actors.types.held import Held, Here, read
from actors.types.sample import Sample
from actors.types.trajectory import Trajectory
from actors.types.transcript import Floats
from orchestrator.algorithm import advantages, teachers
from orchestrator.algorithm.advantages import Whitening
from orchestrator.algorithm.moments import Tally, pooled
from orchestrator.clients.chunks import chunks, spread
from orchestrator.cluster.trainers import TrainerGroup
from orchestrator.config.schema import TrainConfig
from orchestrator.stages import metrics

A = TypeVar("A")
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
        parts = [slice(None)] if own else chunks(batch)  # A user's estimator sees the whole step.
        if whitens or config.teachers:
            step = pooled(await self._map(partial(_survey, kl_coef, config), held, parts))
        if whitens:
            whitening = Whitening.of(step["estimates"], batch, algorithm)
        found = await self._map(partial(_finish, kl_coef, config, whitening, step), held, parts)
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
        pairs = [s.trajectory.then(_pair, own) for s, own in zip(batch, logprobs, strict=True)]
        tally = partial(metrics.tally, step=step, config=config)
        return pooled(await self._map(tally, pairs, chunks(batch)))

    async def _map(
        self, function: Callable[[list[A]], T], held: Sequence[Held[A]], parts: Sequence[slice]
    ) -> list[T]:
        shares = [held[part] for part in parts]
        return await spread(self._ranks, lambda share: function(read(share)), shares)


def _survey(kl_coef: float, config: TrainConfig, batch: list[Trajectory]) -> Tally:
    """It keeps nothing, so `_finish` estimates again. That spares the store a copy of the step."""
    tally = dict(teachers.baselines(batch, config.teachers))
    if advantages.whitens(config.algorithm):
        tally["estimates"] = advantages.moments(batch, kl_coef, config.algorithm)
    return tally


def _finish(
    kl_coef: float, config: TrainConfig, whitening: Whitening, step: Tally, batch: list[Trajectory]
) -> list[tuple[Held[Trajectory], float]]:
    """Whole copies, so that the updates need nothing from the engines' and the scorers' nodes."""
    batch = advantages.with_advantages(batch, kl_coef, config.algorithm, whitening)
    batch = teachers.with_credit(batch, config.teachers, step)
    return [(Here(t), 0.0 if t.credit is None else float(t.credit.mean())) for t in batch]


def _pair(trajectory: Trajectory, logprobs: Floats) -> tuple[Trajectory, Floats]:
    return trajectory, logprobs
