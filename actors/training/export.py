"""From a trainer's files in a checkpoint to a folder that plain transformers loads."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from actors.config import TrainerConfig
from actors.errors import InputError


@dataclass(frozen=True)
class Export:
    role: str
    weights: Path
    config: TrainerConfig
    """Enough to build the model as it was before training."""
    add_tokens: list[str]
    scores: bool
    """A reward model, and not a language model."""
    offset: float | None
    merge: bool = True
    pad_token_id: int | None = None
    """The one that a reward model trained with."""


def export_checkpoint(export: Export, folder: Path) -> None:
    """Replaces `folder` only once the new one is whole."""
    from actors.bridge import Vocabulary
    from actors.models import export as writing
    from actors.models.loading import load_language_model, load_score_model
    from actors.models.modules import head_of
    from actors.training.shards import STANDARDIZER, Part

    role, config = export.role, export.config
    vocabulary = Vocabulary.load(role, config, add_tokens=export.add_tokens)
    model = (
        load_score_model(role, config, new_head=True)
        if export.scores
        else load_language_model(
            role, config, vocab_size=vocabulary.size, grow=bool(export.add_tokens)
        )
    )
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    weights = Part(export.weights, "weights", model.current_name)
    if odd := weights.mismatches({name: p.shape for name, p in trained.items()}):
        raise InputError(f"{config.model} is not the model that this run trained: see {odd[0]}")
    for name, parameter in trained.items():
        parameter.data.copy_(weights[name])
    if statistics := Part(export.weights, STANDARDIZER):
        # A reward model's features are only scaled, so a plain linear layer can do the same.
        head_of(model.pretrained).get_parameter("weight").data.mul_(statistics["scale"])
    if export.pad_token_id is not None:
        writing.set_padding(model, vocabulary.tokenizer, export.pad_token_id)
    partial = folder.absolute().with_name(f".{folder.absolute().name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    writing.export(model, vocabulary.tokenizer, partial, merge=export.merge, offset=export.offset)
    shutil.rmtree(folder, ignore_errors=True)
    partial.rename(folder)
