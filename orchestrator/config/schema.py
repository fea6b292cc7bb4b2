"""The configs that commands take, composed from the roles' own sections."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from actors.config import (
    CriticConfig,
    PolicyConfig,
    ReferenceConfig,
    RolloutConfig,
    TextConfig,
    TrainerConfig,
    WorkersConfig,
)
from actors.environments import EnvironmentConfig
from actors.errors import InputError
from actors.rewards import RewarderConfig
from actors.settings import REQUIRED, Section, bounded, home_problem
from actors.storage import Location, locate
from actors.storage.uri import TIMEOUT, is_uri, uri_problem
from actors.teachers.config import TeacherConfig
from orchestrator.config.algorithm import AlgorithmConfig
from orchestrator.config.data import DataConfig, ExampleConfig, PromptConfig

REWARD_SUMMARIES = ("mean", "std", "dropped", "unscored")
"""The metrics under `reward/` that are of all rewarders together, and so can name none."""
LOGGERS = ("mlflow", "prometheus", "tensorboard", "wandb")
ENVIRONMENT = "environment"
"""The name of the environment's reward among the rewarders'."""
InMemory = Literal["auto", "always", "never"]


@dataclass(kw_only=True)
class RunConfig(Section):
    """The run as a whole."""

    dir: str = REQUIRED
    """The run folder. Without `checkpoint.uri`, every node that trains must see it."""
    steps: int = bounded(100, at_least=1, at_most=2**63 - 1)
    """The last step. Raise it to extend a finished run."""
    seed: int = bounded(0, at_least=0, at_most=2**32 - 1)
    """Decides data order, sampling and new weights."""
    address: str | None = None
    """A Ray cluster to join. Null: the one that runs this job, or else an embedded one."""
    in_process: bool = False
    """For debugging: no Ray, and one worker for each role, in this process. Breakpoints work."""
    max_retries: int = bounded(3, at_least=0)
    """Recoveries in a row that may fail before the run does."""
    warm_spares: bool = False
    """Keep a second process for each worker, with its imports done, to take over if it dies."""
    wait_for_nodes: float | None = bounded(None, at_least=0)
    """Seconds to wait for room on the cluster. Null: none. Set it if the cluster autoscales."""
    logged_samples: int = bounded(64, at_least=0)
    """Most samples of one step that go to `samples.jsonl`."""
    inspected_samples: int = bounded(4, at_least=0, at_most=64)
    """Samples of one PPO step that are stored action by action, for `parley inspect`."""
    loggers: list[str] = field(default_factory=list)
    """Also send the metrics to `mlflow`, `prometheus`, `tensorboard` or `wandb`."""
    metrics_port: int = bounded(9464, at_least=1024, at_most=65535)
    """With the `prometheus` logger: where an embedded Ray serves the metrics, on loopback."""

    def problems(self) -> Iterator[str]:
        if is_uri(self.dir):
            yield "dir: it is a folder on the driver's disk. Give the bucket as checkpoint.uri"
        if problem := home_problem(self.dir):
            yield f"dir: {problem}"
        for name in sorted(set(self.loggers) - set(LOGGERS)):
            yield f"loggers: {name!r} is none of {', '.join(LOGGERS)}"
        if self.in_process and "prometheus" in self.loggers:
            yield "loggers: Ray serves the metrics for prometheus, and run.in_process has no Ray"


@dataclass(kw_only=True)
class CheckpointConfig(Section):
    """Resumable state. A run also saves when it ends, is stopped, or resizes a trainer."""

    every: int = bounded(10, at_least=0)
    """Steps between checkpoints. 0: on the way, only that of a new best evaluation."""
    keep: int = bounded(2, at_least=1)
    """How many of the newest stay. The best one by evaluation stays as well."""
    in_memory: InMemory = "auto"
    """Also keep each step's state in host memory, so that a trainer's death costs one step at
    most. `auto`: if that fits a quarter of each node's memory, and a tenth of the time."""
    uri: str | None = None
    """Where checkpoints, the run's records and the final model go: `s3://bucket/run`, `gs://`,
    `az://`, or an absolute path. No two nodes then need a common disk. Null: `run.dir`."""
    timeout: float = bounded(TIMEOUT, above=0, at_most=86400)
    """Seconds that one request to `uri` may take. It carries up to 32 MiB, and gets six tries."""

    def problems(self) -> Iterator[str]:
        if self.uri is None or self.uri.startswith("/"):
            return
        if not is_uri(self.uri):
            yield "uri: give a URI such as s3://bucket/run, or an absolute path"
        elif problem := uri_problem(self.uri):
            yield f"uri: {problem}"


