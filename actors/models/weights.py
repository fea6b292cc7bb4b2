"""Reading a Hugging Face model from its files: placed, quantized, and with its adapter merged."""

import copy
import importlib.util
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import transformers
from torch import nn

from actors.config import FrozenConfig, ModelConfig, TrainerConfig
from actors.errors import InputError
from actors.hub import files
from actors.models import kernels, lora, naming, tuning
from actors.models.backbone import text_model
from actors.models.classes import classifier_class, empty_model, language_class
from actors.models.deferred import cast, deferring_layers
from actors.models.heads import WRAPPER, SavedWeights
from actors.models.placement import device_map, resolve_dtype


def read_model(
    role: str,
    checkpoint: SavedWeights,
    config: ModelConfig,
    dtype: torch.dtype | None,
    outputs: int | None = None,
    deferred: bool = False,
) -> tuple[Any, set[str]]:
    """A language model, or a classifier with `outputs`; and the weights that the files lacked."""
    source = checkpoint.source
    _refuse_quantized(role, checkpoint, config)
    settings = copy.deepcopy(source.config)
    tuning.silence_config(settings)
    text = settings.get_text_config()
    rows = text.vocab_size
    if source.dequantizes and (isinstance(config, TrainerConfig) or role == "rollout"):
        quantized = settings if hasattr(settings, "quantization_config") else text
        quantized.quantization_config["dequantize"] = True
    if source.adapter:
        base = transformers.AutoConfig.from_pretrained(
            source.base, revision=source.revision, trust_remote_code=source.trust_remote_code
        )
        text.vocab_size = base.get_text_config().vocab_size
    if outputs is not None and outputs != settings.num_labels:
        settings.num_labels, settings.problem_type = outputs, None

    options = {"dtype": dtype or resolve_dtype(config.dtype)}
    options |= _placement(role, config, options["dtype"])
    classifier = None if outputs is None else classifier_class(source)
    kind = classifier or language_class(source)
    if deferred and source.adapter:
        deferred = lora.is_plain(str(source.adapter_folder), checkpoint.adapter_keys)
    with deferring_layers() if deferred else nullcontext():
        model, lacking = _from_pretrained(role, kind, checkpoint, settings, options)
    if model.main_input_name != "input_ids":
        raise InputError(
            f"{role}: {type(model).__name__} needs {model.main_input_name}, and Parley has only "
            "text to give it. Use its language model alone"
        )
    if source.dequantizes and not getattr(model, "is_quantized", False):
        _finish_dequantizing(model, options["dtype"])
    if outputs is not None and classifier is None:
        _swap_output_layer(model, outputs)
        lacking = lacking & model.state_dict().keys() | {"score.weight"}

    if source.adapter:
        if rows != text.vocab_size:
            model.resize_token_embeddings(rows, mean_resizing=False)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*to a meta parameter")  # In a dry run.
            model = _with_adapter(role, model, checkpoint)
        lacking -= checkpoint.adapter_keys
        if outputs is None and files.find(
            source.adapter, "generation_config.json", source.adapter_revision
        ):
            folder = source.adapter_folder
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    tuning.tune_modules(model)
    kernels.choose_by_device(model)
    return model, lacking


def _finish_dequantizing(model: Any, dtype: torch.dtype) -> None:
    """A frozen model is dequantized too, where the device has no kernels for it."""
    naming.forget_quantization(model)
    for parameter in model.parameters():
        if parameter.dtype == torch.bfloat16:  # MXFP4 comes out so, whatever was asked for.
            cast(parameter, dtype)


