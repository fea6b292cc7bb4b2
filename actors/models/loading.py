"""From a role's config to its model.

With a `FrozenConfig` the model comes back frozen and on its devices. With any other it is on the
CPU, and if `deferred`, its layers are still to be read. Dropout is off, even in training mode.
A `dry` run reads only headers and builds on the meta device, to raise what a real one would.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from actors.config import FrozenConfig, ModelConfig, TrainerConfig
from actors.errors import InputError
from actors.hub.source import ModelSource
from actors.models import lora
from actors.models.backbone import text_model
from actors.models.calibration import measure_head
from actors.models.heads import SavedHead, SavedWeights, label_index
from actors.models.logprobs import TokenHead
from actors.models.modules import Fp32Linear, HeadModel, LanguageModel, head_names, head_of
from actors.models.scoring import PooledScoreModel, ScoreModel
from actors.models.weights import read_model

__all__ = [
    "HeadModel",
    "LanguageModel",
    "load_language_model",
    "load_score_model",
    "load_value_model",
]


def load_language_model(
    role: str,
    config: ModelConfig,
    *,
    vocab_size: int,
    temperature: float = 1.0,
    seed: int = 0,
    grow: bool = False,
    dtype: torch.dtype | None = None,
    dry: bool = False,
    deferred: bool = False,
) -> LanguageModel:
    """A model over the first `vocab_size` ids; any rows beyond them get no probability.

    `grow` says that tokens were added: the embedding gets rows for them, and trains under LoRA too.
    """
    checkpoint = _causal_checkpoint(role, config, dry)
    rows = checkpoint.source.config.get_text_config().vocab_size
    if vocab_size > rows and not grow:
        raise InputError(
            f"{role}: the tokenizer has {vocab_size} tokens, but {config.model!r} has only {rows} "
            "embedding rows. Use the tokenizer that the model was trained with"
        )
    with _seeded(seed):
        pretrained, lacking = read_model(role, checkpoint, config, dtype, deferred=deferred)
        _refuse_random(role, checkpoint, lacking)
        if vocab_size > rows:
            _grow(pretrained, vocab_size)
        hidden_factor, squash = measure_head(role, pretrained)
        output_layer = pretrained.get_output_embeddings()
        embeddings = [*pretrained.get_input_embeddings().parameters(), *output_layer.parameters()]
        _freeze_towers(pretrained, output_layer)
        _prepare(role, pretrained, config, embeddings if grow else [])
    head = TokenHead(output_layer, vocab_size, squash)
    head.set_temperature(temperature)
    model = LanguageModel(pretrained, checkpoint.source, config, head, hidden_factor)
    return model.train(not isinstance(config, FrozenConfig))


def load_value_model(
    role: str,
    config: ModelConfig,
    *,
    seed: int = 0,
    dtype: torch.dtype | None = None,
    dry: bool = False,
    deferred: bool = False,
) -> HeadModel:
    """A critic: a causal reward model as it is, or a language model under a new head."""
    checkpoint = _causal_checkpoint(role, config, dry)
    saved = checkpoint.head(role)
    if saved is None and checkpoint.head_keys:
        if checkpoint.source.own_scorer:
            raise InputError(
                f"{role}: the head of {config.model!r} is not one linear layer, so it cannot be "
                "read at each token. Use another model"
            )
        raise InputError(checkpoint.no_head(role))
    if saved and saved.outputs != 1:
        saved = None
    with _seeded(seed):
        pretrained, lacking = read_model(role, checkpoint, config, dtype, 1, deferred)
        lacking -= _set_linear_head(role, pretrained, saved)
        _refuse_random(role, checkpoint, lacking)
        _freeze_towers(pretrained, head_of(pretrained))
        _prepare(role, pretrained, config, list(head_of(pretrained).parameters()))
    model = HeadModel(pretrained, checkpoint.source, config)
    model.new_head = saved is None
    return model.train(not isinstance(config, FrozenConfig))


def load_score_model(
    role: str,
    config: ModelConfig,
    *,
    label: str | None = None,
    new_head: bool = False,
    seed: int = 0,
    dtype: torch.dtype | None = None,
    dry: bool = False,
    deferred: bool = False,
) -> HeadModel:
    """A reward model. With `new_head`, a model that has no one-output head is given one."""
    source = ModelSource.resolve(role, config)
    checkpoint = _checkpoint(role, source, dry)
    outputs = checkpoint.outputs(role)
    if dry and not checkpoint.complete and not (outputs and checkpoint.labelled):
        outputs, label = 1, None  # Without headers, nothing is known against the head.
    fresh = new_head and outputs != 1
    if fresh:
        outputs = 1
    elif outputs is None:
        raise InputError(checkpoint.no_head(role))
    index = label_index(role, source.config, outputs, label)
    saved = None if fresh else checkpoint.head(role)
    own_code = source.runs_own(source.own_scorer or "AutoModelForSequenceClassification")
    pooled = own_code or not source.causal

    with _seeded(seed):
        pretrained, lacking = read_model(role, checkpoint, config, dtype, outputs, deferred)
        if not pooled:
            # Pairwise training cannot see a bias, and transformers' classifiers could not load one.
            lacking -= _set_linear_head(role, pretrained, saved, keep_bias=not new_head)
            _freeze_towers(pretrained, head_of(pretrained))
        elif not own_code:
            _end_in_fp32(head_of(pretrained), outputs)
        # A masked language model's checkpoint also lacks the pooler that its classifier reads.
        names = head_names(pretrained)
        head = {
            name: parameter
            for name, parameter in pretrained.named_parameters()
            if name.partition(".")[0] in names or (name in lacking and ".pooler." in name)
        }
        _refuse_random(role, checkpoint, lacking - head.keys() if fresh else lacking)
        _prepare(role, pretrained, config, list(head.values()))
    model = (PooledScoreModel if pooled else ScoreModel)(pretrained, source, config)
    model.new_head, model.outputs, model.label = fresh, outputs, index
    model.skips_pad_id = new_head or bool(saved and saved.key.endswith("score.weight"))
    return model.train(not isinstance(config, FrozenConfig))


def _causal_checkpoint(role: str, config: ModelConfig, dry: bool) -> SavedWeights:
    source = ModelSource.resolve(role, config)
    if not source.causal:
        raise InputError(
            f"{role}: {config.model!r} is not a causal model, so each position would see the "
            "tokens after it. Use a decoder-only model"
        )
    return _checkpoint(role, source, dry)


def _checkpoint(role: str, source: ModelSource, dry: bool) -> SavedWeights:
    checkpoint = SavedWeights.read(source, dry=dry)
    if not dry:
        require_weights(role, checkpoint)
    return checkpoint


def require_weights(role: str, checkpoint: SavedWeights) -> None:
    source = checkpoint.source
    if not checkpoint.complete and Path(source.base).is_dir():
        raise InputError(
            f"{role}: the folder {source.base!r} has no model.safetensors or pytorch_model.bin, "
            "or lacks one of their shards. Fetch or save the model again"
        )


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """New weights depend on the seed alone, so that every rank makes the same ones."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def _refuse_random(role: str, checkpoint: SavedWeights, lacking: set[str]) -> None:
    if lacking:
        raise InputError(
            f"{role}: {checkpoint.source.base!r} has no weights of the right shape for "
            f"{', '.join(sorted(lacking)[:6])}, so they would be random. Keys found: "
            f"{checkpoint.summary}. Give a checkpoint that was saved for this role"
        )


