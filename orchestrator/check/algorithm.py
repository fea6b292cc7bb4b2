"""The preflight of `algorithm`: settings that depend on other sections, and the user's own code."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from actors.errors import InputError, RunError
from actors.rewards.rules import source
from actors.types.batches import Weighted
from actors.types.trajectory import Trajectory
from orchestrator.algorithm.advantages import Whitening, own, with_advantages
from orchestrator.check.made_up import made_up_batch
from orchestrator.check.preflight import Preflight
from orchestrator.config.algorithm import AlgorithmConfig
from orchestrator.config.schema import TrainConfig


def check_algorithm(preflight: Preflight, config: TrainConfig) -> None:
    """After the rows are read, since a function may count on their columns."""
    algorithm = config.algorithm
    if penalty := algorithm.overlong_penalty:
        if penalty.buffer > (most := config.rollout.max_new_tokens):
            preflight.add_problems(
                f"algorithm.overlong_penalty.buffer: {penalty.buffer} is more than the {most} "
                "tokens that a response may have. Lower it, or raise rollout.max_new_tokens"
            )
        if config.rollout.ignore_eos and not config.rollout.stop:
            preflight.add_problems(
                "algorithm.overlong_penalty: with rollout.ignore_eos every response has the same "
                "length. Remove one of the two"
            )
    one_update = algorithm.epochs == algorithm.minibatches == 1
    if one_update and algorithm.loss != AlgorithmConfig.loss and not algorithm.has_own_loss:
        preflight.warnings.append(
            f"algorithm.loss: in a step of one update every ratio is 1, so {algorithm.loss} clips "
            "nothing. Raise algorithm.minibatches or algorithm.epochs."
        )
    if algorithm.has_own_loss:
        _try(preflight, config, "loss", _try_loss)
    if algorithm.has_own_advantage:
        _try(preflight, config, "advantage", _try_estimator)


def _try(
    preflight: Preflight,
    config: TrainConfig,
    key: str,
    attempt: Callable[[Sequence[Trajectory], AlgorithmConfig], str | None],
) -> None:
    """`attempt` raises what is wrong, and may return a warning."""
    reference = getattr(config.algorithm, key)
    # Another cluster may have a package that the function needs, or the function itself.
    with preflight.collecting(), preflight.if_here():
        if problem := source.problem(reference):
            if reference.rpartition(":")[0].endswith(".py"):
                return preflight.add_problems(f"algorithm.{key}: {problem}")
            raise InputError(f"algorithm.{key}: {problem}")
        if not preflight.train:
            return preflight.warnings.append(f"algorithm.{key}: not tried, as there are no rows.")
        try:
            if warning := attempt(made_up_batch(preflight.train, config), config.algorithm):
                preflight.warnings.append(warning)
        except RunError as error:
            preflight.add_problems(f"{error} (on a made-up batch)")
    return None


def _try_estimator(batch: Sequence[Trajectory], algorithm: AlgorithmConfig) -> None:
    own.forget()
    try:
        with_advantages(batch, algorithm.kl_coef, algorithm, Whitening())
    finally:
        own.forget()


def _try_loss(batch: Sequence[Trajectory], algorithm: AlgorithmConfig) -> str | None:
    import torch

    from actors.roles.own_loss import OwnLoss
    from actors.training.objective import objective

    loss = OwnLoss(algorithm)
    alone = replace(algorithm, entropy_coef=0)  # Nothing else may supply the gradient.

    def gradient(sample: Trajectory) -> list[float]:
        name = sample.transcript.row.name
        outputs = torch.tensor(np.stack([sample.logprobs, -sample.logprobs]), requires_grad=True)
        logprobs, entropy = outputs
        sums = objective(loss.checked, alone, [Weighted(sample, 1)], (logprobs, entropy), 0, True)
        try:
            (sums["loss"] + 0 * outputs.sum()).backward()
        except RuntimeError as error:
            problem = f"has no backward pass: {str(error).splitlines()[0]:.300}"
            raise loss.function.failure(name, problem) from None
        assert outputs.grad is not None
        if not outputs.grad.isfinite().all():
            raise loss.function.failure(name, "has a gradient that is not finite")
        return outputs.grad.flatten().tolist()

    forwards = [gradient(sample) for sample in batch]
    if not any(map(any, forwards)):
        problem = "has no gradient. Compute it from `logprobs`, without detaching them"
        raise loss.function.failure("every response", problem)
    if forwards != [gradient(sample) for sample in reversed(batch)][::-1]:
        return (
            "algorithm.loss: it gave another gradient for the same response. A loss that keeps "
            "state or draws random numbers depends on the number of workers."
        )
    return None
