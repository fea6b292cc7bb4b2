"""From a config to a finished run, or to one evaluation."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from actors import storage
from actors.bridge import SupervisedCodec
from actors.errors import InputError
from actors.storage.uri import is_uri
from orchestrator.algorithm import kl
from orchestrator.check import check
from orchestrator.check.evaluation import checkpoint_to_evaluate
from orchestrator.check.memory import plan_memory, with_settings
from orchestrator.check.preflight import Preflight
from orchestrator.checkpoint import mirror
from orchestrator.checkpoint.cursor import keep_rows_per_step
from orchestrator.checkpoint.export import require_empty
from orchestrator.checkpoint.store import Checkpoint, Checkpoints
from orchestrator.clients.supervised import reward_model_client, sft_client
from orchestrator.cluster.connect import connect, embeds
from orchestrator.cluster.fleet import Fleet
from orchestrator.cluster.group import Site
from orchestrator.cluster.in_process import InProcessCluster
from orchestrator.cluster.worker import Cluster
from orchestrator.config.loader import plain
from orchestrator.config.schema import (
    STAGES,
    JobConfig,
    RmConfig,
    SftConfig,
    TrainConfig,
    trained_role,
)
from orchestrator.plan.sizing import Sizes
from orchestrator.run import sizes, standalone
from orchestrator.run.recovery import Recovery
from orchestrator.run.runner import Runner
from orchestrator.run.settings import Settings
from orchestrator.run.signals import Signals
from orchestrator.stages.passing import what_passes
from orchestrator.stages.ppo import PPO
from orchestrator.stages.roles import Roles
from orchestrator.stages.stage import Stage
from orchestrator.stages.supervised import RewardTraining, Sft
from orchestrator.telemetry import eval_figures, terminal
from orchestrator.telemetry.folder import EXPORTED, RunFolder
from orchestrator.telemetry.journal import Journal


def launch(given: JobConfig) -> int | None:
    """Run, or resume, any stage. Returns the number of the signal that stopped it, if one did."""
    signals = Signals()
    signals.install()
    settings = Settings(given)
    preflight = check(config := settings.current)
    _refuse(preflight)
    with RunFolder.open(config.run.dir, config.store()) as folder:
        checkpoint = _resume_point(preflight, folder)
        if checkpoint and (way_on := _finished(preflight, folder, checkpoint)):
            if not (folder.path / trained_role(preflight.stage)).exists():
                mirror.download_model(folder, trained_role(preflight.stage))
            terminal.say(
                terminal.console(), f"This run finished at step {checkpoint.step}. {way_on}"
            )
            return None
        mirror.claim(folder)
        journal = Journal(folder, config)
        settings.announce(journal, checkpoint)
        with journal.opened():
            for warning in preflight.warnings:
                journal.warn(warning, warning)
            with _cluster(config, journal) as cluster:
                signals.install()
                retries = config.run.max_retries
                site = Site(cluster, journal, journal.timeline, journal.logs, folder.mark, retries)
                workers = sizes.recall(folder, config)
                fleet = Fleet(replace(site, warm_spares=config.run.warm_spares), workers)
                sized = with_settings(config, _planned(preflight, workers, cluster, journal))
                stage = _stage(sized, preflight, fleet, journal)
                recovery = Recovery(
                    stage, fleet, journal, preflight.provenance(), config.checkpoint
                )
                cluster.run(
                    Runner(settings, stage, fleet, journal, recovery, signals).run(checkpoint)
                )
            mirror.upload_records(folder)
    return signals.received


def launch_evaluation(given: TrainConfig, step: int | None, best: bool, to: Path | None) -> None:
    """It only reads the run's own files and takes no lock on them, so the run may be going on."""
    signals = Signals()
    signals.install()
    config = standalone.without_training(given)
    if to and is_uri(str(to)):
        raise InputError("--to: an evaluation is written to this machine. Give a path")
    if to:
        require_empty(to := to.expanduser())
    preflight = check(config)
    _refuse(preflight)
    checkpoint = checkpoint_to_evaluate(preflight, step, best)
    step = checkpoint.step if checkpoint else 0
    with RunFolder.open(str(to or standalone.new_folder(config, step))) as folder:
        journal = Journal(folder, replace(given, run=config.run))
        journal.step, mark = step, None if config.checkpoint.uri else folder.mark
        with journal.opened(takes_steps=False):
            journal.note(f"Evaluating {checkpoint.path if checkpoint else config.policy.model}")
            for warning in preflight.warnings:
                journal.warn(warning, warning)
            with _cluster(config, journal) as cluster:
                signals.install()
                workers, retries = sizes.recall(folder, config), config.run.max_retries
                site = Site(cluster, journal, journal.timeline, journal.logs, mark, retries)
                plan = _planned(preflight, workers, cluster, journal, trains=False)
                sized = with_settings(config, plan)
                fleet = standalone.FleetWithoutTrainer(site, workers, sized, checkpoint)
                roles = _roles(sized, preflight, fleet, journal)
                assert preflight.held_out is not None
                found = cluster.run(
                    standalone.evaluate_once(fleet, roles, preflight.held_out, sized, step)
                )
            journal.keep_evaluation(step, found.metrics, found.samples)
            eval_figures.show(terminal.console(), found.metrics, config.eval.group_by)
            if rule := what_passes(config):
                journal.note(rule)
            journal.note(
                f"The figures and all {len(found.samples):,} responses are in {folder.path}"
            )


