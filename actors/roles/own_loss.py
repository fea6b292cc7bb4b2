"""A policy loss from the user's file, held to the form of the built-in ones."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from actors.config import LossConfig
from actors.errors import RunError
from actors.roles.own_function import OwnFunction
from actors.training.loss_input import LossInput, LossOutput

_TAKEN = ("loss", "entropy", "masked_fraction", "grad_norm", "skipped_updates", "lr")


class OwnLoss:
    def __init__(self, config: LossConfig) -> None:
        self.function = OwnFunction("algorithm.loss", config.loss, config.loss_arguments)
        self._failure: str | None = None

    def checked(self, response: LossInput) -> LossOutput:
        """Raises RunError if the function does, or if it gives anything but a loss."""
        name, logprobs = response.row.name, response.logprobs
        result = self.function(_copied(response), name)
        terms, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if problem := next(_problems(terms, metrics, logprobs), None):
            raise self.function.failure(name, problem)
        return terms, {key: value.detach() for key, value in metrics.items()}

    def __call__(self, response: LossInput) -> LossOutput:
        """Within `failing_together`. A rank that raised here would leave the others waiting for
        its gradient. So it goes on with NaN, for which all ranks refuse the update.
        """
        if self._failure is None:
            try:
                terms, metrics = self.checked(response)
                return terms + 0 * response.logprobs, metrics  # It may be a constant for some rows.
            except RunError as error:
                if isinstance(error.__cause__, torch.OutOfMemoryError | MemoryError):
                    raise error.__cause__ from None  # Recovery tries a smaller micro-batch.
                self._failure = str(error)
        return response.logprobs * torch.nan, {}

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Round an update. If the function failed on any rank, all raise that failure."""
        self._failure = None
        try:
            yield
        except RunError as refusal:
            self._share_failure()
            raise RunError(f"{refusal} Or look for the cause in algorithm.loss.") from None
        self._share_failure()  # In fp16, such an update is only skipped.

    def _share_failure(self) -> None:
        failures: list[str | None] = [None] * dist.get_world_size()
        dist.all_gather_object(failures, self._failure)
        if failure := next(filter(None, failures), None):
            raise RunError(f"{failure}. Mend that, and the same command resumes the run.") from None


def _copied(response: LossInput) -> LossInput:
    """Its tensors are views of the micro-batch's, and the function may change them in place."""
    values = ((each.name, getattr(response, each.name)) for each in fields(response))
    copies: dict[str, Any] = {k: v.clone() for k, v in values if isinstance(v, Tensor)}
    return replace(response, **copies)


def _problems(terms: Any, metrics: Any, logprobs: Tensor) -> Iterator[str]:
    if not isinstance(metrics, Mapping):
        yield f"returned a {type(metrics).__name__} after the loss. Return a dict of metrics there"
    for key in metrics:
        if key in _TAKEN or not (isinstance(key, str) and re.fullmatch(r"[\w/-]+", key)):
            yield f"named a metric {key!r:.80}. Use a word that is none of {', '.join(_TAKEN)}"
    for what, value in {
        "a loss": terms,
        **{f"a metric {k}": v for k, v in metrics.items()},
    }.items():
        if not isinstance(value, Tensor):
            yield f"returned {what} of type {type(value).__name__}. Return a tensor"
        elif value.shape != logprobs.shape:
            yield (
                f"returned {what} of shape {list(value.shape)}. Return one number for each action, "
                f"here {list(logprobs.shape)}: Parley does the averaging"
            )
        elif value.device != logprobs.device:
            yield f"returned {what} on {value.device}. Keep it on the device of `logprobs`"
        elif not value.isfinite().all() and logprobs.isfinite().all():
            yield f"returned {what} that is not finite, on a response of length {len(logprobs)}"
