"""The bytes of one worker's tensors in each phase. `benchmarks/memory.py` measures the same."""

import math
from dataclasses import dataclass, field
from typing import Literal, get_args

from actors.config import ReferenceConfig, RolloutConfig, TrainerConfig
from actors.rewards.kinds.model import ModelRewarderConfig
from actors.teachers.config import LocalTeacherConfig
from actors.types.shape import ModelShape

GIB = 2**30
Phase = Literal["load", "sync", "generate", "score", "train", "save"]
PHASES: tuple[Phase, ...] = get_args(Phase)
Parts = dict[str, float]
"""Bytes, by what they hold."""

# These repeat numbers of the workers, whose modules import torch. A test holds them together.
LOGIT_CHUNK = {"cpu": 2**26, "cuda": 2**28}
LOGIT_BLOCK = {"cpu": 2**19, "cuda": 2**25}
ZERO_DEFAULTS = {
    "reduce_bucket_size": 2**25,
    "sub_group_size": 10**9,
    "stage3_max_live_parameters": 10**9,
}
_SAVED = 1.33
"""Numbers that a layer saves for the backward pass, for each input or output of its matrices
that is not the hidden state. A gated feed-forward block saves 4 for 3."""
_CUDA_GRAPHS = 1.0 * GIB
_SAMPLER_COPIES = 4  # Of each sequence's logits, in fp32.


@dataclass(frozen=True)
class Workload:
    """A role that holds a model, and what passes through it. An engine holds the policy's."""

    config: (
        TrainerConfig | ReferenceConfig | LocalTeacherConfig | ModelRewarderConfig | RolloutConfig
    )
    shape: ModelShape
    dtype: str
    longest: int
    """Tokens of the longest example. For an engine, of the longest that it accepts."""
    step: int
    """Most tokens of one step, over all workers."""
    read: float = 1.0
    """The share of the tokens that need logits."""
    copied: float = 0
    """For each token, the keys of shared prompts that attention copies for their samples."""
    typical: int = 1
    """Tokens that a running sequence has in an engine's cache."""
    bucket: float = 0
    """Bytes of a bucket of the weight sync, for the roles on either side of it."""

    def width(self, gpu: float | None) -> int:
        """Bytes of a number in the forward pass."""
        return 4 if self.dtype == "fp32" or (self.dtype == "auto" and not gpu) else 2

    @property
    def shards(self) -> int:
        """The workers that split each micro-batch. With run.in_process, a role has only one."""
        return min(getattr(self.config, "sequence_parallel", 1), self.config.workers)

    @property
    def tokens(self) -> int:
        """A worker's of the largest micro-batch. A long example runs alone. A small step is one."""
        longest, step = (math.ceil(each / self.shards) for each in (self.longest, self.step))
        share = self.step // self.config.workers + longest
        return max(min(self.config.token_budget, share, step), longest)


@dataclass(frozen=True)
class Footprint:
    idle: float
    """On its device while it waits, unless it leaves for the host."""
    phases: dict[Phase, Parts]
    """On its device, in the phases in which it works."""
    parked: float
    """On the host, if it takes turns on a GPU."""
    host: dict[Phase, float] = field(default_factory=dict)
    """What else it has on the host."""
    backups: float = 0
    """On the host, if it keeps in-memory checkpoints."""


def footprint(workload: Workload, gpu: float | None) -> Footprint:
    """On one of its devices. `gpu` is that GPU's bytes, or None on a CPU."""
    config = workload.config
    if isinstance(config, TrainerConfig):
        return _trainer(workload, config, gpu)
    if isinstance(config, RolloutConfig) and gpu and config.engine != "transformers":
        return _vllm(workload, config, gpu)
    return _frozen(workload, gpu)


