"""What a run's own settings put on a node's host, beside the roles' tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from actors.storage.objects import PART
from actors.storage.uri import is_uri
from orchestrator.config.schema import InMemory, JobConfig
from orchestrator.plan.memory import GIB, Footprint, Parts, Phase

BACKUP_SHARE = 1 / 4
"""Of a node's memory: the most that `checkpoint.in_memory: auto` takes."""
_SPARE = 0.5 * GIB  # A process that has imported torch, transformers and DeepSpeed.
_UPLOAD = 3 * PART  # One part, and the copies that the store's client makes of it.


@dataclass(frozen=True)
class HostUse:
    in_memory: InMemory = "never"
    warm_spares: bool = False
    uploads: bool = False

    @classmethod
    def of(cls, config: JobConfig) -> Self:
        saving = config.checkpoint
        return cls(saving.in_memory, config.run.warm_spares, is_uri(saving.uri or ""))

    def parts(self, workers: Sequence[Footprint], memory: float | None, phase: Phase) -> Parts:
        """For these `workers` on a node with so much `memory`. None: that is not known."""
        backups = sum(each.backups for each in workers)
        fits = self.in_memory == "auto" and backups <= BACKUP_SHARE * (memory or 0)
        saving = sum(phase == "save" and phase in each.phases for each in workers)
        parts = {
            "in-memory checkpoints": backups * (fits or self.in_memory == "always"),
            "warm spares": _SPARE * len(workers) * self.warm_spares,
            "uploads": _UPLOAD * saving * self.uploads,
        }
        return {name: size for name, size in parts.items() if size}