@contextmanager
def _cluster(config: JobConfig, journal: Journal) -> Iterator[Cluster]:
    if config.run.in_process:
        yield InProcessCluster(config.roles())
        return
    metrics_port = config.run.metrics_port if "prometheus" in config.run.loggers else None
    with connect(config.run.address, terminal.last_words, metrics_port):
        # It imports Ray, which has to wait until `connect` has prepared its settings.
        from orchestrator.cluster.ray_cluster import RayCluster

        cluster = RayCluster(config.roles(), config.run.wait_for_nodes)
        if not embeds(config.run.address):
            cluster.warn_of_cpus(journal.warn)
        yield cluster


def _planned(
    preflight: Preflight,
    workers: Mapping[str, int],
    cluster: Cluster,
    journal: Journal,
    trains: bool = True,
) -> Mapping[str, Sizes]:
    """The sizes for this cluster. They are not stored, so a run that moves gets new ones."""
    if not preflight.has_shapes:
        return {}
    config = with_settings(preflight.config, {r: {"workers": n} for r, n in workers.items()})
    nodes, wants_gpus = cluster.nodes(), any(each.gpus for each in cluster.colocations)
    gpus = [node for node in nodes if node.free.get("GPU")]
    if wants_gpus and not (gpus and all(node.gpu_memory for node in gpus)):
        journal.note("The GPUs' size is not known, so there is no memory plan: sizes are fixed.")
        return {}
    # Nodes that are yet to start are taken to be like those that have.
    for copies in (0, 1, 3, 15, 63) if config.run.wait_for_nodes else (0,):
        offered = [*nodes, *(replace(n, id=f"{n.id}/{i}") for i in range(copies) for n in gpus)]
        with suppress(InputError):  # If there is no room, reserving it says so.
            plan, misfit = plan_memory(preflight, config, offered, bool(gpus))
            for role, chosen in plan.sizes.items():
                journal.note(f"{role} gets " + " ".join(f"{k}={n}" for k, n in chosen.items()))
            if misfit and trains:  # The plan counts gradients and the optimizer.
                journal.warn(misfit, f"this run may run out of memory.\n{misfit}")
            return plan.sizes
    return {}


def _stage(config: JobConfig, preflight: Preflight, fleet: Fleet, journal: Journal) -> Stage:
    train, held_out = preflight.train, preflight.held_out
    assert train is not None
    if isinstance(config, TrainConfig):
        assert isinstance(preflight.config, TrainConfig)  # Only the roles need the plan's sizes.
        roles = _roles(config, preflight, fleet, journal)
        return PPO(preflight.config, roles, train, held_out, journal)
    if isinstance(config, SftConfig):
        codec = SupervisedCodec(preflight.roles["model"].vocabulary, config)
        return Sft(config, sft_client(fleet, config), train, held_out, journal.timeline, codec)
    assert isinstance(config, RmConfig)
    return RewardTraining(
        config, reward_model_client(fleet, config), train, held_out, journal.timeline
    )


def _roles(config: TrainConfig, preflight: Preflight, fleet: Fleet, journal: Journal) -> Roles:
    fingerprint = preflight.roles["policy"].vocabulary.fingerprint
    budget, longest = preflight.max_prompt_tokens, preflight.longest_episode

    def warn_once(text: str) -> None:
        journal.warn(text, text)  # As for the preflight's, whose episode may have said the same.

    return Roles.of(config, fleet, fingerprint, budget, journal.show_warning, warn_once, longest)


def _resume_point(preflight: Preflight, folder: RunFolder) -> Checkpoint | None:
    mirror.require_same_run(folder)
    checkpoint = Checkpoints(folder.store).latest(
        lambda damage: preflight.warnings.append(f"{damage}. Trying the checkpoint before it."),
        blocks=False,
    )
    if checkpoint:
        preflight.compare(checkpoint.manifest)
        _refuse(preflight)
        mirror.download_records(folder, trained_role(preflight.stage))
        keep_rows_per_step(checkpoint, folder, plain(preflight.config))
        return checkpoint
    for key, place in {"run.dir": folder.path, folder.key: folder.store}.items():
        for model in filter(storage.exists, (place / trained_role(stage) for stage in STAGES)):
            raise InputError(
                f"{key}: {place} holds a finished run, but no checkpoint to go on from, "
                f"and starting over would overwrite it. Choose another folder, or remove {model}."
            )
    return None


def _finished(preflight: Preflight, folder: RunFolder, checkpoint: Checkpoint) -> str:
    """What it would take to go on. Empty if the run still has work to do."""
    config, model = preflight.config, folder.store / trained_role(preflight.stage)
    if not storage.exists(model) or folder.read(EXPORTED, None) != checkpoint.step:
        return ""
    limits = ["Raise run.steps to extend it." if checkpoint.step >= config.run.steps else None]
    if isinstance(config, TrainConfig):
        limits.append(kl.overspent(checkpoint.state.get("kl", 0.0), config.algorithm))
    return " ".join(filter(None, limits))


def _refuse(preflight: Preflight) -> None:
    if preflight.problems:
        raise InputError.listing(preflight.problems)
