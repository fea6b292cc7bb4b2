"""Stretching a model's RoPE over a longer context, in its config."""

from typing import Any

from actors.config import RopeScalingConfig
from actors.errors import InputError

KEYS = ("rope_parameters", "max_position_embeddings")
"""The settings of the text model that a scaling changes."""
_ORIGINAL = "original_max_position_embeddings"


def apply(role: str, config: Any, scaling: RopeScalingConfig | None) -> None:
    """It replaces a scaling of the same kind, so a model that was trained with it takes it too."""
    if scaling is None:
        return
    key, text = (
        "rope_scaling" if role == "model" else f"{role}.rope_scaling",
        config.get_text_config(),
    )
    own = getattr(text, "rope_parameters", None) or {}
    if not own:
        raise InputError(f"{key}: this model's config has no RoPE to scale. Remove it")
    if own.get("rope_type") not in ("default", scaling.rope_type):
        found = (
            f"{own['rope_type']} scaling" if "rope_type" in own else "a RoPE for each layer type"
        )
        raise InputError(
            f"{key}: this model has {found}, which {scaling.rope_type} would displace. Remove it, "
            "or change rope_parameters in the config.json of a copy"
        )
    original = (
        scaling.original_max_position_embeddings
        or own.get(_ORIGINAL)
        or round(text.max_position_embeddings / (own.get("factor") or 1))
    )
    text.rope_parameters = own | {"rope_type": scaling.rope_type, "factor": float(scaling.factor)}
    if scaling.rope_type == "yarn":
        text.rope_parameters[_ORIGINAL] = original
        if hasattr(text, _ORIGINAL):  # transformers would prefer this one, and vLLM the other.
            setattr(text, _ORIGINAL, original)
    text.max_position_embeddings = int(original * scaling.factor)


def settings_of(config: Any) -> dict[str, Any]:
    """For a reader of the base model's files, which may lack them. Empty if it is not scaled."""
    text = config.get_text_config()
    kind = (getattr(text, "rope_parameters", None) or {}).get("rope_type")
    return {key: getattr(text, key) for key in KEYS} if kind in ("yarn", "linear") else {}


def yarn_length(config: Any) -> int | None:
    """The positions that YaRN covers. None: the model has none."""
    own = settings_of(config).get("rope_parameters", {})
    return int(own[_ORIGINAL] * own["factor"]) if own.get(_ORIGINAL) and own.get("factor") else None
