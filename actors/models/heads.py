"""Finding a scoring head in a checkpoint, from its header, whichever tool saved it."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from actors.errors import InputError
from actors.hub import files
from actors.hub.source import ModelSource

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
    dry: bool
    """Only headers are read, and models are built on the meta device."""

    @classmethod
    def read(cls, source: ModelSource, *, dry: bool = False) -> "SavedWeights":
        groups = []
        if source.adapter:
            groups += [
                files.weight_files(source.adapter, source.adapter_revision, stem)
                for stem in ("value_head", "adapter_model")
            ]
        groups.append(files.weight_files(source.base, source.revision, "value_head"))
        layers = [(paths, files.read_shapes(paths)) for paths in groups if paths]
        paths = files.weight_files(source.base, source.revision, download=not dry)
        shapes = (
            files.read_shapes(paths) if paths else files.remote_shapes(source.base, source.revision)
        )
        return cls(source, [*layers, (paths, shapes)], dry)

    @property
    def shapes(self) -> files.Shapes:
        """Of the base model's own files."""
        return self.layers[-1][1]

    @property
    def complete(self) -> bool:
        return bool(self.shapes)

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
        """Keys that look like part of a head, in a layout that we know or not.

        What lies inside a numbered layer, such as a router's scores, belongs to the backbone.
        """
        return [key for key in self.keys if _HEAD_LIKE.search(re.sub(r"\.\d+\..*", "", key))]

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
                outputs = shape[0] if len(shape) > 1 else 1
                return SavedHead(paths, found[0], outputs, shape[-1])
        return None

    def outputs(self, role: str) -> int | None:
        """How many numbers the saved head gives. None if there is no head that we know."""
        source = self.source
        if head := self.head(role):
            return head.outputs
        # Encoders and remote code name their heads freely. Loading finds any weight they lack.
        if source.trust_remote_code and source.own_scorer:
            return int(source.config.num_labels) if self.labelled else 1
        declared = any("SequenceClassif" in name for name in source.config.architectures or ())
        if declared and (not self.complete or not source.causal):
            return int(source.config.num_labels)
        return None

    @property
    def labelled(self) -> bool:
        """Two unnamed labels are only the config's default: the head may well have one output."""
        return list(self.source.config.id2label.values()) != ["LABEL_0", "LABEL_1"]

    def no_head(self, role: str) -> str:
        name = self.source.adapter or self.source.base
        if self.source.own_scorer and not self.source.trust_remote_code:
            return (
                f"{role}: the head of {name!r} is defined by Python code of its own. "
                "Read that code, then set trust_remote_code=true for this role"
            )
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
    width: int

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
