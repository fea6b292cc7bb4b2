"""What can be known about a model before its weights load."""

import copy
import math

from actors.errors import InputError
from actors.models import files
from actors.models.heads import SavedWeights, label_index
from actors.models.source import ModelSource


def parameter_count(source: ModelSource) -> int:
    """From the checkpoint's header if it is at hand, and else from an empty model."""
    if shapes := files.read_shapes(files.weight_files(source.base, download=False)):
        # Old checkpoints also hold each layer's causal mask, of shape [1, 1, context, context].
        masks = [s for s in shapes.values() if not s or (len(s) == 4 and s[:2] == (1, 1))]
        return sum(map(math.prod, shapes.values())) - sum(map(math.prod, masks))

    import torch
    from transformers import AutoModel, AutoModelForCausalLM

    config = copy.deepcopy(source.config)
    generates = any(
        name.endswith(("CausalLM", "LMHeadModel")) for name in config.architectures or ()
    )
    with torch.device("meta"):
        model = (AutoModelForCausalLM if generates else AutoModel).from_config(
            config, trust_remote_code=source.trust_remote_code
        )
    return int(model.num_parameters())


def head_problem(role: str, source: ModelSource, label: str | None) -> str | None:
    """Why the model cannot be a reward model with this label, if headers and configs can tell."""
    try:
        checkpoint = SavedWeights.read(source, download=False)
        outputs = checkpoint.outputs(role)
        if outputs is None:
            return checkpoint.no_head(role) if checkpoint.complete else None
        # Two unnamed labels are only the config's default: the head may well have one output.
        if checkpoint.complete or list(source.config.id2label.values()) != ["LABEL_0", "LABEL_1"]:
            label_index(role, source.config, outputs, label)
    except InputError as error:
        return str(error)
    return None
