"""What the preflight found, which is also what a run starts from."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from actors.bridge import Vocabulary
from actors.config import ModelConfig, TextConfig, TrainerConfig
from actors.errors import InputError
from actors.hub.source import ModelSource
from actors.models.heads import SavedWeights
from actors.types.shape import ModelShape
from orchestrator.checkpoint.identity import model_identity
from orchestrator.config.schema import STAGES, JobConfig, TrainConfig, trained_role
from orchestrator.config.sources import parse_sources
from orchestrator.data import Examples

USUAL_PROMPT_LIMIT = 8192  # An engine reserves memory by the limit, so it should not be vast.

HAS_CRITIC = "the use of a critic (algorithm.advantage)"
"""Its key in the identity that checkpoints hold."""


@dataclass
class RolePreflight:
    config: TextConfig
    vocabulary: Vocabulary
    shape: ModelShape | None = None
    """Known once its model has loaded without weights."""
    crossing: str = ""
    longest_prompt: int | None = None
    reworded_prompt: int = 0
    """The longest that a teacher's own `prompt_template` writes."""
    longest_example: int = 0
    """Tokens of a demonstration, or of both sides of a pair."""


@dataclass
class Preflight:
    config: JobConfig
    elsewhere: bool = False
    """The run is for another cluster, which may have weights, data and packages that we lack."""
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    roles: dict[str, RolePreflight] = field(default_factory=dict)
    identity: dict[str, Any] = field(default_factory=dict)
    """What must stay the same for as long as the run does, by config key."""
    train: Examples[Any] | None = None
    held_out: Examples[Any] | None = None
    max_prompt_tokens: int = 0
    longest_episode: int | None = None
    """The tokens that a sequence of an episode may reach."""
    _loaded: dict[tuple[Any, ...], Vocabulary] = field(default_factory=dict, repr=False)

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Note a problem and carry on, so that the user hears of all of them at once."""
        try:
            yield
        except InputError as error:
            self.add_problems(str(error))

    @contextmanager
    def if_here(self) -> Iterator[None]:
        """For a problem that another cluster need not have. There, it is only a warning."""
        try:
            yield
        except InputError as error:
            if not self.elsewhere:
                raise
            self.warnings.append(f"not checked from here: {error}")

    def reading(self, source: Any, key: str) -> AbstractContextManager[None]:
        """Rows that are not on this machine may well be on the cluster."""
        here = all(Path(each.path).expanduser().exists() for each in parse_sources(source, key))
        return nullcontext() if here else self.if_here()

    @property
    def has_shapes(self) -> bool:
        """Whether enough is known for a memory plan."""
        roles = self.config.roles().items()
        found = [self.roles.get(role) for role, each in roles if isinstance(each, ModelConfig)]
        lengths = self.max_prompt_tokens or not isinstance(self.config, TrainConfig)
        return bool(lengths) and all(each and each.shape for each in found)

    def add_problems(self, *problems: str) -> None:
        self.problems += [problem for problem in problems if problem not in self.problems]

    def add_model(self, role: str, config: TextConfig) -> Vocabulary:
        vocabulary = self._vocabulary(role, config)
        source = ModelSource.resolve(role, config)
        try:
            if isinstance(config, ModelConfig):  # Otherwise a server holds the weights.
                SavedWeights.read(source, dry=True)
        except InputError as error:
            raise InputError(f"{role}: {error}") from None
        self.roles[role] = RolePreflight(config, vocabulary)
        # No stored state depends on a teacher, or on a rewarder of another version.
        if role.startswith("teachers.") or vars(config).get("version"):
            return vocabulary
        prefix = "" if role == "model" else f"{role}."
        self.identity[f"{prefix}model"] = model_identity(source)
        self.identity[f"{prefix}model's tokenizer"] = vocabulary.fingerprint
        if isinstance(config, TrainerConfig):
            self.identity[f"{prefix}lora"] = config.lora and asdict(config.lora)
        return vocabulary

    def _vocabulary(self, role: str, config: TextConfig) -> Vocabulary:
        """Roles often have the same model, whose tokenizer then loads once."""
        key = (
            config.model,
            config.revision,
            config.template,
            config.max_length,
            repr(config.rope_scaling),
            config.trust_remote_code,
        )
        if key in self._loaded:
            return replace(self._loaded[key], role=role)
        self._loaded[key] = Vocabulary.load(role, config, getattr(config, "add_tokens", []))
        return self._loaded[key]

    @property
    def stage(self) -> str:
        return next(name for name, schema in STAGES.items() if isinstance(self.config, schema))

    def provenance(self) -> dict[str, Any]:
        """The part of a checkpoint's manifest that says what was trained, and on what."""
        trained = self.config.policy if isinstance(self.config, TrainConfig) else self.config
        assert isinstance(trained, TrainerConfig)
        assert self.train is not None
        role = trained_role(self.stage)
        local = Path(trained.model).expanduser()
        model = {
            "model": str(local.absolute()) if local.exists() else str(trained.model),
            "revision": trained.revision,
            "template": trained.template and self.roles[role].vocabulary.tokenizer.chat_template,
            "trust_remote_code": trained.trust_remote_code,
            "lora": trained.lora and asdict(trained.lora),
            "rope_scaling": trained.rope_scaling and asdict(trained.rope_scaling),
            "add_tokens": getattr(trained, "add_tokens", []),
        }
        identity, data = self.identity, self.train.digest()
        return {"stage": self.stage, "model": model, "identity": identity, "data": data}

    def compare(self, manifest: Mapping[str, Any]) -> None:
        """Add what stands against resuming from a checkpoint with this manifest."""
        place = "checkpoint.uri" if self.config.checkpoint.uri else "run.dir"
        if (stage := manifest["stage"]) != self.stage:
            self.add_problems(f"{place}: it holds a `parley {stage}` run. Choose another.")
            return
        for key, before in manifest["identity"].items():
            if (now := self.identity.get(key, before)) != before:
                self.add_problems(f"{self._change(key, before, now)}, or choose another {place}.")
        assert self.train is not None
        if manifest["data"] != self.train.digest():
            self.warnings.append(
                f"data.train has changed since step {manifest['step']}. "
                "The run goes on from that step's position in the new data."
            )

    def _change(self, key: str, before: object, now: object) -> str:
        """What differs, and how to undo it."""
        if key != HAS_CRITIC:
            return f"{key}: the run began with {before}, and now has {now}. Put it back"
        found = f"algorithm.advantage: the run began {'with' if before else 'without'} a critic"
        if before:
            return f"{found}, and now has none. Put the estimator back"
        hint = " (reinforce++, by default, with teachers alone)"
        taught = isinstance(self.config, TrainConfig) and self.config.teachers
        return f"{found}, and now has one. Set it to the run's estimator{hint if taught else ''}"
