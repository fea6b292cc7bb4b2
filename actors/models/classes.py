"""Which of transformers' auto classes loads a checkpoint."""

import copy
from typing import Any

import torch
import transformers

from actors.hub.source import ModelSource


def language_class(source: ModelSource) -> Any:
    """The class that saved the checkpoint: AutoModelForCausalLM strips some wrappers."""
    kind = type(source.config)
    stripped = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(kind, None)
    if (
        kind in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING
        and getattr(stripped, "__name__", None) not in (source.config.architectures or ())
        and not source.runs_own("AutoModelForCausalLM")
    ):
        return transformers.AutoModelForMultimodalLM
    return transformers.AutoModelForCausalLM


def classifier_class(source: ModelSource) -> Any:
    """None for a decoder that has no such class."""
    if source.trust_remote_code and source.own_scorer:
        return getattr(transformers, source.own_scorer)
    if (
        type(source.config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
        or source.runs_own("AutoModelForSequenceClassification")
        or not source.causal
    ):
        return transformers.AutoModelForSequenceClassification
    return None


def empty_model(auto_class: Any, source: ModelSource, settings: Any = None) -> Any:
    """On the meta device. `settings` replace the source's config."""
    options: dict[str, Any] = {"trust_remote_code": source.trust_remote_code}
    if source.runs_own(auto_class.__name__):
        options["code_revision"] = source.revision
    with torch.device("meta"):
        return auto_class.from_config(copy.deepcopy(settings or source.config), **options)
