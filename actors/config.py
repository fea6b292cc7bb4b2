"""Settings of the roles that hold a model. Light to import: no torch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from actors.settings import REQUIRED, Section, bounded, home_problem, local_file
from actors.storage.uri import uri_problem

# Pass-through settings that would break loss scaling, checkpoints or the sampler's agreement.
_DEEPSPEED_OWNED = {
    *("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"),
    *("managed_gradient_accumulation", "gradient_clipping", "optimizer", "scheduler"),
    *("bf16.enabled", "fp16.enabled", "torch_autocast", "zero_optimization.stage"),
    *("zero_optimization.offload_optimizer.device", "zero_optimization.offload_param.device"),
}
_VLLM_OWNED = {
    *("model", "tokenizer", "skip_tokenizer_init", "load_format", "dtype", "hf_overrides"),
    *("logprobs_mode", "generation_config", "trust_remote_code", "worker_extension_cls"),
    *("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
    *("distributed_executor_backend", "weight_transfer_config", "enable_sleep_mode"),
    *("max_num_batched_tokens", "speculative_config"),
}
MAX_WORKERS = 8192
CLIPS = ("clip", "clip_high", "dual_clip")
"""The settings that are arguments of the loss function."""


def _dotted(settings: dict[str, Any]) -> Iterator[str]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from (f"{key}.{inner}" for inner in _dotted(value))
        else:
            yield key


@dataclass(kw_only=True)
class WorkersConfig(Section):
    """How many workers a role has, and where they run."""

    workers: int = bounded(1, at_least=1, at_most=MAX_WORKERS)
    """Number of workers."""
    gpus: float | None = bounded(None, at_least=0)
    """GPUs for each worker; fractions too. Null: one for a model, if the cluster has any."""
    cpus: float | None = bounded(None, at_least=0)
    """Cores reserved for each worker. Null: none, and the role takes turns with all of them."""
    accelerator: str | None = None
    """Ray accelerator type that the node must have, such as `H100`."""
    labels: dict[str, str] = field(default_factory=dict)
    """Ray labels that the node must have."""
    group: str | None = None
    """Roles that name the same group share its GPUs and take turns. Null: a group of its own."""
    timeout: float = bounded(1800.0, above=0)
    """Seconds that a call may go without progress before the worker counts as hung."""

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.gpus and self.gpus > 1 and self.gpus % 1:
            yield f"gpus: above 1 it must be a whole number, not {self.gpus}"


def _crowding(config: WorkersConfig) -> Iterator[str]:
    if config.workers > 1 and 0 < (config.gpus or 1) <= 0.5:
        yield "gpus: two of these workers would share a GPU, which NCCL refuses. Give each its own"


@dataclass(kw_only=True)
class RopeScalingConfig(Section):
    """A longer context than the model's config gives, under transformers' names."""

    rope_type: Literal["yarn", "linear"] = "yarn"
    """How the positions are scaled."""
    factor: float = bounded(REQUIRED, at_least=1, at_most=1024)
    """The context becomes this many times the original one."""
    original_max_position_embeddings: int | None = bounded(None, at_least=2, at_most=2**24)
    """The context that the model was trained on. Null: what its config says."""


@dataclass(kw_only=True)
class TextConfig(Section):
    """How a role turns text into its own ids."""

    model: str = REQUIRED
    """Hub name, model folder or LoRA adapter folder. A folder may be a URI, such as `s3://...`."""
    revision: str | None = None
    """Branch, tag or commit of a hub model. Null: its main branch."""
    template: str | None = local_file(None)
    """Jinja chat template, or a file that holds one. Null: the tokenizer's own."""
    template_args: dict[str, Any] = field(default_factory=dict)
    """Variables for the chat template, such as `{enable_thinking: false}`."""
    terminator: str | None = None
    """Text that ends a finished response. Null: what the template or the tokenizer says."""
    system_messages: Literal["keep", "merge", "drop"] = "keep"
    """For templates that reject system messages: merge them into the next turn, or drop them."""
    tool_messages: Literal["keep", "text"] = "keep"
    """For templates that know no tools: write tools, calls and results into the turns' text."""
    max_length: int | None = bounded(None, at_least=2)
    """Context limit in tokens. Null: the model's own."""
    rope_scaling: RopeScalingConfig | None = None
    """Scale the model's RoPE, as with YaRN. The policy's applies to its engines and its export."""
    trust_remote_code: bool = False
    """Run Python code that comes with the model."""

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if problem := uri_problem(self.model or "") or home_problem(self.model):
            yield f"model: {problem}"


