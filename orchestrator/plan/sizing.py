"""Choosing the sizes that a config leaves open, for a role on a GPU."""

import math
from dataclasses import replace
from typing import Any

from actors.config import RolloutConfig
from orchestrator.plan.memory import Workload, cache_per_token, footprint, sync_buffers

FILL = 0.9
"""Chosen sizes use at most this share of a GPU. The rest is for fragments and for our errors."""
Sizes = dict[str, Any]

_BUDGETS = [2**power for power in range(15, 8, -1)]  # A larger one would gain no speed.
_USUAL_BUDGET = 4096
_ENGINE_BUDGETS = [2**power for power in range(14, 9, -1)]
_SEQUENCES = [*range(1024, 0, -16), 8, 4, 2, 1]
_VLLM_NAMES = {"memory_share": "gpu_memory_utilization", "max_sequences": "max_num_seqs"}


def choose(workload: Workload, room: float, gpu: float) -> tuple[Workload, Sizes]:
    """With its sizes set, so as to take at most `room` bytes if it can; and those that were open.

    `gpu` is the bytes of the whole GPU.
    """
    config = workload.config
    if isinstance(config, RolloutConfig) and is_vllm(config):
        passed = {key: config.engine_args.get(name) for key, name in _VLLM_NAMES.items()}
        workload = _with(workload, {k: n for k, n in passed.items() if isinstance(n, int | float)})
        best = _for_vllm(workload, room, gpu)
    else:
        best = {"micro_batch_tokens": _budget(workload, room, gpu)}
    sizes = {key: value for key, value in best.items() if getattr(workload.config, key) is None}
    return _with(workload, sizes), sizes


def is_vllm(config: RolloutConfig) -> bool:
    """On a GPU, the plan takes `auto` for vLLM."""
    return config.engine != "transformers"


def _budget(workload: Workload, room: float, gpu: float) -> int:
    """The largest that fits. If none does, the largest that takes no more than the smallest."""
    # Far above a step's tokens, halving it after running out of memory would change nothing.
    useful = max(2 * workload.step / workload.config.workers, _USUAL_BUDGET)
    if not workload.shape.packs:  # Padding and its masks are not in the estimate.
        useful = _USUAL_BUDGET
    peaks: dict[int, float] = {
        budget: _peak(_with(workload, {"micro_batch_tokens": budget}), gpu)
        for budget in _BUDGETS
        if budget <= useful
    }
    return next(budget for budget, peak in peaks.items() if peak <= max(room, min(peaks.values())))


def _for_vllm(workload: Workload, room: float, gpu: float) -> Sizes:
    """It takes all the room, and leaves most of what its weights do not need to the cache."""
    config = workload.config
    assert isinstance(config, RolloutConfig)

    def least(budget: int, sequences: int) -> float:
        sizes = {"memory_share": None, "micro_batch_tokens": budget, "max_sequences": sequences}
        return footprint(_with(workload, sizes), gpu).idle

    floor = least(_ENGINE_BUDGETS[-1], 1)
    syncing = 0 if config.group else sync_buffers(workload, gpu)  # They come on top of its share.
    size = config.memory_share * gpu if config.memory_share else room - syncing
    spare = max(size - floor, 0)
    budget = config.micro_batch_tokens or next(
        each for each in _ENGINE_BUDGETS if least(each, 1) <= floor + spare / 4
    )
    # The floor has the cache of one longest sequence.
    token = cache_per_token(workload, gpu)
    cache = size + token * workload.longest
    # vLLM does not start unless each sequence has room for its recurrent state, which may be fp32.
    sequence = workload.typical * token + 4 * workload.shape.recurrent / config.tensor_parallel
    fitting = (n for n in _SEQUENCES if least(budget, n) + n * sequence <= cache)
    sequences = config.max_sequences or next(
        (n for n in fitting if n <= budget and least(budget, n) <= size), 1
    )
    share = max(math.floor(100 * size / gpu), math.ceil(100 * least(budget, sequences) / gpu))
    return {
        "micro_batch_tokens": budget,
        "memory_share": min(share, 99) / 100,
        "max_sequences": sequences,
    }


def _peak(workload: Workload, gpu: float) -> float:
    return max(sum(parts.values()) for parts in footprint(workload, gpu).phases.values())


def _with(workload: Workload, sizes: Sizes) -> Workload:
    return replace(workload, config=replace(workload.config, **sizes))
