"""From a config to a finished run."""

import asyncio

from actors.errors import InputError
from orchestrator.algorithm import kl
from orchestrator.check import check
from orchestrator.check.preflight import Preflight
from orchestrator.checkpoint.store import Checkpoint, Checkpoints
from orchestrator.cluster.connect import connect
from orchestrator.config.schema import (
    JobConfig,
    SftConfig,
    SupervisedConfig,
    TrainConfig,
    trained_role,
)
from orchestrator.run import sizes
from orchestrator.run.signals import Signals
from orchestrator.telemetry import terminal
from orchestrator.telemetry.folder import EXPORTED, RunFolder
from orchestrator.telemetry.journal import Journal


def launch(config: JobConfig) -> int | None:
    """Run, or resume, any stage. Returns the number of the signal that stopped it, if one did."""
    signals = Signals()
    signals.install()
    preflight = check(config)
    _refuse(preflight)
    with RunFolder.open(config.run.dir) as folder:
        checkpoint = Checkpoints(folder.path).latest(
            lambda damage: preflight.warnings.append(f"{damage}. Trying the checkpoint before it.")
        )
        if checkpoint:
            preflight.compare(checkpoint.manifest)
            _refuse(preflight)
            if way_on := _finished(preflight, folder, checkpoint):
                done = f"This run finished at step {checkpoint.step}. {way_on}"
                terminal.say(terminal.console(), done)
                return None
        journal = Journal(folder, config)
        with journal.opened():
            for warning in preflight.warnings:
                journal.warn(warning, warning)
            with connect(config.run.address):
                signals.install()
                asyncio.run(run(preflight, journal, signals, checkpoint))
    return signals.received


async def run(
    preflight: Preflight, journal: Journal, signals: Signals, checkpoint: Checkpoint | None
) -> None:
    # These import Ray, which has to wait until `connect` has prepared its settings.
    from orchestrator.cluster.fleet import Fleet
    from orchestrator.ppo.roles import cast
    from orchestrator.run.runner import Runner
    from orchestrator.stages import supervised
    from orchestrator.stages.ppo import PPO
    from orchestrator.stages.stage import Stage

    config = preflight.config
    stage: Stage
    workers = sizes.recall(journal.folder, config)
    if isinstance(config, TrainConfig):
        fleet = Fleet(cast(config, preflight), workers, config.run, journal)
        stage = PPO(config, preflight, fleet, journal)
    else:
        assert isinstance(config, SupervisedConfig)
        fleet = Fleet(supervised.cast(config), workers, config.run, journal)
        kind = supervised.Sft if isinstance(config, SftConfig) else supervised.RewardTraining
        stage = kind(config, preflight, fleet, journal)
    try:
        await Runner(preflight, stage, fleet, journal, signals).run(checkpoint)
        await fleet.close()
    finally:
        fleet.stop()


def _finished(preflight: Preflight, folder: RunFolder, checkpoint: Checkpoint) -> str:
    """What it would take to go on. Empty if the run still has work to do."""
    config, model = preflight.config, folder.path / trained_role(preflight.stage)
    if not model.exists() or folder.read(EXPORTED, None) != checkpoint.step:
        return ""
    limits = ["Raise run.steps to extend it." if checkpoint.step >= config.run.steps else None]
    if isinstance(config, TrainConfig):
        limits.append(kl.overspent(checkpoint.state.get("kl", 0.0), config.algorithm))
    return " ".join(filter(None, limits))


def _refuse(preflight: Preflight) -> None:
    if preflight.problems:
        raise InputError.listing(preflight.problems)