@dataclass(kw_only=True)
class EvalConfig(Section):
    """Evaluation on held-out data: before the first step, on the way, and after the last."""

    every: int = bounded(10, at_least=1)
    """Steps between evaluations."""
    rows: int = bounded(256, at_least=1)
    """Most rows to use. They are the same ones each time."""
    samples_per_prompt: int = bounded(1, at_least=1, at_most=1024)
    """PPO: responses to each prompt, and so the largest k of pass@k."""
    temperature: float | None = bounded(None, at_least=0)
    """PPO: sampling temperature. 0 is greedy. Null: `rollout.temperature`."""
    top_p: float | None = bounded(None, above=0, at_most=1)
    """PPO: sample from the likeliest tokens that hold this much. Null: `rollout.top_p`."""
    top_k: int | None = bounded(None, at_least=0)
    """PPO: sample from this many of the likeliest tokens. 0: from all. Null: `rollout.top_k`."""
    group_by: str | None = None
    """PPO: a column, each of whose values gets figures of its own. Dots lead into nested ones."""
    pass_scores: dict[str, float] = field(default_factory=dict)
    """PPO: the least score with which a response passes, by rewarder, as in `{tests: 1}`.
    Empty: 1 from each rewarder with a positive weight, apart from reward models and `length`."""


@dataclass(kw_only=True)
class JobConfig(Section):
    """What every stage has."""

    run: RunConfig = field(default_factory=RunConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)

    def store(self) -> Location:
        """Where the run's checkpoints are. An object store has to answer."""
        if self.checkpoint.uri is None:
            return Path(self.run.dir).expanduser().absolute()
        return locate("checkpoint.uri", self.checkpoint.uri, self.checkpoint.timeout)

    def roles(self) -> dict[str, WorkersConfig]:
        """The roles that start workers, by name."""
        raise NotImplementedError


@dataclass(kw_only=True)
class RewardsConfig(Section):
    """The rewarders."""

    rewards: dict[str, RewarderConfig] = field(default_factory=dict)
    """The rewarders, by names of your choice. The weighted sum of their scores is the reward."""

    @property
    def needs_rewarder(self) -> bool:
        return True

    def problems(self) -> Iterator[str]:
        if self.needs_rewarder and not self.rewards:
            yield "rewards: there is none. Add one, such as {mine: {kind: model, model: NAME}}"
        for name in self.rewards:
            if not name.replace("-", "_").isidentifier() or name in REWARD_SUMMARIES:
                taken = ", ".join(REWARD_SUMMARIES)
                yield f"rewards.{name}: a name has letters, digits, - and _, and is none of {taken}"


@dataclass(kw_only=True)
class ScoreConfig(RewardsConfig):
    """What `score` and `serve` take from a run's config, to read prompts as training does."""

    data: PromptConfig = field(default_factory=PromptConfig)
    policy: TextConfig | None = None