@dataclass(kw_only=True)
class ModelConfig(TextConfig):
    """How a role runs its model."""

    dtype: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` is fp32 on a CPU, bf16 on a GPU that has it, and fp16 on one that does not."""
    micro_batch_tokens: int | None = bounded(None, at_least=1)
    """Token budget of one forward pass. A longer sequence runs alone.
    Null: from the memory plan, or 4,096 on a CPU."""
    packing: bool = True
    """Join sequences without padding, if a probe at load shows that the model keeps them apart."""
    share_prompts: bool = True
    """Compute a prompt once for all its samples, where the model allows it and it pays."""

    @property
    def token_budget(self) -> int:
        return self.micro_batch_tokens or 4096


@dataclass(kw_only=True)
class FrozenConfig(ModelConfig):
    """A model that is only read. With `gpus` above 1, its layers are spread over them."""

    quantize: Literal["none", "8bit", "4bit"] = "none"
    """Load the weights in fewer bits. Needs the `quantized` extra."""

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        spread = (getattr(self, "gpus", None) or 0) > 1
        if getattr(self, "group", None) and (spread or self.quantize != "none"):
            yield "group: a model that is spread or quantized cannot leave its GPU between turns"


@dataclass(kw_only=True)
class LoraConfig(Section):
    """Low-rank adapters, trained in place of the weights."""

    rank: int = bounded(8, at_least=1)
    """Rank of each adapter."""
    alpha: float | None = bounded(None, above=0)
    """The update is scaled by alpha / rank. Null: twice the rank."""
    targets: list[str] = field(default_factory=lambda: ["all-linear"])
    """Names of the linear layers to adapt."""


@dataclass(kw_only=True)
class TrainerConfig(WorkersConfig, ModelConfig):
    """A model that trains through DeepSpeed, with AdamW."""

    lr: float = bounded(1e-6, at_least=0)
    """Peak learning rate."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls after the warm-up."""
    warmup_steps: int = bounded(0, at_least=0)
    """Steps over which the rate rises to its peak."""
    decay_steps: int | None = bounded(None, at_least=1)
    """Step after which a falling schedule reaches zero. Null: `run.steps`."""
    betas: list[float] = field(default_factory=lambda: [0.9, 0.999])
    """Adam's two decay rates."""
    eps: float = bounded(1e-8, above=0)
    """Adam's epsilon."""
    weight_decay: float = bounded(0.0, at_least=0)
    """Decoupled weight decay, on matrices only."""
    max_grad_norm: float = bounded(1.0, at_least=0)
    """Gradients are clipped to this norm. 0: no clipping."""
    zero_stage: int = bounded(2, at_least=0, at_most=3)
    """DeepSpeed ZeRO stage. Gradients add up in fp32, but at stage 1 in the role's `dtype`."""
    offload: Literal["none", "optimizer", "parameters"] = "none"
    """Keep the optimizer (ZeRO 1 to 3), or it and the parameters (ZeRO 3), in host memory."""
    gradient_checkpointing: bool = False
    """Recompute activations in the backward pass, to save memory."""
    sequence_parallel: int = bounded(1, at_least=1)
    """Split each sequence over this many of the `workers`, which divide its activations' memory.
    It must divide the attention heads. `micro_batch_tokens` stays the budget of one worker."""
    lora: LoraConfig | None = None
    """Train adapters instead of the weights."""
    deepspeed: dict[str, Any] = field(default_factory=dict)
    """Merged into the DeepSpeed config. Keys that Parley sets itself are refused."""

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if len(self.betas) != 2 or not all(0 <= beta < 1 for beta in self.betas):
            yield f"betas: needs two numbers from 0 to below 1, not {self.betas}"
        if self.offload == "optimizer" and self.zero_stage == 0:
            yield "offload: offloading the optimizer needs zero_stage 1, 2 or 3"
        if self.offload == "parameters" and self.zero_stage != 3:
            yield "offload: offloading parameters needs zero_stage 3"
        if self.gpus and self.gpus > 1:
            yield "gpus: a trainer's worker drives one GPU. Raise workers to use more"
        yield from _crowding(self)
        if self.workers % self.sequence_parallel:
            yield (
                f"workers: {self.workers} is not a multiple of "
                f"sequence_parallel={self.sequence_parallel}. Change one of the two"
            )
        if self.sequence_parallel > 1 and not self.packing:
            yield "packing: sequence_parallel splits a packed row. Set it to true"
        if self.offload == "parameters" and self.group:
            yield "offload: a role that shares a group is moved off the GPU between turns already"
        for key in _dotted(self.deepspeed):
            if key.split(".")[0] in _DEEPSPEED_OWNED or key in _DEEPSPEED_OWNED:
                yield f"deepspeed.{key}: Parley sets this from the role's other settings"


@dataclass(kw_only=True)
class PolicyConfig(TrainerConfig):
    """The model that learns."""

    tool_parser: str | None = None
    """Name of the vLLM parser that reads its tool calls. Null: found from its tokenizer."""


@dataclass(kw_only=True)
class CriticConfig(TrainerConfig):
    """The value model. It starts from a causal language model or a causal reward model."""

    model: str | None = None  # type: ignore[assignment]
    """Hub name, model folder or LoRA adapter folder. Null: the policy's model."""
    lr: float = bounded(1e-5, at_least=0)
    """Peak learning rate."""
    head_lr: float | None = bounded(None, at_least=0)
    """Peak learning rate of the value head. Null: `lr`, or ten times that for a new head."""
    on_overflow: Literal["fail", "drop"] = "fail"
    """What happens to a sample whose response does not fit the context."""


@dataclass(kw_only=True)
class ReferenceConfig(WorkersConfig, FrozenConfig):
    """The frozen model that the KL penalty anchors the policy to."""

    model: str | None = None  # type: ignore[assignment]
    """Hub name, model folder or LoRA adapter folder. Null: the initial policy."""
    share_policy: bool = False
    """With a LoRA policy: use the policy's workers with the adapters off, and load no copy."""
    charge_odd_splits: bool = False
    """With another vocabulary: charge for tokens that the policy's tokenizer would not choose."""
    on_overflow: Literal["fail", "drop"] = "fail"
    """What happens to a sample whose response does not fit the context."""


@dataclass(kw_only=True)
class RolloutConfig(WorkersConfig):
    """The engines that sample from the policy."""

    engine: Literal["auto", "vllm", "transformers"] = "auto"
    """`auto` is vLLM where a build of it for the worker's device is installed."""
    max_new_tokens: int = bounded(256, at_least=1)
    """Longest response, in policy tokens."""
    temperature: float = bounded(1.0, above=0)
    """Sampling temperature. The log-probs of policy, reference and teachers use it too."""
    top_p: float = bounded(1.0, above=0, at_most=1)
    """Sample from the likeliest tokens that hold this much probability."""
    top_k: int | None = bounded(None, at_least=1)
    """Sample from this many of the likeliest tokens, before `top_p` applies. Null: from all."""
    stop: list[str] = field(default_factory=list)
    """Strings that end a response."""
    ignore_eos: bool = False
    """Go on after an end-of-text token."""
    micro_batch_tokens: int | None = bounded(None, at_least=1)
    """Token budget of an engine's forward pass. Null: from the memory plan, or 16,384 on a CPU."""
    memory_share: float | None = bounded(None, above=0, at_most=1)
    """Share of a GPU's memory that vLLM takes. Null: from the memory plan."""
    max_sequences: int | None = bounded(None, at_least=1)
    """Sequences that an engine runs at once. Null: from the memory plan."""
    tensor_parallel: int = bounded(1, at_least=1)
    """GPUs, on one node, that each vLLM engine spans."""
    bucket_mb: float = bounded(64.0, above=0)
    """Size of the buckets in which weights travel to the engines."""
    sync_timeout: float = bounded(300.0, above=0)
    """Seconds that either side of a weight sync waits for the other."""
    engine_args: dict[str, Any] = field(default_factory=dict)
    """Passed to `vllm.LLM`. Keys that Parley sets itself are refused."""

    @property
    def token_budget(self) -> int:
        return self.micro_batch_tokens or 16384

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        for key in sorted(_VLLM_OWNED & self.engine_args.keys()):
            yield f"engine_args.{key}: Parley sets this from its own settings"
        yield from _crowding(self)
        if "" in self.stop:
            yield "stop: an empty string would end every response at once"
        if self.gpus and math.ceil(self.gpus) != self.tensor_parallel:
            yield f"gpus: {self.gpus} does not match tensor_parallel={self.tensor_parallel}"
        if self.tensor_parallel > 1 and self.engine == "transformers":
            yield "tensor_parallel: only vLLM spans GPUs. Set engine to vllm"


@dataclass(kw_only=True)
class LossConfig(Section):
    """The part of the algorithm that the trainers compute."""

    loss: str = local_file("ppo")
    """The policy's loss: `ppo`, `gspo`, `cispo`, or your own as `file.py:name`."""
    loss_args: dict[str, Any] = field(default_factory=dict)
    """Further keyword arguments for a loss of your own."""
    clip: float | None = bounded(None, above=0)
    """The probability ratio is clipped to [1 - clip, 1 + clip_high].
    Null: 0.2 in `ppo`, 0.0003 in `gspo`, and no floor in `cispo`."""
    clip_high: float | None = bounded(None, above=0)
    """Upper clipping range. Null: `clip`, or 0.0004 in `gspo` if that is null too; 4 in `cispo`."""
    dual_clip: float | None = bounded(None, above=1)
    """In `ppo`: bound on the ratio where the advantage is negative. Null: none."""
    value_clip: float | None = bounded(0.2, above=0)
    """How far a value may move from its old one within a step. Null: no clipping."""
    entropy_coef: float = bounded(0.0, at_least=0)
    """Weight of the entropy bonus."""
    kl_estimator: Literal["k1", "k2", "k3"] = "k1"
    """`k1` puts the KL penalty into the reward; `k2` and `k3` put it into the loss."""
    max_importance_weight: float = bounded(2.0, at_least=1)
    """Cap on a token's weight, trainer's probability over sampler's, where the two may differ."""
    importance_band: list[float] | None = None
    """`[low, high]`, in place of that cap: a token whose weight is outside it is masked."""

    @property
    def has_own_loss(self) -> bool:
        return ":" in self.loss

    @property
    def loss_arguments(self) -> dict[str, Any]:
        """What the loss function is called with. It has its own defaults for the rest."""
        clips = {key: getattr(self, key) for key in CLIPS if getattr(self, key) is not None}
        return clips | self.loss_args

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        for key in sorted(self.loss_args.keys() & CLIPS):
            yield f"loss_args.{key}: this is a setting of its own. Move it up beside `loss`"
        if (band := self.importance_band) is None:
            return
        if len(band) != 2 or not 0 <= band[0] < 1 < band[1]:
            yield f"importance_band: needs [low, high] with 0 <= low < 1 < high, not {band}"
        if self.max_importance_weight != LossConfig.max_importance_weight:
            yield "max_importance_weight: importance_band takes its place. Remove one of the two"
