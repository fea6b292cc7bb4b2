"""One rank of a role that trains. A role adds its encoding and its loss."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from actors.bridge import Floats, Tokens, Vocabulary
from actors.config import TrainerConfig
from actors.errors import DataLost, InputError, RunError
from actors.models.features import Standardizer, sample_sequences
from actors.models.placement import resolve_dtype
from actors.models.ragged import Outputs
from actors.progress import report_progress
from actors.rendezvous import World
from actors.storage import Location
from actors.training import backup
from actors.training.engine import NonFiniteGradient, TrainingEngine, runs_here
from actors.training.micro_batch import MicroBatch
from actors.training.shards import MOMENTS, STANDARDIZER, WEIGHTS, Part, Slice
from actors.training.ulysses import Ulysses
from actors.types.batches import Update
from actors.types.held import Held

T = TypeVar("T")
Loss = Callable[[list[int], Any], Mapping[str, Tensor]]
"""From a micro-batch's example indices and the model's output to weighted sums, by name.
The one named "loss" is minimised."""


class Trainer:
    def __init__(
        self,
        role: str,
        model: Any,
        config: TrainerConfig,
        world: World,
        head_lr: float | None = None,
    ) -> None:
        if not runs_here(config):
            raise InputError(f"{role}.dtype: this device cannot train in fp16. Use fp32 or bf16.")
        self.role = role
        self.model = model
        self.config = config
        self.meter = model.meter
        self.updates = 0
        """Optimizer steps since it started or loaded a checkpoint."""
        self.engine = TrainingEngine(
            model, _parameter_groups(model, config, head_lr), config, world
        )
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._saving: Future[dict[str, str]] | None = None
        self._kept: dict[bytes, Any] = {}
        """The last forward pass, with its graph, by its input."""
        # With run.in_process a role has one rank, whatever its settings say.
        if (ranks := min(config.sequence_parallel, world.size)) > 1:
            model.group = Ulysses(ranks, config.timeout)
        model.probe(self.engine.sparingly)
        model.require_split(role, ranks)

    def _standardize(self, vocabulary: Vocabulary, fit: Callable[[Tensor], Standardizer]) -> None:
        """Fit a new head's input to the backbone as it is before training."""
        sequences = sample_sequences(vocabulary.tokenizer, vocabulary.context)
        states = self.model.sample_states(self.engine.sparingly, sequences)
        self.model.standardizer = fit(self.engine.broadcast(states))

    def set_rates(self, lr: float, head_lr: float | None = None) -> None:
        """The peaks, from the next update on."""
        for group in self.engine.parameter_groups:
            group["peak_lr"] = head_lr if group["is_head"] else lr

    def notes(self) -> list[str]:
        notes: list[str] = self.model.notes()
        return notes

    def precision(self) -> str:
        """What `dtype` comes to on this device."""
        names = ("fp32", "bf16", "fp16")
        return next(n for n in names if resolve_dtype(n) == resolve_dtype(self.config.dtype))

    def read(self, share: Held[T]) -> T:
        """If one rank's share is lost, all raise, since the others would wait for it."""
        try:
            found = share.get()
        except DataLost:
            self.engine.most(1)
            raise
        if self.engine.most(0):
            raise DataLost
        return found

    def infer(self, sequences: Sequence[Tokens], will_train: bool = False) -> list[Floats]:
        """The model's output at each sequence's reads.

        If it `will_train` on them next and they are one micro-batch, this pass serves for that.
        """
        passes = list(self._lockstep([[tokens] for tokens in sequences]))
        # ZeRO 3 counts on a backward pass for every forward pass that could have one.
        keep = will_train and len(passes) == 1 and self.config.zero_stage < 3
        outputs, self._kept = Outputs(), {}
        with torch.set_grad_enabled(keep):
            for each in passes:
                output = self.engine(each.sequences)
                if keep:
                    self._kept = {_content(each.sequences): output}
                if each.indices:
                    outputs.add(each.indices, each.lengths, each.own(_first(output)))
        return outputs.fetch()

    def optimize(
        self, examples: Sequence[Sequence[Tokens]], loss: Loss, lr_scale: float, **options: Any
    ) -> Update[Floats]:
        """One optimizer step, by gradient accumulation. An example is not split over passes.

        The loss gets each example's outputs together, in turn order.
        """
        parts: defaultdict[str, list[Tensor]] = defaultdict(list)
        outputs = Outputs()
        for each in self._lockstep(examples):
            output = self._kept.get(_content(each.sequences)) if self._kept else None
            self._kept = {}
            if output is None:
                output = self.engine(each.sequences, **options)
            if not each.indices:
                self.engine.backward(_first(output).sum() * 0)
                continue
            output = tuple(map(each.own, output)) if isinstance(output, tuple) else each.own(output)
            terms = loss(each.indices, output)
            self.engine.backward(terms["loss"])
            for name, term in terms.items():
                parts[name].append(term.detach())
            outputs.add(each.indices, each.lengths, _first(output))
        try:
            grad_norm = self.engine.step(lr_scale)
        except NonFiniteGradient:
            raise RunError(
                f"{self.role}: the gradient is not finite, so the update was refused. "
                f"Lower {self.role}.lr, or clip the rewards."
            ) from None
        self.updates += 1
        sums = {name: sum(torch.stack(terms).tolist()) for name, terms in parts.items()}
        return Update(sums, grad_norm, outputs.fetch())

    def _lockstep(self, examples: Sequence[Sequence[Tokens]]) -> Iterator[MicroBatch]:
        """Equally many on all ranks. Those that split sequences run each other's examples too."""
        pooled, own = self.model.group.pool(examples)
        stand_ins = [example[0] if len(example) == 1 else _joined(example) for example in pooled]
        plan = self.model.micro_batches(stand_ins)
        count = self.engine.most(len(plan))
        for indices in plan + [[]] * (count - len(plan)):
            yield MicroBatch.of(pooled, indices, own)
            report_progress()

    def save(self, folder: Location) -> dict[str, Any]:
        """Start writing this rank's share of the state. Returns what is not a tensor."""
        rank, more = self.engine.world.rank, {}
        if rank == 0 and (standardizer := getattr(self.model, "standardizer", None)):
            more[STANDARDIZER] = {k: Slice.whole(v) for k, v in vars(standardizer).items()}
        self._saving = self._writer.submit(self.engine.begin_save(more).write, folder, rank)
        return self.engine.counters | {"dtype": self.precision()}

    def flush(self) -> None:
        """Wait until the last `save` has let go of its copy. `saved` tells how it ended."""
        assert self._saving is not None
        wait([self._saving])

    def saved(self) -> dict[str, str] | None:
        """The checksums of the last `save`'s files, or None while they are being written."""
        assert self._saving is not None
        if not self._saving.done():
            return None
        if error := self._saving.exception():
            raise RunError(f"{self.role}: could not write its checkpoint: {error}")
        return self._saving.result()

    def load(self, folder: Location, counters: dict[str, Any]) -> None:
        """After `Damaged`, the state is partly overwritten, and only another `load` mends it."""
        self._kept, self.updates = {}, 0
        with self.engine.restoring():
            weights = Part(folder, WEIGHTS, self.model.current_name)
            if odd := weights.mismatches(self.engine.shapes):
                raise InputError(
                    f"{self.role}: the checkpoint and the model disagree about {len(odd)} trained "
                    f"tensors, such as {odd[0]}. Use the config that the run began with."
                )
            weights.fill(self.engine.held(WEIGHTS))
            for moment in MOMENTS:
                slices = self.engine.held(moment)
                if counters["updates"]:
                    Part(folder, moment, self.model.current_name).fill(slices)
                else:
                    for each in slices.values():
                        each.values.zero_()
            if hasattr(self.model, "standardizer"):
                # A head that was saved without one has trained on the hidden states as they are.
                saved = Part(folder, STANDARDIZER)
                statistics = {name: saved[name].to(self.engine.device) for name in saved}
                self.model.standardizer = Standardizer(**statistics) if statistics else None
        self.engine.counters = counters

    def backup_size(self) -> int:
        return backup.size(self.engine)

    def back_up(self, file: Path) -> None:
        standardizer = getattr(self.model, "standardizer", None)
        backup.write(file, self.engine, vars(standardizer) if standardizer else {})

    def restore_backup(self, file: Path) -> None:
        self._kept, self.updates = {}, 0
        statistics = backup.read(file, self.engine)
        if hasattr(self.model, "standardizer"):
            self.model.standardizer = Standardizer(**statistics) if statistics else None

    def empty_cache(self) -> None:
        """Let another process on this GPU have what the last pass has freed."""
        torch.cuda.empty_cache()

    def sleep(self) -> None:
        self._kept = {}
        self.engine.sleep()

    def wake(self) -> None:
        self.engine.wake()


def _first(output: Tensor | tuple[Tensor, ...]) -> Tensor:
    return output[0] if isinstance(output, tuple) else output


def _content(batch: Sequence[Tokens]) -> bytes:
    parts = (([len(t.ids), len(t.reads), t.prompt_length], t.ids, t.reads) for t in batch)
    return np.concatenate([array for part in parts for array in part]).tobytes()


def _joined(sequences: Sequence[Tokens]) -> Tokens:
    ids = np.concatenate([tokens.ids for tokens in sequences])
    return Tokens(ids, 0, sequences[0].reads)


def _parameter_groups(
    model: Any, config: TrainerConfig, head_lr: float | None
) -> list[dict[str, Any]]:
    head = set(model.head.parameters()) if head_lr is not None else set()
    groups: dict[tuple[bool, float], list[nn.Parameter]] = {}
    for parameter in model.parameters():
        if parameter.requires_grad:
            decay = config.weight_decay if parameter.ndim > 1 else 0.0
            groups.setdefault((parameter in head, decay), []).append(parameter)
    return [
        {"params": ps, "lr": head_lr if own else config.lr, "weight_decay": decay, "is_head": own}
        for (own, decay), ps in groups.items()
    ]
