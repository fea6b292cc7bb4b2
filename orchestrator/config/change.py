"""A change to a running job's settings: as it is sent, and the config that it leads to."""

import json
import pkgutil
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Self, TypeVar

import yaml

from actors.config import WorkersConfig
from actors.errors import InputError
from actors.rewards import kinds, rewarder_class
from actors.rewards.rules.builtin import RULES
from orchestrator.config import bundles, scalars
from orchestrator.config.differences import Difference, differences
from orchestrator.config.environment import as_written
from orchestrator.config.files import locate
from orchestrator.config.loader import load, plain
from orchestrator.config.schema import JobConfig, TrainConfig

C = TypeVar("C", bound=JobConfig)

_RATES = ("lr", "schedule", "warmup_steps", "decay_steps")
_IDENTITY = ("model", "revision", "lora*")
_OF_ANY_STAGE = ("run.steps", "eval.every", "checkpoint.every")
_OF_PPO = (
    "rewards.*",
    *(f"{role}.{key}" for role in ("policy", "critic") for key in _RATES),
    "critic.head_lr",
    *(f"algorithm.kl_{key}" for key in ("coef", "target", "horizon", "budget")),
    *(f"{part}.{key}" for part in ("rollout", "eval") for key in ("temperature", "top_p", "top_k")),
    *("eval.samples_per_prompt", "eval.pass_scores"),
)
_OF_A_CHECKPOINT = [
    role + key for role in ("", "policy.", "critic.", "reference.") for key in _IDENTITY
]
"""What a resume cannot change either."""
_MIXING = {"weight", "normalize", "clip"}
"""A rewarder's settings that its workers never read."""
_OF_ANY_KIND = _MIXING | {"where", "on_error"}
_SAME_SCORES = _OF_ANY_KIND | {
    *(setting.name for setting in fields(WorkersConfig)),
    *("deadline", "concurrency", "retries", "request_timeout", "requests_per_second"),
    *("wait_for_server", "api_key_env", "micro_batch_tokens", "on_overflow"),
}


@dataclass(frozen=True)
class Change:
    overrides: Sequence[str]
    files: bundles.Files

    @classmethod
    def of(cls, overrides: Sequence[str]) -> Self:
        """With the files on this machine that the overrides name."""
        if not overrides or not all(each.find("=") > 0 for each in overrides):
            raise InputError("give each setting as key=value, as in policy.lr=5e-7")
        sent, files = list(overrides), dict[str, bytes]()
        for name, settings in _stated_rewarders(overrides).items():
            for key, text in _paths(settings or {}):
                path, colon, function = text.rpartition(":")
                is_code = path.endswith(".py")
                place, members = bundles.bundle(path if is_code else text)
                if (value := place + colon + function if is_code else place) != text:
                    sent.append(f"rewards.{name}.{key}={as_written(value)}")
                    files |= members
            model = settings.get("model") if settings and settings.get("kind") != "judge" else None
            if isinstance(model, str) and (folder := locate(model, [Path()])):
                sent.append(f"rewards.{name}.model={as_written(str(folder.absolute()))}")
        if sum(map(len, files.values())) > bundles.LIMIT_MIB * 2**20:
            raise InputError(
                f"a change carries at most {bundles.LIMIT_MIB} MiB of files. Divide it"
            )
        return cls(sent, files)

    def encode(self) -> bytes:
        return json.dumps({"set": self.overrides, "files": encoded(self.files)}).encode()

    @classmethod
    def decode(cls, content: bytes) -> Self:
        request = json.loads(content)
        return cls(request["set"], decoded(request["files"]))

    def applied_to(self, config: C, folder: Path, number: int) -> C:
        """Raises if a running job cannot take it. `number` counts the run's changes."""
        settings, stated = plain(config), _stated_rewarders(self.overrides)
        present = settings.get("rewards")
        for name, own in stated.items() if present is not None else ():
            if own is None and name not in present:
                names = ", ".join(present) or "no rewarders"
                raise InputError(f"rewards.{name}: there is none. The run has {names}")
            if own and name in present and own.get("kind") not in (None, present[name]["kind"]):
                present[name] = {key: present[name][key] for key in _OF_ANY_KIND}
        changed = load(type(config), settings, self.overrides)
        bundles.anchor(changed, folder)
        found = differences(config, changed)
        if problems := list(_refusals(config, found)):
            raise InputError.listing(problems)
        if isinstance(changed, TrainConfig):
            for name in _rewarders(found, _SAME_SCORES) & changed.rewards.keys():
                rewarder = changed.rewards[name]
                if f"rewards.{name}.version" not in found:
                    rewarder.version = max(rewarder.version + 1, number)
        return changed


def encoded(files: bundles.Files) -> dict[str, str]:
    return {name: b64encode(content).decode() for name, content in files.items()}


def decoded(files: Mapping[str, str]) -> bundles.Files:
    return {name: b64decode(text) for name, text in files.items()}


def rewarders_to_start(before: TrainConfig, after: TrainConfig) -> list[str]:
    return sorted(_rewarders(differences(before, after), _MIXING) & after.rewards.keys())


def _rewarders(changed: Iterable[str], apart_from: set[str]) -> set[str]:
    """Those that have changed in more than these settings."""
    paths = (key.split(".") for key in changed if key.startswith("rewards."))
    return {name for _, name, *rest in paths if not apart_from.intersection(rest[:1])}


def _refusals(config: JobConfig, found: Mapping[str, Difference]) -> Iterator[str]:
    live = _OF_ANY_STAGE + (_OF_PPO if isinstance(config, TrainConfig) else _RATES)
    anew = "Stop the run, and resume it with the new value"
    for key, (before, after) in found.items():
        if not any(fnmatchcase(key, pattern) for pattern in live):
            way = "Use `parley scale`" if key.rpartition(".")[2] == "workers" else anew
            if any(fnmatchcase(key, pattern) for pattern in _OF_A_CHECKPOINT):
                way = "That takes a new run, with another run.dir"
            yield f"{key}: this cannot change while the run goes on. {way}"
        elif key.startswith("critic.") and "critic" not in config.roles():
            yield f"{key}: this run has no critic"
        elif key == "algorithm.kl_coef" and not (before and after):
            yield f"{key}: going to or from 0 would end or start the reference. {anew}"


def _stated_rewarders(overrides: Sequence[str]) -> dict[str, dict[str, Any] | None]:
    """What the overrides alone say about each. None: it is to go."""
    stated: dict[str, dict[str, Any] | None] = {}
    for key, _, text in (each.partition("=") for each in overrides):
        value: Any = text
        with suppress(yaml.YAMLError, ValueError, RecursionError):  # The run says what is wrong.
            value = scalars.parse(text)
        for name in reversed(key.split(".")):
            value = {name: value}
        named = value.get("rewards")
        for name, own in named.items() if isinstance(named, dict) else ():
            if own is None or isinstance(own, dict):
                stated[name] = None if own is None else (stated.get(name) or {}) | own
    return stated


def _paths(settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Those that may name local files. Only the run knows the kind of a rewarder that it has."""
    built_in = [module.name for module in pkgutil.iter_modules(kinds.__path__)]
    names = [str(settings["kind"])] if "kind" in settings else built_in
    texts = {k: v for k, v in settings.items() if isinstance(v, str) and v not in RULES}
    for name in names if texts else ():
        with suppress(InputError):  # The cluster may have a package that this machine lacks.
            for setting in fields(rewarder_class(name).Config):
                if setting.metadata.get("local_file") and setting.name in texts:
                    yield setting.name, texts.pop(setting.name)