def _trainer(workload: Workload, config: TrainerConfig, gpu: float | None) -> Footprint:
    shape, stage, ranks = workload.shape, config.zero_stage, config.workers
    zero = ZERO_DEFAULTS | config.deepspeed.get("zero_optimization", {})
    bucket, sub_group, live = (_number(zero[key], usual) for key, usual in ZERO_DEFAULTS.items())
    compute = workload.width(gpu)
    width = compute if stage else 4  # Without ZeRO, the weights stay in fp32 under autocast.
    shard = shape.trained / (ranks if stage else 1)
    largest = min(shape.largest, shape.trained)

    state = {
        "weights": width * shape.parameters / (ranks if stage == 3 else 1),
        "optimizer": (12 if stage else 8) * shard,  # Two moments, and ZeRO's fp32 weights.
    }
    # `summed` grows over the micro-batches. `passing` is beside it by the time of the update.
    summed, passing, buffers = 4 * shard, 0.0, 0.0
    if stage == 0:
        buffers = compute * shape.active * (compute < 4)  # Autocast's copies of the weights.
    elif stage == 1:  # The update flattens the rank's shard, and converts that to fp32.
        summed, passing = width * shape.trained, (4 + width * (width < 4)) * shard
    elif stage == 2:  # A micro-batch's own gradient stays until its backward pass ends.
        summed, passing = (summed, width * shard) if width < 4 else (2 * summed, 0)
        buffers = width * bucket * (2 if gpu and ranks > 1 else 1)
    else:  # The update copies one sub-group's gradient at a time.
        passing = 4 * min(shard, sub_group)
        buffers = width * (bucket + min(shape.parameters, live + shape.largest) * (ranks > 1))

    offloaded = 0.0
    if gpu and config.offload != "none":
        offloaded = state.pop("optimizer") + (4 + width) * shard
        if stage == 3:
            offloaded, summed = offloaded + summed, 0
        passing *= stage == 2
        if config.offload == "parameters":
            offloaded += state.pop("weights")
    if stage == 3:
        state["gradients"] = summed  # Its buffer lasts from step to step.

    backward = {
        "gradients": summed + width * largest,  # A tensor's own exists before it is added.
        "activations": _activations(workload, config, compute) + _logits(workload, gpu),
        "buffers": buffers,
    }
    update = {"gradients": summed + passing, "buffers": buffers * (stage == 2)}
    # The norm of each tensor's gradient is taken in fp64.
    norm = {"gradients": summed, "buffers": 8 * min(largest / (ranks if stage == 3 else 1), shard)}
    moments = (backward, update, norm) if stage else (backward,)
    phases: dict[Phase, Parts] = {
        "load": state,
        "score": state | {"activations": _forward(workload, gpu), "buffers": buffers},
        "train": state | max(moments, key=lambda parts: sum(parts.values())),
        "save": state,
    }
    if workload.bucket:
        phases["sync"] = state | {"buffers": sync_buffers(workload, gpu)}
    host = dict.fromkeys(PHASES, offloaded)
    # Layers are read one by one. Beside that one are the embedding and the output layer.
    host["load"] += width * min(3 * shape.largest, shape.parameters)
    if stage == 3:  # DeepSpeed lines the rank's shards up by way of the host.
        host["load"] += width * shape.parameters / ranks
    host["save"] += 12 * shape.trained / ranks  # Copied, if an update comes before it is written.
    idle = sum(state.values())
    return Footprint(idle, phases, idle, host, backups=2 * 12 * shard)  # It writes two in turn.


def _frozen(workload: Workload, gpu: float | None) -> Footprint:
    """A reference, a teacher, a reward model, or an engine that is not vLLM on a GPU."""
    config, shape, width = workload.config, workload.shape, workload.width(gpu)
    engine = isinstance(config, RolloutConfig)
    bits = {"8bit": 8, "4bit": 4}.get(getattr(config, "quantize", "none"), shape.bits)
    weights: float = width * shape.parameters
    if bits and not engine:  # Embeddings stay as they are, and scales take about half a bit.
        plain = min(2 * shape.largest, shape.parameters)
        weights = width * plain + (bits + 0.5) / 8 * (shape.parameters - plain)
    state = {"weights": weights / max(config.gpus or 1, 1)}
    working = state | {"activations": _forward(workload, gpu)}
    phases: dict[Phase, Parts] = {"load": state, "score": working}
    if engine:
        phases = {
            "load": state,
            "sync": state | {"buffers": sync_buffers(workload, gpu)},
            "generate": working | {"cache": width * shape.cached * workload.tokens},
        }
    return Footprint(state["weights"], phases, state["weights"])


