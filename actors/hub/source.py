"""Where a role's model comes from, found from configs alone."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from actors.config import TextConfig
from actors.errors import InputError
from actors.hub import files, rope_scaling, stored
from actors.storage.uri import is_uri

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
    """Folder or hub name of the weights. For a URI, the folder is this node's copy."""
    adapter: str | None
    """Folder or hub name of a LoRA adapter to merge onto them."""
    tokenizer: str
    """Folder or hub name of the tokenizer."""
    config: Any
    """With the vocabulary size that the adapter needs."""
    causal: bool
    """Whether a position sees only the positions before it."""
    trust_remote_code: bool = False
    revision: str | None = None
    """Of `base`. With an adapter, it is the one that the adapter names."""
    adapter_revision: str | None = None

    @property
    def portable_base(self) -> str:
        """What names `base` from any working directory."""
        folder = Path(self.base)
        return str(stored.origin(self.base) or folder.resolve()) if folder.is_dir() else self.base

    @property
    def tokenizer_revision(self) -> str | None:
        return self.adapter_revision if self.tokenizer == self.adapter else self.revision

    @property
    def adapter_folder(self) -> Path:
        """For a hub adapter, its snapshot in the cache, into which `resolve` fetched it."""
        path = files.find(str(self.adapter), "adapter_config.json", self.adapter_revision)
        assert path is not None
        return path.parent

    @property
    def quantization(self) -> str | None:
        """The method by which the saved weights are quantized."""
        for config in (self.config, self.config.get_text_config()):
            if settings := getattr(config, "quantization_config", None):
                return str(settings.get("quant_method", "bitsandbytes"))
        return None

    @property
    def dequantizes(self) -> bool:
        """Whether transformers can turn the saved weights into plain ones as it loads them."""
        return self.quantization in ("fp8", "mxfp4")

    @property
    def own_scorer(self) -> str | None:
        """The auto class for the model's own code, if that saved the weights with a head."""
        own = {auto: str(path).rpartition(".")[2] for auto, path in self._auto_map.items()}
        saved = set(self.config.architectures or ()) - {own.get("AutoModelForCausalLM")}
        autos = ("AutoModelForSequenceClassification", "AutoModel")
        return next((auto for auto in autos if own.get(auto) in saved), None)

    def runs_own(self, auto_class: str) -> bool:
        """Whether this auto class gives code that came with the model."""
        return self.trust_remote_code and auto_class in self._auto_map

    @property
    def _auto_map(self) -> dict[str, Any]:
        return getattr(self.config, "auto_map", None) or {}

    @classmethod
    def resolve(cls, role: str, config: TextConfig) -> Self:
        revision, trusted = config.revision, config.trust_remote_code
        location = _local(role, config.model)
        if revision is not None and Path(location).is_dir():
            raise InputError(
                f"{role}.revision: {config.model!r} is a folder, and only a hub model has "
                f"revisions. Remove {revision!r}"
            )
        description = files.find(location, "adapter_config.json", revision)
        if description is None:
            settings = _read_config(role, location, revision, trusted)
            rope_scaling.apply(role, settings, config.rope_scaling)
            return cls(location, None, location, settings, _is_causal(settings), trusted, revision)

        named = files.read_json(description)
        base, base_revision = named.get("base_model_name_or_path"), named.get("revision")
        if not base:
            raise InputError(
                f"{role}: the adapter {location!r} does not name its base model. "
                "Set base_model_name_or_path in its adapter_config.json"
            )
        of_base = f"{role} (base of the adapter {location!r})"
        base = _local(of_base, base)
        settings = _read_config(of_base, base, base_revision, trusted)
        _apply_adapter(role, location, revision, settings)
        rope_scaling.apply(role, settings, config.rope_scaling)
        own_tokenizer = any(
            files.find(location, name, revision)
            for name in ("tokenizer.json", "tokenizer_config.json")
        )
        tokenizer, causal = location if own_tokenizer else base, _is_causal(settings)
        return cls(base, location, tokenizer, settings, causal, trusted, base_revision, revision)


def fixed_rope_length(config: Any) -> int | None:
    """Beyond this many tokens, RoPE's frequencies depend on the sequence's length. None: never."""
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    limits = []
    for settings in [each for each in rope.values() if isinstance(each, dict)] or [rope]:
        if settings.get("rope_type") == "longrope":
            if settings["short_factor"] != settings["long_factor"]:
                limits.append(settings["original_max_position_embeddings"])
        elif "dynamic" in settings.get("rope_type", ""):
            limits.append(text.max_position_embeddings)
    return min(limits, default=None)


def _local(role: str, location: str) -> str:
    if is_uri(location):
        return str(stored.local_copy(role, location))
    return str(Path(location).expanduser()) if location.startswith("~") else location


def _read_config(role: str, location: str, revision: str | None, trusted: bool) -> Any:
    path = files.find(location, "config.json", revision)
    if path is None:
        raise InputError(f"{role}: {_why_no_config(location, revision)}")
    from transformers import CONFIG_MAPPING, AutoConfig

    raw = files.read_json(path)
    if raw.get("auto_map") and raw.get("model_type") not in CONFIG_MAPPING and not trusted:
        raise InputError(
            f"{role}: {location!r} needs Python code of its own. "
            "Read that code, then set trust_remote_code=true for this role"
        )
    try:
        return AutoConfig.from_pretrained(location, revision=revision, trust_remote_code=trusted)
    except Exception as error:  # Validators and a model's own code raise what they like.
        raise InputError(f"{role}: cannot read the config of {location!r}: {error}") from None


def _why_no_config(location: str, revision: str | None) -> str:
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
    if revision is not None:
        return (
            f"neither the hub nor its cache gives {location!r} at the revision {revision!r}. "
            "Check both names and the connection, and set HF_TOKEN for a gated model"
        )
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


def _apply_adapter(role: str, adapter: str, revision: str | None, settings: Any) -> None:
    shapes = files.read_shapes(files.weight_files(adapter, revision, "adapter_model"))
    if not shapes:
        raise InputError(
            f"{role}: the adapter {adapter!r} has no adapter_model.safetensors. Save it again"
        )
    text = settings.get_text_config()
    rows = [shape[0] for key, shape in shapes.items() if _VOCABULARY_MATRIX.search(key)]
    text.vocab_size = max(rows, default=text.vocab_size)
    if changes := files.find(adapter, ADAPTER_SETTINGS, revision):
        of_text = ("vocab_size", "pad_token_id", *rope_scaling.KEYS)
        for key, value in files.read_json(changes).items():
            setattr(text if key in of_text else settings, key, value)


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
