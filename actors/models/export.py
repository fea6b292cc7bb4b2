"""Writing a model as a folder that plain transformers, or plain peft, loads."""

import copy
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from actors.errors import InputError
from actors.hub import files, rope_scaling
from actors.hub.source import ADAPTER_SETTINGS
from actors.models import lora, naming, tuning
from actors.models.deferred import value_of
from actors.models.modules import OFFSET_KEY, HeadModel, RoleModel, head_names
from actors.models.weight_files import write_weights

_PROCESSOR_FILES = (
    *("processor_config.json", "preprocessor_config.json"),
    *("video_preprocessor_config.json", "audio_tokenizer_config.json"),
)


@torch.no_grad()
def export(
    model: RoleModel,
    tokenizer: Any,
    folder: Path,
    *,
    merge: bool = True,
    offset: float | None = None,
) -> None:
    """Write an unsharded model and its tokenizer. The model stays as it is.

    Without `merge`, only the adapter and whatever else trained. `offset` centres a reward model.
    """
    changes = {} if offset is None else {OFFSET_KEY: float(offset)}
    (_write_whole if merge else _write_adapter)(model, folder, changes)
    tokenizer.save_pretrained(folder)
    # Copied, because loading a processor takes image and audio libraries.
    for name in _PROCESSOR_FILES:
        if path := files.find(model.source.base, name, model.source.revision):
            shutil.copyfile(path, folder / name)


def set_padding(model: RoleModel, tokenizer: Any, pad_id: int) -> None:
    """Make the tokenizer pad as the model expects. Padding on the left would shift positions."""
    model.pretrained.config.get_text_config().pad_token_id = pad_id
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(pad_id)
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"


def _write_whole(model: RoleModel, folder: Path, changes: dict[str, Any]) -> None:
    pretrained = model.pretrained
    tensors = pretrained.state_dict(keep_vars=True)
    for tied, source in pretrained.all_tied_weights_keys.items():
        if tied in tensors and tensors[tied] is tensors.get(source):
            del tensors[tied]
    tensors = {n.replace(".base_layer.", "."): t for n, t in tensors.items() if ".lora_" not in n}
    # transformers goes by shape, and would misread square experts in their published form.
    if not any(t.ndim == 3 and t.shape[1] == t.shape[2] for t in tensors.values()):
        naming.transpose_as_published(pretrained)
    _mend_generation_config(pretrained)
    pretrained.save_pretrained(folder, state_dict={})  # Its configs, and any code of its own.
    (folder / "model.safetensors").unlink(missing_ok=True)
    shapes = ((name, torch.empty_like(tensor, device="meta")) for name, tensor in tensors.items())
    outline = dict(naming.as_saved_by(pretrained, shapes))
    write_weights(folder, outline, naming.as_saved_by(pretrained, _merged(pretrained, tensors)))
    config = copy.deepcopy(pretrained.config)
    tuning.restore_config(config, model.source.config)
    config.update(changes)
    config.save_pretrained(folder)


def _merged(pretrained: Any, tensors: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Their numbers, one tensor at a time, each with its adapter added."""
    adapted = {f"{name}.weight": layer for name, layer in lora.layers(pretrained).items()}
    for name, tensor in tensors.items():
        value = value_of(tensor)
        if layer := adapted.get(name):
            change = layer.get_delta_weight(layer.active_adapters[0])
            value = (value.float() + change.float()).to(value.dtype)
        yield name, value


def _write_adapter(model: RoleModel, folder: Path, changes: dict[str, Any]) -> None:
    pretrained, source = model.pretrained, model.source
    if not lora.layers(pretrained):
        raise InputError("This model trained without LoRA, so it has no adapter. Export it whole")
    if source.adapter:
        raise InputError(
            f"This adapter trained on top of the adapter {source.adapter!r}, so it does not fit "
            "any saved base model. Export it merged"
        )
    ((adapter_name, settings),) = copy.deepcopy(pretrained.peft_config).items()
    trained = {
        name.replace(f".{adapter_name}.", "."): value_of(parameter)
        for name, parameter in pretrained.named_parameters()
        if parameter.requires_grad
    }
    settings.base_model_name_or_path = source.portable_base
    settings.revision = source.revision
    settings.inference_mode, settings.task_type = True, "CAUSAL_LM"
    if isinstance(model, HeadModel):
        settings.task_type = "SEQ_CLS"
        settings.modules_to_save = head_names(pretrained)
        pad_id = getattr(pretrained.config.get_text_config(), "pad_token_id", None)
        changes = {"num_labels": pretrained.config.num_labels, "pad_token_id": pad_id} | changes
    settings.save_pretrained(folder)
    tensors = {f"base_model.model.{name}": tensor.contiguous() for name, tensor in trained.items()}
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    changes = {"vocab_size": pretrained.config.get_text_config().vocab_size} | changes
    changes |= rope_scaling.settings_of(source.config)
    (folder / ADAPTER_SETTINGS).write_text(json.dumps(changes, indent=2) + "\n")
    if not isinstance(model, HeadModel) and pretrained.can_generate():
        _mend_generation_config(pretrained)
        pretrained.generation_config.save_pretrained(folder)


def _mend_generation_config(pretrained: Any) -> None:
    """transformers loads a temperature without `do_sample`, but refuses to save one."""
    if pretrained.can_generate():
        try:
            pretrained.generation_config.validate(strict=True)
        except ValueError:
            pretrained.generation_config.do_sample = True