@dataclass(kw_only=True)
class TrainConfig(JobConfig, RewardsConfig):
    """A PPO run."""

    data: DataConfig = field(default_factory=DataConfig)
    policy: PolicyConfig = field(default_factory=PolicyConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    reference: ReferenceConfig = field(default_factory=ReferenceConfig)
    critic: CriticConfig = field(default_factory=CriticConfig)
    algorithm: AlgorithmConfig = field(default_factory=AlgorithmConfig)
    environment: EnvironmentConfig | None = None
    teachers: dict[str, TeacherConfig] = field(default_factory=dict)
    """Models to distil, by names of your choice. One with a `url` is behind a server. With teachers
    and no reward, `algorithm.advantage` defaults to `reinforce++` and `algorithm.kl_coef` to 0."""

    @staticmethod
    def with_implied(settings: Any) -> Any:
        """With teachers alone, no reference starts unless asked for. A critic is then refused."""

        def given(key: str) -> dict[str, Any]:
            section = settings.get(key) if isinstance(settings, dict) else None
            named = section.items() if isinstance(section, dict) else ()
            return {name: value for name, value in named if value is not None}

        rewarded = given("rewards") or given("environment").get("kind") not in (None, "tools")
        if rewarded or not given("teachers"):
            return settings
        implied: dict[str, Any] = {} if given("critic") else {"advantage": "reinforce++"}
        if not (given("reference") or given("algorithm").keys() & {"kl_target", "kl_budget"}):
            implied["kl_coef"] = 0.0
        stated = settings.get("algorithm") or {}
        return settings | {"algorithm": implied | stated} if isinstance(stated, dict) else settings

    def __post_init__(self) -> None:
        """A role that stands for the policy's model reads text as the policy does."""
        defaults = PolicyConfig()
        for role in (self.reference, self.critic):
            if role.model is None:
                role.model = self.policy.model
                for key in _TEXT_SETTINGS:
                    if getattr(role, key) == getattr(defaults, key):
                        setattr(role, key, getattr(self.policy, key))

    def roles(self) -> dict[str, WorkersConfig]:
        roles: dict[str, WorkersConfig] = {"rollout": self.rollout, "policy": self.policy}
        if self.algorithm.kl_coef and not self.reference.share_policy:
            roles["reference"] = self.reference
        if self.algorithm.needs_critic:
            roles["critic"] = self.critic
        if self.environment:
            roles["environment"] = self.environment
        roles |= {f"teachers.{name}": each for name, each in self.teachers.items()}
        return roles | {f"rewards.{name}": each for name, each in self.rewards.items()}

    @property
    def needs_rewarder(self) -> bool:
        return not (self.environment_rewards or self.teachers)

    @property
    def environment_rewards(self) -> bool:
        return self.environment is not None and self.environment.kind != "tools"

    @property
    def has_reward(self) -> bool:
        return bool(self.rewards) or self.environment_rewards

    @property
    def credits_log_ratios(self) -> bool:
        """Whether advantages depend on the policy's log-probs."""
        return self.algorithm.kl_is_reward or bool(self.teachers)

    @property
    def reward_terms(self) -> dict[str, RewarderConfig]:
        """The rewarders, and the environment as one more."""
        if self.environment is None:
            return self.rewards
        own = RewarderConfig(kind=ENVIRONMENT, on_error=self.environment.on_error)
        return {ENVIRONMENT: own, **self.rewards}

    def problems(self) -> Iterator[str]:
        yield from RewardsConfig.problems(self)
        if self.environment and ENVIRONMENT in self.rewards:
            yield f"rewards.{ENVIRONMENT}: the environment's own reward has that name. Rename it"
        algorithm, data = self.algorithm, self.data
        for name in self.teachers:
            if not name.replace("-", "_").isidentifier():
                yield f"teachers.{name}: a name has letters, digits, - and _"
        if self.teachers and algorithm.needs_critic and not self.has_reward:
            causes = "`advantage: gae` and any `critic` section"
            key = "use_critic" if algorithm.use_critic else "advantage"
            yield (
                f"algorithm.{key}: with teachers and no reward, a critic has nothing to predict, "
                "and the policy would train on its noise. "
                f"Remove {'it' if algorithm.use_critic else causes}, or add a reward"
            )
        if self.teachers and algorithm.drop_ties:
            yield "algorithm.drop_ties: a group that ties still learns from teachers. Remove it"
        if algorithm.compares_samples and data.samples_per_prompt < 2:
            yield (
                f"data.samples_per_prompt: {algorithm.advantage} compares the samples of a "
                "prompt with each other, so it needs at least 2"
            )
        if algorithm.minibatches > (samples := data.prompts_per_step * data.samples_per_prompt):
            yield f"algorithm.minibatches: a step has only {samples} samples to divide. Lower it"
        for name in sorted(self.eval.pass_scores.keys() - self.reward_terms.keys()):
            known = ", ".join(self.reward_terms)
            yield f"eval.pass_scores.{name}: there is no such rewarder. Use one of {known}"
        if (self.eval.temperature or 0) > 2 * self.rollout.temperature:  # vLLM takes their ratio.
            yield "eval.temperature: it may be at most twice rollout.temperature. Lower it"
        if (self.policy.gpus == 0) != (self.rollout.gpus == 0):
            yield "rollout.gpus: weights cannot travel between a CPU and a GPU. Match policy.gpus"
        if self.reference.share_policy and not self.policy.lora:
            yield "reference.share_policy: only policy.lora leaves the initial weights in place"
        if self.reference.share_policy and self.reference.model != self.policy.model:
            yield "reference.share_policy: the reference is then the policy's model. Unset its own"
        if self.rollout.ignore_eos and algorithm.unfinished_penalty and not self.rollout.stop:
            yield "algorithm.unfinished_penalty: with rollout.ignore_eos no response can finish"


_TEXT_SETTINGS = [setting.name for setting in fields(TextConfig) if setting.name != "model"]


@dataclass(kw_only=True)
class SupervisedConfig(JobConfig, TrainerConfig):
    """A stage with one model, whose settings stand at the top level."""

    data: ExampleConfig = field(default_factory=ExampleConfig)
    lr: float = bounded(1e-5, at_least=0)
    """Peak learning rate."""

    def roles(self) -> dict[str, WorkersConfig]:
        return {"model": self}

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        usual = EvalConfig(every=self.eval.every, rows=self.eval.rows)
        for key, value in vars(self.eval).items():
            if value != getattr(usual, key):
                yield f"eval.{key}: only PPO's evaluation samples and scores responses. Remove it"


@dataclass(kw_only=True)
class SftConfig(SupervisedConfig):
    """Supervised fine-tuning."""

    add_tokens: list[str] = field(default_factory=list)
    """New tokens. The tokenizer and the embedding grow together."""


@dataclass(kw_only=True)
class RmConfig(SupervisedConfig):
    """Reward-model training."""

    margin: float = bounded(0.0, at_least=0)
    """By how much the chosen response should win, for pairs without a `margin` column."""
    center: bool = True
    """Store the mean score with the model, for PPO to subtract."""


STAGES: dict[str, type[JobConfig]] = {"train": TrainConfig, "sft": SftConfig, "rm": RmConfig}


def trained_role(stage: str) -> str:
    """The role whose model the stage is run for, which also names that model's folder."""
    return "policy" if stage == "train" else "model"


def schema_of(stage: str) -> type[JobConfig]:
    if stage not in STAGES:
        raise InputError(f"there is no stage {stage!r}. The stages are {', '.join(STAGES)}")
    return STAGES[stage]
