"""Reading a Hugging Face model from its files: placed, quantized, and with its adapter merged."""

import copy
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from actors.config import FrozenConfig, ModelConfig
from actors.errors import InputError
from actors.models import files, lora, tuning
from actors.models.heads import WRAPPER, SavedWeights
from actors.models.placement import device_map, resolve_dtype


def read_model(
    role: str,
    checkpoint: SavedWeights,
    config: ModelConfig,
    dtype: torch.dtype | None,
    outputs: int | None = None,
) -> tuple[Any, set[str]]:
    """A language model, or a classifier with `outputs`; and the weights that the files lacked."""
    source = checkpoint.source
    settings = copy.deepcopy(source.config)
    tuning.silence_config(settings)
    text = settings.get_text_config()
    rows = text.vocab_size
    if source.adapter:
        base = transformers.AutoConfig.from_pretrained(
            source.base, trust_remote_code=source.trust_remote_code
        )
        text.vocab_size = base.get_text_config().vocab_size
    if outputs is not None and outputs != settings.num_labels:
        settings.num_labels, settings.problem_type = outputs, None

    options = _placement(role, config, dtype or resolve_dtype(config.dtype))
    if getattr(text, "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # SDPA would silently leave the cap out.
    if checkpoint.wrapped:
        options["key_mapping"] = {WRAPPER: ""}
    kind = _language_class(settings) if outputs is None else _classifier_class(settings)
    try:
        with _quiet():
            model, report = kind.from_pretrained(
                source.base,
                config=settings,
                trust_remote_code=source.trust_remote_code,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                **options,
            )
    except (OSError, ValueError, ImportError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{role}: cannot load {source.base!r}: {reason}") from None
    lacking = set(report["missing_keys"]) | {key for key, *_ in report["mismatched_keys"]}

    if source.adapter:
        if rows != text.vocab_size:
            model.resize_token_embeddings(rows, mean_resizing=False)
        model = lora.merge_saved(role, model, source.adapter)
        lacking -= checkpoint.adapter_keys
        if outputs is None and files.find(source.adapter, "generation_config.json"):
            model.generation_config = transformers.GenerationConfig.from_pretrained(source.adapter)
    tuning.tune_modules(model)
    return model, lacking


def _placement(role: str, config: ModelConfig, dtype: torch.dtype) -> dict[str, Any]:
    options: dict[str, Any] = {"dtype": dtype}
    if not isinstance(config, FrozenConfig):
        return options
    options["device_map"] = device_map(getattr(config, "gpus", None))
    if config.quantize != "none":
        if importlib.util.find_spec("bitsandbytes") is None:
            raise InputError(f"{role}.quantize: needs bitsandbytes. Run: pip install bitsandbytes")
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_8bit=config.quantize == "8bit",
            load_in_4bit=config.quantize == "4bit",
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=dtype,
        )
    return options


def _language_class(settings: Any) -> Any:
    """The class that saved the checkpoint. AutoModelForCausalLM strips some wrappers."""
    kind = type(settings)
    plain = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(kind, None)
    if kind in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING and not (
        plain and plain.__name__ in (settings.architectures or ())
    ):
        return transformers.AutoModelForMultimodalLM
    return transformers.AutoModelForCausalLM


def _classifier_class(settings: Any) -> Any:
    kind = type(settings)
    if (
        kind in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
        or kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        or kind not in transformers.MODEL_MAPPING
    ):
        return transformers.AutoModelForSequenceClassification
    # Some decoders have no classifier class. Those that do are made in just this way.
    from transformers.modeling_layers import GenericForSequenceClassification

    family = transformers.MODEL_MAPPING[kind].__base__
    return type(
        family.__name__.removesuffix("PreTrainedModel") + "ForSequenceClassification",
        (GenericForSequenceClassification, family),
        {"base_model_prefix": family.base_model_prefix, "__module__": family.__module__},
    )


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide transformers' table of missing weights: the callers judge those themselves."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
