"""Where a role's model comes from, found from configs alone."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from actors.config import TextConfig
from actors.errors import InputError
from actors.models import files

ADAPTER_SETTINGS = "parley_config.json"
"""In an adapter folder: the settings in which the adapted model differs from its base."""

_LLAMA_CPP_MAGIC = {b"GGUF": "GGUF"} | dict.fromkeys((b"lmgg", b"fmgg", b"tjgg", b"algg"), "GGML")
_VOCABULARY_MATRIX = re.compile(
    r"(embed_(tokens|in|out)|word_embeddings|tok_embeddings|wte|lm_head)(\.base_layer)?\.weight$"
)


@dataclass(frozen=True)
class ModelSource:
    """A model's files and its Hugging Face config."""

    base: str
    """Folder or hub name of the weights."""
    adapter: str | None
    """Folder or hub name of a LoRA adapter to merge onto them."""
    tokenizer: str
    """Folder or hub name of the tokenizer."""
    config: Any
    """With the vocabulary size that the adapter needs."""
    causal: bool
    """Whether a position sees only the positions before it."""
    trust_remote_code: bool = False

    @property
    def remote_code(self) -> bool:
        """Whether the model runs on code that came with it."""
        return self.trust_remote_code and bool(getattr(self.config, "auto_map", None))

    @classmethod
    def resolve(cls, role: str, config: TextConfig) -> Self:
        location, trusted = config.model, config.trust_remote_code
        if location.startswith("~"):
            location = str(Path(location).expanduser())
        description = files.find(location, "adapter_config.json")
        if description is None:
            settings = _read_config(role, location, trusted)
            return cls(location, None, location, settings, _is_causal(settings), trusted)

        base = files.read_json(description).get("base_model_name_or_path")
        if not base:
            raise InputError(
                f"{role}: the adapter {location!r} does not name its base model. "
                "Set base_model_name_or_path in its adapter_config.json"
            )
        settings = _read_config(f"{role} (base of the adapter {location!r})", base, trusted)
        _apply_adapter(role, location, settings)
        own_tokenizer = any(
            files.find(location, name) for name in ("tokenizer.json", "tokenizer_config.json")
        )
        tokenizer = location if own_tokenizer else base
        return cls(base, location, tokenizer, settings, _is_causal(settings), trusted)


def _read_config(role: str, location: str, trusted: bool) -> Any:
    path = files.find(location, "config.json")
    if path is None:
        raise InputError(f"{role}: {_why_no_config(location)}")
    from transformers import CONFIG_MAPPING, AutoConfig

    raw = files.read_json(path)
    if raw.get("auto_map") and raw.get("model_type") not in CONFIG_MAPPING and not trusted:
        raise InputError(
            f"{role}: {location!r} needs Python code of its own. "
            "Read that code, then set trust_remote_code=true for this role"
        )
    try:
        return AutoConfig.from_pretrained(location, trust_remote_code=trusted)
    except (OSError, ValueError) as error:
        raise InputError(f"{role}: cannot read the config of {location!r}: {error}") from None


def _why_no_config(location: str) -> str:
    path = Path(location)
    if kind := _llama_cpp_format(path):
        return (
            f"{location!r} is in llama.cpp's {kind} format, which is for inference only. Give the "
            "Hugging Face model that it was made from: config.json, safetensors and a tokenizer"
        )
    if path.is_file():
        return f"{location!r} is a file. Give the folder that holds config.json and the weights"
    if path.is_dir():
        return f"the folder {location!r} has no config.json. Give one that save_pretrained wrote"
    return (
        f"{location!r} is neither a folder nor a model that the hub or its cache gives. "
        "Check the name and the connection, and set HF_TOKEN for a gated model"
    )


def _llama_cpp_format(path: Path) -> str | None:
    for file in sorted(path.iterdir()) if path.is_dir() else [path]:
        if file.is_file():
            with file.open("rb") as stream:
                if kind := _LLAMA_CPP_MAGIC.get(stream.read(4)):
                    return kind
    # Hub repositories of such files carry the format in their names.
    named = re.search(r"[-_.](gguf|ggml)\b", path.name, re.IGNORECASE)
    return named[1].upper() if named else None


def _apply_adapter(role: str, adapter: str, settings: Any) -> None:
    shapes = files.read_shapes(files.weight_files(adapter, "adapter_model"))
    if not shapes:
        raise InputError(
            f"{role}: the adapter {adapter!r} has no adapter_model.safetensors. Save it again"
        )
    text = settings.get_text_config()
    rows = [shape[0] for key, shape in shapes.items() if _VOCABULARY_MATRIX.search(key)]
    text.vocab_size = max(rows, default=text.vocab_size)
    if changes := files.find(adapter, ADAPTER_SETTINGS):
        settings.update(files.read_json(changes))


def _is_causal(settings: Any) -> bool:
    from transformers.models.auto import modeling_auto

    text = settings.get_text_config()
    if (
        getattr(settings, "is_encoder_decoder", False)
        or getattr(text, "is_causal", True) is False
        or getattr(text, "use_bidirectional_attention", False) in (True, "all")
    ):
        return False
    # Encoders have a language-model class too, which is causal only with `is_decoder`.
    if settings.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return bool(getattr(settings, "is_decoder", False))
    # A key-value cache makes sense only where the past does not depend on the future.
    return settings.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or bool(
        hasattr(text, "use_cache") and getattr(text, "is_decoder", True)
    )