def _with_adapter(role: str, model: Any, checkpoint: SavedWeights) -> Any:
    """AutoModelForCausalLM strips some wrappers, so an adapter may know only their text model."""
    folder, text = str(checkpoint.source.adapter_folder), text_model(model)
    flat = any(key.startswith("model.layers.") for key in checkpoint.adapter_keys)
    if not flat or model.config.get_text_config() is model.config:
        return lora.merge_saved(role, model, folder)
    stripped = empty_model(transformers.AutoModelForCausalLM, checkpoint.source, text.config)
    stripped.model = text
    if (output := model.get_output_embeddings()) is None:
        lora.merge_saved(role, stripped, folder)
        return model
    stripped.set_output_embeddings(output)
    model.set_output_embeddings(lora.merge_saved(role, stripped, folder).get_output_embeddings())
    model.config.tie_word_embeddings = stripped.config.tie_word_embeddings
    return model


def _from_pretrained(
    role: str, kind: Any, checkpoint: SavedWeights, settings: Any, options: dict[str, Any]
) -> tuple[Any, set[str]]:
    source = checkpoint.source
    if getattr(settings.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # SDPA would silently leave the cap out.
    if checkpoint.wrapped:
        options["key_mapping"] = {WRAPPER: ""}
    options |= {"config": settings, "output_loading_info": True, "ignore_mismatched_sizes": True}
    try:
        with _quiet():
            if checkpoint.dry:
                return _from_headers(kind, checkpoint, options)
            model, report = kind.from_pretrained(
                source.base,
                revision=source.revision,
                trust_remote_code=source.trust_remote_code,
                **options,
            )
    except (OSError, ValueError, ImportError, AttributeError, KeyError, TypeError) as error:
        reason = str(error).strip().partition("\n")[0]
        if isinstance(error, KeyError):
            reason = f"transformers knows no {reason}"
        if source.runs_own(kind.__name__):
            reason += f". Its own code has to run on transformers {transformers.__version__}"
        raise InputError(f"{role}: cannot load {source.base!r}: {reason}") from None
    return model, _lacking(report)


def _from_headers(
    kind: Any, checkpoint: SavedWeights, options: dict[str, Any]
) -> tuple[Any, set[str]]:
    """The same model on the meta device, loaded from tensors that have only shapes."""
    model = empty_model(kind, checkpoint.source, options["config"])
    # A quantized checkpoint's shapes are those of its packed numbers.
    if not checkpoint.complete or checkpoint.source.quantization:
        return model, set()
    tensors = {key: torch.empty(shape, device="meta") for key, shape in checkpoint.shapes.items()}
    options = options | {"device_map": {"": "meta"}, "quantization_config": None}
    model, report = type(model).from_pretrained(None, state_dict=tensors, **options)
    return model, _lacking(report)


def _lacking(report: dict[str, Any]) -> set[str]:
    return set(report["missing_keys"]) | {key for key, *_ in report["mismatched_keys"]}


def _swap_output_layer(model: Any, outputs: int) -> None:
    """Make a classifier of a language model, with the head that transformers' own have."""
    layer = model.get_output_embeddings()
    name = next(name for name, module in model.named_modules() if module is layer)
    model.set_submodule(name, nn.Identity())
    *_, last = text_model(model).parameters()
    dtype = model.get_input_embeddings().weight.dtype
    model.score = nn.Linear(layer.in_features, outputs, False, last.device, dtype)


def _refuse_quantized(role: str, checkpoint: SavedWeights, config: ModelConfig) -> None:
    source = checkpoint.source
    if source.quantization and not source.dequantizes and isinstance(config, TrainerConfig):
        raise InputError(
            f"{role}: the weights of {source.base!r} are quantized ({source.quantization}), so "
            "they cannot train. Give the model that they were made from, or a copy in bf16"
        )
    if source.quantization and getattr(config, "quantize", "none") != "none":
        raise InputError(
            f"{role}.quantize: the weights of {source.base!r} are quantized already "
            f"({source.quantization}). Set it to none"
        )


def _placement(role: str, config: ModelConfig, dtype: torch.dtype) -> dict[str, Any]:
    if not isinstance(config, FrozenConfig):
        return {}
    options = {"device_map": device_map(getattr(config, "gpus", None))}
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
