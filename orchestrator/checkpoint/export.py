"""Choosing a checkpoint to turn into a plain Hugging Face folder."""

import logging
from dataclasses import replace
from pathlib import Path

from actors.config import LoraConfig, RopeScalingConfig, TrainerConfig
from actors.errors import InputError
from actors.hub.publishing import contents
from actors.hub.source import ModelSource
from actors.storage import Location, locate
from actors.training.export import Export, export_checkpoint
from orchestrator.checkpoint.best import Best
from orchestrator.checkpoint.identity import LOCAL, model_identity
from orchestrator.checkpoint.mirror import store_of
from orchestrator.checkpoint.store import Checkpoint, Checkpoints
from orchestrator.config.schema import trained_role
from orchestrator.telemetry import terminal


def describe_export(checkpoint: Checkpoint) -> Export:
    manifest = checkpoint.manifest
    model = dict(manifest["model"])
    role = trained_role(manifest["stage"])
    add_tokens, lora = model.pop("add_tokens"), model.pop("lora")
    if model.get("rope_scaling"):
        model["rope_scaling"] = RopeScalingConfig(**model["rope_scaling"])
    dtype = manifest["trainers"][role]["dtype"]
    config = TrainerConfig(**model, lora=lora and LoraConfig(**lora), dtype=dtype)
    return Export(
        role=role,
        weights=checkpoint.path / role,
        config=config,
        add_tokens=add_tokens,
        scores=manifest["stage"] == "rm",
        offset=checkpoint.state.get("offset"),
        pad_token_id=manifest["trainers"][role].get("pad_token_id"),
    )


def export_run(
    run: str, destination: str, step: int | None, best: bool, adapter: bool, base: str | None
) -> int:
    """Returns the step that was exported."""
    require_empty(to := locate("--to", destination))
    logging.getLogger("DeepSpeed").disabled = True  # It is imported, but does nothing here.
    checkpoint = choose_checkpoint(Checkpoints(store_of(run)), step, best)
    export = replace(describe_export(checkpoint), merge=not adapter)
    if base and base != export.config.model:
        export.config.model, export.config.revision = base, None
    _require_initial_model(export, checkpoint)
    export_checkpoint(export, to)
    return checkpoint.step


def require_empty(to: Location) -> None:
    if contents(to) or (isinstance(to, Path) and to.is_file()):
        raise InputError(f"--to: {to} is not an empty folder. Choose another, or remove it.")


def _require_initial_model(export: Export, checkpoint: Checkpoint) -> None:
    """Adapters on any other weights would be nonsense, and no shape would show it."""
    key = "policy.model" if export.role == "policy" else "model"
    before = checkpoint.manifest["identity"][key]
    now = model_identity(ModelSource.resolve(export.role, export.config))
    # A folder cannot be compared with a hub name, and may well be a copy of that model.
    comparable = before.startswith(LOCAL) == now.startswith(LOCAL)
    if export.config.lora and comparable and now != before:
        raise InputError(
            f"the run trained adapters on {before}, and {export.config.model} is {now}. "
            "Give the initial model with --base."
        )


def choose_checkpoint(checkpoints: Checkpoints, step: int | None, best: bool) -> Checkpoint:
    """In a bucket, only the weights are worth their download, and their reader verifies them."""
    blocks = isinstance(checkpoints.path, Path)
    if step is None:
        errors = terminal.console(stderr=True)
        latest = checkpoints.latest(lambda e: terminal.say(errors, f"warning: {e}"), blocks=blocks)
        if latest is None:
            raise InputError(f"{checkpoints.path} holds no checkpoint. Is this a run folder?")
        if not best:
            return latest
        found = latest.manifest["best"] and Best.from_json(latest.manifest["best"])
        if not found or found.step is None:
            raise InputError(
                "--best: no step of this run was evaluated. See data.eval and eval.every."
            )
        if found.caveat:
            terminal.say(errors, f"warning: {found.caveat}")
        step = found.step
    elif best:
        raise InputError("--best and --step each choose a checkpoint. Give one of them.")
    if step not in checkpoints.steps():
        have = ", ".join(map(str, checkpoints.steps())) or "none"
        raise InputError(f"there is no checkpoint of step {step}. {checkpoints.path} has: {have}")
    return Checkpoint.open(checkpoints.folder(step), blocks)
