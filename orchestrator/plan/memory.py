"""A rough estimate of one worker's memory, from its model's config."""

from typing import Any

from actors.config import FrozenConfig, ModelConfig, TrainerConfig

_QUANTIZED_BYTES = {"8bit": 1.0, "4bit": 0.5}
_SAVED_PER_LAYER = 18  # Hidden-sized activations that a transformer layer keeps for each token.
_ADAM_BYTES = 12  # An fp32 copy of the weight, and two moments.


def estimate_gib(config: ModelConfig, model_config: Any, parameters: int) -> float:
    """Weights, gradients, optimizer and one micro-batch. `auto` counts as half precision."""
    text = model_config.get_text_config()
    width = 4 if config.dtype == "fp32" else 2
    layers = getattr(text, "num_hidden_layers", 1)
    hidden = config.micro_batch_tokens * getattr(text, "hidden_size", 0) * width
    if not isinstance(config, TrainerConfig):
        quantize = config.quantize if isinstance(config, FrozenConfig) else "none"
        weights = parameters * _QUANTIZED_BYTES.get(quantize, width)
        return float(weights + hidden * _SAVED_PER_LAYER) / 2**30

    def sharded(from_stage: int) -> float:
        return parameters / (config.workers if config.zero_stage >= from_stage else 1)

    trained = 0.01 if config.lora else 1.0
    weights = 0 if config.offload == "parameters" else width * sharded(3)
    optimizer = 0 if config.offload != "none" else _ADAM_BYTES * trained * sharded(1)
    kept = layers + _SAVED_PER_LAYER if config.gradient_checkpointing else layers * _SAVED_PER_LAYER
    return float(weights + width * trained * sharded(2) + optimizer + hidden * kept) / 2**30