@torch.no_grad()
def _grow(pretrained: Any, size: int) -> None:
    """New rows start near the mean of the old, so that the new tokens take little probability."""
    old = pretrained.get_input_embeddings().num_embeddings
    pretrained.resize_token_embeddings(size, mean_resizing=False)
    for layer in (pretrained.get_input_embeddings(), pretrained.get_output_embeddings()):
        for tensor in layer.parameters():
            noise = torch.randn_like(tensor[old:]) * tensor[:old].std(0) / 10
            tensor[old:] = tensor[:old].mean(0) + noise


def _set_linear_head(
    role: str, pretrained: Any, saved: SavedHead | None, keep_bias: bool = True
) -> set[str]:
    """Fill a decoder's head from `saved`, or with small new weights. Returns the keys filled."""
    head = head_of(pretrained)
    layer = getattr(head, "original_module", head)  # peft wraps the head of an unmerged adapter.
    if not isinstance(layer, nn.Linear):
        raise InputError(
            f"{role}: the head of {type(pretrained).__name__} is not one linear layer, so it "
            "cannot be read at each token. Use another model"
        )
    width = layer.in_features
    if saved and saved.width != width:
        raise InputError(
            f"{role}: the head {saved.key} reads {saved.width} numbers, but the hidden states "
            f"have {width}. Train the head again, on hidden states; `parley rm` does that"
        )
    (name,) = head_names(pretrained)
    if layer.weight.is_meta:
        return {f"{name}.weight", f"{name}.bias"}
    weight, bias = saved.tensors() if saved else (torch.randn(1, width) / (width + 1), None)
    dtype = pretrained.get_input_embeddings().weight.dtype
    state = {"weight": weight}
    if bias is not None and keep_bias:
        state["bias"] = bias.flatten()
    filled = Fp32Linear(width, len(weight), "bias" in state, layer.weight.device, dtype)
    filled.load_state_dict(state)
    setattr(pretrained, name, filled)
    return {f"{name}.weight", f"{name}.bias"}


def _end_in_fp32(head: nn.Module, outputs: int) -> None:
    """For an encoder's head, whose last layer gives the scores."""
    *_, last = head.modules()
    if type(last) is nn.Linear and last.out_features == outputs:
        last.__class__ = Fp32Linear


def _freeze_towers(pretrained: Any, head: nn.Module) -> None:
    """Text never reaches a wrapper's other towers, so they need no gradient and must not decay."""
    used = {*text_model(pretrained).parameters(), *head.parameters()}
    for parameter in pretrained.parameters():
        if parameter not in used:
            parameter.requires_grad_(False)


def _prepare(role: str, pretrained: Any, config: ModelConfig, whole: list[nn.Parameter]) -> None:
    """Set what trains and how. `whole` are the parameters that train even under LoRA."""
    if isinstance(config, FrozenConfig):
        pretrained.requires_grad_(False)
    if not isinstance(config, TrainerConfig):
        return
    if config.lora:
        lora.attach(role, pretrained, config.lora, whole)
    if config.gradient_checkpointing:
        backbone = text_model(pretrained)
        if not backbone.supports_gradient_checkpointing:
            raise InputError(
                f"{role}.gradient_checkpointing: {type(pretrained).__name__} does not support it. "
                "Set it to false, and lower micro_batch_tokens to save memory"
            )
        backbone.gradient_checkpointing_enable({"use_reentrant": False})
