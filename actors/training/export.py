"""From a trainer's files in a checkpoint to a folder that plain transformers loads."""

from dataclasses import dataclass

from actors.config import TrainerConfig
from actors.errors import InputError
from actors.hub.publishing import publishing
from actors.storage import Location


@dataclass(frozen=True)
class Export:
    role: str
    weights: Location
    config: TrainerConfig
    """Enough to build the model as it was before training."""
    add_tokens: list[str]
    scores: bool
    """A reward model, and not a language model."""
    offset: float | None
    merge: bool = True
    pad_token_id: int | None = None
    """The one that a reward model trained with."""


def export_checkpoint(export: Export, folder: Location) -> None:
    """Replaces `folder` only once the new one is whole."""
    from actors.bridge import Vocabulary
    from actors.models import export as writing
    from actors.models.loading import load_language_model, load_score_model
    from actors.models.modules import head_of
    from actors.training.shards import STANDARDIZER, WEIGHTS, Part

    role, config = export.role, export.config
    vocabulary = Vocabulary.load(role, config, add_tokens=export.add_tokens)
    model = (
        load_score_model(role, config, new_head=True, deferred=True)
        if export.scores
        else load_language_model(
            role, config, vocab_size=vocabulary.size, grow=bool(export.add_tokens), deferred=True
        )
    )
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    weights = Part(export.weights, WEIGHTS, model.current_name)
    if odd := weights.mismatches({name: p.shape for name, p in trained.items()}):
        raise InputError(f"{config.model} is not the model that this run trained: see {odd[0]}")
    weights.assign(trained)
    if statistics := Part(export.weights, STANDARDIZER):
        # A reward model's features are only scaled, so a plain linear layer can do the same.
        head_of(model.pretrained).get_parameter("weight").data.mul_(statistics["scale"])
    if export.pad_token_id is not None:
        writing.set_padding(model, vocabulary.tokenizer, export.pad_token_id)
    with publishing(folder) as to:
        writing.export(model, vocabulary.tokenizer, to, merge=export.merge, offset=export.offset)
