"""An evaluation outside any run: the roles that sample and score, and none that trains."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from actors.config import PolicyConfig, WorkersConfig
from actors.errors import DataLost, InputError
from actors.rendezvous import World
from actors.types.transcript import Row
from orchestrator.checkpoint.best import Evaluation
from orchestrator.checkpoint.store import Checkpoint
from orchestrator.cluster.fleet import Fleet
from orchestrator.cluster.group import Build, Site
from orchestrator.cluster.trainers import TrainerGroup
from orchestrator.config.schema import TrainConfig
from orchestrator.data import Examples
from orchestrator.stages.evaluation import evaluate
from orchestrator.stages.roles import Roles

if TYPE_CHECKING:
    from actors.roles.frozen_policy import FrozenPolicy


def without_training(config: TrainConfig) -> TrainConfig:
    """No training rows, no critic and no loggers."""
    if config.data.eval is None:
        raise InputError(
            "data.eval: there are no rows to evaluate on. Add it, or pass data.eval=..."
        )
    policy, reference = config.policy, config.reference
    if reference.share_policy:
        # A frozen policy computes nothing, so the reference loads its own model, in that place.
        policy = replace(policy, group=policy.group or "policy and reference")
        place = {each.name: getattr(policy, each.name) for each in fields(WorkersConfig)}
        reference = replace(
            reference, share_policy=False, quantize="none", dtype=policy.dtype, **place
        )
    return replace(
        config,
        run=replace(config.run, loggers=[]),
        data=replace(config.data, train=None),
        policy=policy,
        reference=reference,
        algorithm=replace(
            config.algorithm, advantage="reinforce++", use_critic=False, max_staleness=0
        ),
    )


def new_folder(config: TrainConfig, step: int) -> Path:
    """No evaluation replaces another, which may have had other rows or settings."""
    parent, number = Path(config.run.dir).expanduser() / "evaluations", 0
    try:
        parent.mkdir(parents=True, exist_ok=True)
        while True:
            number += 1
            with suppress(FileExistsError):
                (folder := parent / f"step-{step:06}-{number}").mkdir()
                return folder
    except OSError as error:
        raise InputError(
            f"run.dir: cannot write to {parent}: {error.strerror}. Name another folder with --to."
        ) from None


class FleetWithoutTrainer(Fleet):
    """In the place of the policy's trainers it has one worker, which only holds the weights."""

    def __init__(
        self,
        site: Site,
        sizes: Mapping[str, int],
        config: TrainConfig,
        checkpoint: Checkpoint | None,
    ) -> None:
        super().__init__(site, {**sizes, "policy": 1})
        self._rollout = config.rollout
        self._trained = checkpoint.path / "policy" if checkpoint else None

    def add_trainer(
        self, name: str, config: WorkersConfig, build: Build[Any], imports: Sequence[str] = ()
    ) -> TrainerGroup[Any]:
        rollout, trained = self._rollout, self._trained

        def frozen(config: PolicyConfig, _: World) -> "FrozenPolicy":
            from actors.roles.frozen_policy import FrozenPolicy

            return FrozenPolicy(config, rollout, trained)

        return super().add_trainer(name, config, frozen, ["actors.roles.frozen_policy"])


async def evaluate_once(
    fleet: Fleet, roles: Roles, held_out: Examples[Row], config: TrainConfig, step: int
) -> Evaluation:
    async def attempt() -> Evaluation:
        roles.pipeline.clear()
        await roles.pipeline.rollout.update_weights(version=step)
        return await evaluate(roles.pipeline, held_out, config)

    try:
        await fleet.start()
        for _ in range(fleet.max_retries):
            with suppress(DataLost):
                return await attempt()
        return await attempt()
    finally:
        roles.pipeline.clear()
        await fleet.close()
        fleet.stop()
