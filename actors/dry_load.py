"""What can be known about a model before its weights load."""

import math

from actors.bridge import Vocabulary
from actors.config import ModelConfig, TrainerConfig
from actors.hub.source import ModelSource
from actors.models.heads import SavedWeights


def parameter_count(source: ModelSource) -> int:
    """From the checkpoint's header if it is at hand, and else from an empty model."""
    if shapes := SavedWeights.read(source, dry=True).shapes:
        # Old checkpoints also hold each layer's causal mask, of shape [1, 1, context, context].
        masks = [s for s in shapes.values() if not s or (len(s) == 4 and s[:2] == (1, 1))]
        return sum(map(math.prod, shapes.values())) - sum(map(math.prod, masks))

    from transformers import AutoModel, AutoModelForCausalLM

    from actors.models.classes import empty_model

    generates = any(
        name.endswith(("CausalLM", "LMHeadModel")) for name in source.config.architectures or ()
    )
    model = empty_model(AutoModelForCausalLM if generates else AutoModel, source)
    return int(model.num_parameters())


def check_model(
    role: str, config: ModelConfig, vocabulary: Vocabulary | None = None, *, ranks: bool = False
) -> None:
    """Raise the InputError that loading would, by loading without weights.

    `role` is policy, reference, critic or rewards.NAME; or model, which `ranks` in `parley rm`.
    """
    from actors.models import loading

    if isinstance(config, TrainerConfig) and config.deepspeed:
        from actors.training.engine import check_settings

        check_settings(role, config)
    if role == "critic":
        loading.load_value_model(role, config, dry=True)
    elif ranks or role.startswith("reward"):
        label = getattr(config, "label", None)
        loading.load_score_model(role, config, label=label, new_head=ranks, dry=True)
    else:
        added = getattr(config, "add_tokens", [])
        size = (vocabulary or Vocabulary.load(role, config, added)).size
        loading.load_language_model(role, config, vocab_size=size, grow=bool(added), dry=True)
