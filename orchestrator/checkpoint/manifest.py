"""What a manifest must hold. It has the other files' checksums, and none of its own."""

from dataclasses import asdict
from typing import Any, Literal, Self

from pydantic import BaseModel, TypeAdapter, model_validator

from actors.config import TrainerConfig
from orchestrator.checkpoint.best import Best
from orchestrator.config.schema import trained_role

_BEST, _TRAINER = TypeAdapter(Best), TypeAdapter(TrainerConfig)


class _Counters(BaseModel, strict=True):
    updates: int
    loss_scale: dict[str, Any]
    dtype: Literal["fp32", "bf16", "fp16"]


class Manifest(BaseModel, strict=True):
    format: int
    step: int
    best: dict[str, Any] | None
    stage: Literal["train", "sft", "rm"]
    model: dict[str, Any]
    identity: dict[str, Any]
    data: str
    trainers: dict[str, _Counters]
    files: dict[str, str]

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        """Raises KeyError or TypeError too, which are as good a sign of damage."""
        if self.best:
            _BEST.validate_python(asdict(Best.from_json(self.best)))
        model = dict(self.model)
        TypeAdapter(list[str]).validate_python(model.pop("add_tokens"))
        _TRAINER.validate_python(model, extra="forbid")
        role = trained_role(self.stage)
        began_as = self.identity["policy.model" if role == "policy" else "model"]
        saved = {name.partition("/")[0] for name in self.files if "/weights-" in name}
        if not (isinstance(began_as, str) and {"model", "lora"} <= model.keys()):
            raise ValueError("it does not say which model was trained")
        if not {role, *saved} <= self.trainers.keys():
            raise ValueError("it lacks a trainer")
        return self
