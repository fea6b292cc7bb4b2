"""Finding a scoring head in a checkpoint, from its header, whichever tool saved it."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from actors.errors import InputError
from actors.models import files
from actors.models.source import ModelSource

WRAPPER = r"^(?:rwtransformer|rwtranrsformer|pretrained_model)\."
"""What DeepSpeed-Chat, in both its spellings, and TRL put before the backbone's keys."""

_ADAPTER_PREFIX = "base_model.model."
_LINEAR_HEAD = re.compile(r"(score|value_head|reward_head|v_head|v_head\.summary)\.weight")
_HEAD_LIKE = re.compile(r"score|value_head|reward|v_head|classif|regression")
_POOLED_HEAD = re.compile(r"(classifier|classification_head)(\.out_proj)?\.weight")


@dataclass(frozen=True)
class SavedWeights:
    """The tensors of a model, its adapter and any separate head, by name and shape."""

    source: ModelSource
    layers: list[tuple[list[Path], files.Shapes]]
    """Files and their contents. A head in an earlier entry overrides one in a later entry."""

    @classmethod
    def read(cls, source: ModelSource, *, download: bool = True) -> "SavedWeights":
        """Without `download`, a hub model's large files are used only if they are cached."""
        groups = []
        if source.adapter:
            groups += [
                files.weight_files(source.adapter, s) for s in ("value_head", "adapter_model")
            ]
        groups.append(files.weight_files(source.base, "value_head"))
        layers = [(paths, files.read_shapes(paths)) for paths in groups if paths]
        paths = files.weight_files(source.base, download=download)
        shapes = files.read_shapes(paths) if paths else files.remote_shapes(source.base)
        return cls(source, [*layers, (paths, shapes)])

    @property
    def complete(self) -> bool:
        return bool(self.layers[-1][1])

    @property
    def keys(self) -> list[str]:
        return [key.removeprefix(_ADAPTER_PREFIX) for _, shapes in self.layers for key in shapes]

    @property
    def adapter_keys(self) -> set[str]:
        keys = (key for _, shapes in self.layers for key in shapes)
        return {
            key.removeprefix(_ADAPTER_PREFIX) for key in keys if key.startswith(_ADAPTER_PREFIX)
        }

    @property
    def wrapped(self) -> bool:
        return any(re.match(WRAPPER, key) for key in self.keys)

    @property
    def head_keys(self) -> list[str]:
        """Keys that look like part of a head, in a layout that we know or not."""
        return [key for key in self.keys if _HEAD_LIKE.search(key)]

    @property
    def summary(self) -> str:
        """The keys for a message: those like a head first, and numbered layers as one."""
        names = [*self.head_keys, *(re.sub(r"\.\d+\..*", ".*", key) for key in self.keys)]
        return ", ".join(list(dict.fromkeys(names))[:12])

    def head(self, role: str) -> "SavedHead | None":
        pattern = _LINEAR_HEAD if self.source.causal else _POOLED_HEAD
        for paths, shapes in self.layers:
            found = [key for key in shapes if pattern.fullmatch(key.removeprefix(_ADAPTER_PREFIX))]
            if len(found) > 1:
                raise InputError(
                    f"{role}: {self.source.base!r} has several heads: {', '.join(found)}. "
                    "Save it with only the one that was trained"
                )
            if found:
                shape = shapes[found[0]]
                return SavedHead(paths, found[0], shape[0] if len(shape) > 1 else 1)
        return None

    def outputs(self, role: str) -> int | None:
        """How many numbers the saved head gives. None if there is no head that we know."""
        if head := self.head(role):
            return head.outputs
        # Encoders and remote code name their heads freely. Loading finds any weight they lack.
        declared = any("SequenceClassif" in name for name in self.source.config.architectures or ())
        if declared and (not self.complete or not self.source.causal or self.source.remote_code):
            return int(self.source.config.num_labels)
        return None

    def no_head(self, role: str) -> str:
        name = self.source.adapter or self.source.base
        return (
            f"{role}: {name!r} has no scoring head that Parley knows, so its scores would be "
            f"random. Keys found: {self.summary}. Give a sequence classifier, or a model with one "
            "linear layer named score, value_head, reward_head or v_head; `parley rm` trains one"
        )


@dataclass(frozen=True)
class SavedHead:
    paths: list[Path]
    key: str
    outputs: int

    def tensors(self) -> tuple[Any, Any]:
        """The weight, [outputs, width], and the bias or None."""
        bias = self.key.removesuffix("weight") + "bias"
        tensors = files.read_tensors(self.paths, {self.key, bias})
        return tensors[self.key].reshape(self.outputs, -1), tensors.get(bias)


def label_index(role: str, config: Any, outputs: int, label: str | None) -> int | None:
    """Which of a head's outputs is the score. None: its only one."""
    if outputs == 1:
        if label is not None:
            raise InputError(
                f"{role}.label: the model has one output, which is its score. Remove {label!r}"
            )
        return None
    names = config.id2label if config.num_labels == outputs else {}
    labels = [str(names.get(index, f"LABEL_{index}")) for index in range(outputs)]
    if label not in labels:
        found = "a classifier needs a label" if label is None else f"there is no label {label!r}"
        raise InputError(f"{role}.label: {found}. Set it to one of: {', '.join(labels)}")
    return labels.index(label)