def _vllm(workload: Workload, config: RolloutConfig, gpu: float) -> Footprint:
    """It fills its share with cache. Without a share, this is the least that it starts in."""
    shape, width, parts = workload.shape, workload.width(gpu), config.tensor_parallel
    weights = width * shape.parameters / parts
    layer = width * (4 * shape.width + shape.active / shape.layers / shape.width / parts)
    sampler = 4 * _SAMPLER_COPIES * shape.logits * (config.max_sequences or 1)
    state = {"weights": weights, "activations": layer * config.token_budget + sampler}
    state["buffers"] = _CUDA_GRAPHS
    spare = (config.memory_share or 0) * gpu - sum(state.values())
    state["cache"] = max(spare, cache_per_token(workload, gpu) * workload.longest)
    syncing = {"weights": weights} if config.group else state  # Asleep, it has no cache.
    phases: dict[Phase, Parts] = {
        "load": state,
        "sync": syncing | {"buffers": _CUDA_GRAPHS + sync_buffers(workload, gpu)},
        "generate": state,
    }
    return Footprint(sum(state.values()), phases, weights)


def cache_per_token(engine: Workload, gpu: float) -> float:
    """On each of the engine's GPUs, which divide the heads of keys and values."""
    assert isinstance(engine.config, RolloutConfig)
    parts = min(engine.config.tensor_parallel, engine.shape.kv_heads)
    return max(engine.width(gpu) * engine.shape.cached / parts, 1)


def _saved_per_token(shape: ModelShape, width: int) -> float:
    """By all layers, for the backward pass."""
    inner = _SAVED * width * shape.active / shape.width
    return inner + 4 * width * shape.width * shape.layers + 4 * shape.normalized


def _activations(workload: Workload, config: TrainerConfig, width: int) -> float:
    shape = workload.shape
    layer, scores = _saved_per_token(shape, width) / shape.layers, _scores(workload, width)
    kept = width * shape.width if config.gradient_checkpointing else layer + scores
    # The layer that the backward pass is in also holds its activations' gradients.
    working = layer * 1.1 + 2 * scores if config.gradient_checkpointing else layer * 0.25 + scores
    copies = 2 * width * shape.cached / shape.layers * workload.copied  # And their gradient.
    return workload.tokens * (shape.layers * kept + working + copies)


def _forward(workload: Workload, gpu: float | None) -> float:
    """A pass without gradients, which holds a part of one layer at a time."""
    layer = _saved_per_token(workload.shape, workload.width(gpu)) / workload.shape.layers
    scores = 1.5 * _scores(workload, workload.width(gpu))
    return workload.tokens * (layer * 0.6 + scores) + _logits(workload, gpu)


def _scores(workload: Workload, width: int) -> float:
    """For each token, what eager attention keeps in one layer: weights in fp32, and one more."""
    return workload.shape.eager * workload.shape.heads * workload.longest * (4 + width)


def _logits(workload: Workload, gpu: float | None) -> float:
    """A chunk in fp32. Beside it, the softmax's blocks or what a product needs converted."""
    shape, device = workload.shape, "cuda" if gpu else "cpu"
    read = min(workload.read * workload.shards, 1)  # One worker may get all of a response.
    logits = min(workload.tokens * read * shape.logits, LOGIT_CHUNK[device])
    beside = 3 * 4 * min(logits, LOGIT_BLOCK[device])
    if workload.width(gpu) < 4:
        beside = max(beside, 2 * logits, 0 if gpu else 4 * shape.logits * shape.width)
    return 4 * logits + beside


def sync_buffers(workload: Workload, gpu: float | None) -> float:
    """A tensor travels whole, and each side holds it twice."""
    return 2 * max(workload.bucket, workload.width(gpu) * workload.shape.largest)


def _number(setting: object, usual: int) -> float:
    """DeepSpeed also takes text, such as "5e8" or "auto"."""
    try:
        return float(str(setting))
    except ValueError:
        return usual
