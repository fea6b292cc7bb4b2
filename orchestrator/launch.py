"""From a config to a finished run."""

import asyncio

from actors.errors import InputError
from orchestrator import terminal
from orchestrator.algorithm import kl
from orchestrator.check import check
from orchestrator.check.findings import Findings
from orchestrator.cluster.connect import connect
from orchestrator.config.schema import (
    JobConfig,
    SftConfig,
    SupervisedConfig,
    TrainConfig,
    trained_role,
)
from orchestrator.run import sizes
from orchestrator.run.checkpoints import Checkpoint, Checkpoints
from orchestrator.run.folder import EXPORTED, RunFolder
from orchestrator.run.journal import Journal
from orchestrator.run.signals import Signals


def launch(config: JobConfig) -> int | None:
    """Run, or resume, any stage. Returns the number of the signal that stopped it, if one did."""
    signals = Signals()
    signals.install()
    findings = check(config)
    _refuse(findings)
    with RunFolder.open(config.run.dir) as folder:
        checkpoint = Checkpoints(folder.path).latest(
            lambda damage: findings.warnings.append(f"{damage}. Trying the checkpoint before it.")
        )
        if checkpoint:
            findings.compare(checkpoint.manifest)
            _refuse(findings)
            if way_on := _finished(findings, folder, checkpoint):
                done = f"This run finished at step {checkpoint.step}. {way_on}"
                terminal.say(terminal.console(), done)
                return None
        journal = Journal(folder, config)
        with journal.opened():
            for warning in findings.warnings:
                journal.warn(warning, warning)
            with connect(config.run.address):
                signals.install()
                asyncio.run(run(findings, journal, signals, checkpoint))
    return signals.received


async def run(
    findings: Findings, journal: Journal, signals: Signals, checkpoint: Checkpoint | None
) -> None:
    # These import Ray, which has to wait until `connect` has prepared its settings.
    from orchestrator import supervised
    from orchestrator.cluster.fleet import Fleet
    from orchestrator.loop import PPO
    from orchestrator.ppo.roles import cast
    from orchestrator.run.runner import Runner
    from orchestrator.run.stage import Stage

    config = findings.config
    stage: Stage
    workers = sizes.recall(journal.folder, config)
    if isinstance(config, TrainConfig):
        fleet = Fleet(cast(config, findings), workers, config.run, journal)
        stage = PPO(config, findings, fleet, journal)
    else:
        assert isinstance(config, SupervisedConfig)
        fleet = Fleet(supervised.cast(config), workers, config.run, journal)
        kind = supervised.Sft if isinstance(config, SftConfig) else supervised.RewardTraining
        stage = kind(config, findings, fleet, journal)
    try:
        await Runner(findings, stage, fleet, journal, signals).run(checkpoint)
        await fleet.close()
    finally:
        fleet.stop()


def _finished(findings: Findings, folder: RunFolder, checkpoint: Checkpoint) -> str:
    """What it would take to go on. Empty if the run still has work to do."""
    config, model = findings.config, folder.path / trained_role(findings.stage)
    if not model.exists() or folder.read(EXPORTED, None) != checkpoint.step:
        return ""
    limits = ["Raise run.steps to extend it." if checkpoint.step >= config.run.steps else None]
    if isinstance(config, TrainConfig):
        limits.append(kl.overspent(checkpoint.state.get("kl", 0.0), config.algorithm))
    return " ".join(filter(None, limits))


def _refuse(findings: Findings) -> None:
    if findings.problems:
        raise InputError.listing(findings.problems)
