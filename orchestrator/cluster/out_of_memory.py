"""What to do about a worker that ran out of memory: smaller sizes, and then advice."""

from typing import Any

from actors.config import RolloutConfig, TrainerConfig, WorkersConfig

_SHARE_TOO_SMALL = ("No available memory for the cache", "available KV cache memory")
_SHARE_NOT_FREE = "Free memory on device"
_SIGNS = ("out of memory", "can't allocate memory", _SHARE_NOT_FREE, *_SHARE_TOO_SMALL)
_SHARE_STEP = 0.05
_WITHOUT_PASSES = ("loading", "load", "repair", "resize", "wake", "sleep", "save", "sync")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in _SIGNS)


def smaller(config: WorkersConfig, error: str) -> dict[str, Any]:
    """Settings for the next attempt."""
    sizes: dict[str, Any] = {}
    if (budget := getattr(config, "token_budget", 1)) > 1:
        sizes["micro_batch_tokens"] = budget // 2
    # vLLM would give all that a smaller pass saves to its cache.
    share = getattr(config, "memory_share", None) or 0
    if share > 2 * _SHARE_STEP and not any(sign in error for sign in _SHARE_TOO_SMALL):
        sizes["memory_share"] = round(share - _SHARE_STEP, 4)
    return sizes


def advice(role: str, config: WorkersConfig, phase: str) -> str:
    """The settings that bear on that phase, and that the role does not have yet."""
    key = "" if role == "model" else f"{role}."
    passes = phase not in _WITHOUT_PASSES
    budget = getattr(config, "token_budget", 0)
    ways = {f"set {key}micro_batch_tokens below {budget}": passes and budget > 1}
    if isinstance(config, RolloutConfig):
        ways |= {
            "change rollout.memory_share (vLLM's share of the GPU)": True,
            "lower rollout.max_sequences or data.max_prompt_tokens": phase != "sync",
            "raise rollout.tensor_parallel": True,
        }
    elif isinstance(config, TrainerConfig):
        ways |= {
            f"set {key}gradient_checkpointing=true": passes and not config.gradient_checkpointing,
            f"raise {key}sequence_parallel": passes and config.workers > config.sequence_parallel,
            f"set {key}zero_stage=3": config.zero_stage < 3 and config.workers > 1,
            f"raise {key}workers": True,
            "raise rollout.tensor_parallel": phase == "sync" and bool(config.group),
            f"set {key}offload=optimizer": config.offload == "none",
            f"set {key}lora.rank=16": config.lora is None,
        }
    elif hasattr(config, "quantize"):
        ways |= {f"set {key}quantize=4bit": config.quantize != "4bit", f"raise {key}gpus": True}
    else:
        return f"It holds no model of Parley's. Lower {key}workers, or what its own code keeps"
    *others, last = (way for way, applies in ways.items() if applies)
    choices = f"{', '.join(others)}, or {last}" if others else last
    return f"To use less memory, {choices}. `parley check --cluster` estimates what each saves"
