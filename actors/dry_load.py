"""What can be known about a model before its weights load."""

import math
from typing import Any

from actors.bridge import Vocabulary
from actors.config import ModelConfig, TrainerConfig
from actors.hub.source import ModelSource
from actors.models.heads import SavedWeights
from actors.types.shape import ModelShape

_STATE_SIZE = 128


def check_model(
    role: str, config: ModelConfig, vocabulary: Vocabulary | None = None, *, ranks: bool = False
) -> None:
    """Raise the InputError that loading would, by loading without weights."""
    require_weights(role, config)
    dry_load(role, config, vocabulary, ranks=ranks)


def require_weights(role: str, config: ModelConfig) -> None:
    """Refuse a folder that lacks them."""
    from actors.models import loading

    loading.require_weights(role, SavedWeights.read(ModelSource.resolve(role, config), dry=True))


def dry_load(
    role: str, config: ModelConfig, vocabulary: Vocabulary | None = None, *, ranks: bool = False
) -> Any:
    """The role's model on the meta device. Its config is enough for that.

    `role` is policy, reference, critic or rewards.NAME; or model, which `ranks` in `parley rm`.
    """
    if isinstance(config, TrainerConfig) and config.deepspeed:
        from actors.training.engine import check_settings

        check_settings(role, config)
    model = _load(role, config, vocabulary, ranks)
    if isinstance(config, TrainerConfig):
        model.require_split(role, config.sequence_parallel)
    return model


def _load(role: str, config: ModelConfig, vocabulary: Vocabulary | None, ranks: bool) -> Any:
    from actors.models import loading

    if role == "critic":
        return loading.load_value_model(role, config, dry=True)
    if ranks or role.startswith("reward"):
        label = getattr(config, "label", None)
        return loading.load_score_model(role, config, label=label, new_head=ranks, dry=True)
    added = getattr(config, "add_tokens", [])
    size = (vocabulary or Vocabulary.load(role, config, added)).size
    return loading.load_language_model(role, config, vocab_size=size, grow=bool(added), dry=True)


def shape_of(model: Any) -> ModelShape:
    """Of what `dry_load` gives."""
    from torch import nn

    from actors.models import attention
    from actors.models.probing import carried_state
    from actors.models.splitting import common_heads

    text, modules = model.source.config.get_text_config(), list(model.backbone.modules())
    tables = {each.weight for each in modules if isinstance(each, nn.Embedding)}
    inner = [each for each in model.backbone.parameters() if each not in tables]
    width = _setting(text, "hidden_size", default=max(each.shape[-1] for each in tables or inner))
    layers, heads = _setting(text, "num_hidden_layers"), _setting(text, "num_attention_heads")
    kv_heads = _setting(text, "num_key_value_heads", default=heads)
    head_width = _setting(text, "head_dim", default=width // heads)
    cached = 2 * kv_heads * head_width
    if latent := _setting(text, "kv_lora_rank", default=0):
        cached, kv_heads = latent + _setting(text, "qk_rope_head_dim", default=0), 1
    kinds = getattr(text, "layer_types", None) or ["full_attention"] * layers
    attending = sum("attention" in kind and "linear" not in kind for kind in kinds)
    recurs = carried_state(model.backbone) is not None

    experts = _setting(text, "num_local_experts", "num_experts", "n_routed_experts")
    chosen = _setting(text, "num_experts_per_tok", default=experts)
    matrices = [each for each in inner if each.ndim == 2]
    stacked = sum(each.numel() for each in inner if each.ndim == 3 and len(each) == experts)
    # torch's own norms are one kernel. Those of queries and keys are as wide as one head.
    norms = [
        weight.numel() if weight.numel() != head_width else (heads + kv_heads) * head_width // 2
        for each in modules
        if (weight := getattr(each, "weight", None)) is not None and weight.ndim == 1
        if not isinstance(each, nn.LayerNorm | nn.RMSNorm)
    ]
    sizes = [(each.numel(), each.requires_grad) for each in model.parameters()]
    return ModelShape(
        parameters=sum(size for size, _ in sizes),
        trained=sum(size for size, trains in sizes if trains),
        active=sum(each.numel() for each in matrices) + math.ceil(stacked * chosen / experts),
        largest=max(size for size, _ in sizes),
        adapter=sum(sum(each.shape) for each in matrices),
        layers=layers,
        width=width,
        heads=heads,
        normalized=sum(norms),
        cached=cached * attending,
        kv_heads=kv_heads,
        logits=len(model.token_head.weight) if hasattr(model, "token_head") else 0,
        # A state is up to twice as wide as the model. Some layers also attend.
        recurrent=2 * width * _STATE_SIZE * (layers - attending or layers) * recurs,
        packs=model.may_pack(),
        splits=1 if model.split_obstacle() else common_heads(model.backbone.config),
        eager=attention.is_eager(model.backbone),
        bits=_bits(model.source),
    )


def _setting(config: Any, *names: str, default: int = 1) -> int:
    """The first of these that is a count. Of one that differs between layers, the largest."""
    for name in names:
        if name in (getattr(config, "per_layer_attributes", None) or ()):
            return max(_setting(layer, name, default=default) for layer in config.per_layer_config)
        value = getattr(config, name, None)
        if isinstance(value := max(value) if value and isinstance(value, list) else value, int):
            return value or default
    return default


def _bits(source: ModelSource) -> int | None:
    if not source.quantization:
        return None
    stated = getattr(source.config, "quantization_config", None) or {}
    small = stated.get("load_in_4bit") or "fp4" in source.quantization
    return int(stated.get("bits") or (4 if small else 8))
