"""An estimator from the user's file. It sees the whole step, on the policy's first worker."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from actors.roles.own_function import OwnFunction
from actors.types.trajectory import Trajectory
from actors.types.transcript import Floats, Row, Transcript
from orchestrator.config.algorithm import AlgorithmConfig


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class AdvantageInput:
    """One sample of a step. Each array is [actions], in fp32."""

    group: int
    """Samples of one prompt share it. They count from 0 within the step."""
    reward: float
    """The scores, mixed."""
    scores: Mapping[str, float | None]
    """Each rewarder's own, as it gave it. None: it gave none."""
    token_rewards: Floats
    """The reward less any overlong penalty, on the last action, less each action's k1 penalty."""
    logprobs: Floats
    """The sampler's."""
    values: Floats | None
    """The critic's estimate before each action, with `algorithm.use_critic`."""
    transcript: Transcript

    @property
    def row(self) -> Row:
        """The prompt, and the row's other `columns`."""
        return self.transcript.row


def estimate(batch: Sequence[Trajectory], config: AlgorithmConfig) -> list[Floats]:
    function, step = _loaded(config), f"step {batch[0].key.step}"
    result = function(_inputs(batch), step)
    try:
        found = [] if isinstance(result, Mapping | set) else list(result)
    except TypeError:
        found = []
    except Exception as error:  # A generator runs only now.
        raise function.failure(step, f"raised {function.describe(error)}") from None
    if len(found) != len(batch):
        what = f"{len(found)} advantages" if found else f"{result!r:.80}"
        raise function.failure(step, f"returned {what}. Return a list of {len(batch)}, in order")
    return [_for_each_action(function, *pair) for pair in zip(found, batch, strict=True)]


def forget() -> None:
    """The next estimate loads the file anew, with none of the state that it has built up."""
    _functions.clear()


_functions: dict[str, OwnFunction] = {}


def _loaded(config: AlgorithmConfig) -> OwnFunction:
    key = repr((config.advantage, config.advantage_args))
    if key not in _functions:
        _functions[key] = OwnFunction(
            "algorithm.advantage", config.advantage, config.advantage_args
        )
    return _functions[key]


def _inputs(batch: Sequence[Trajectory]) -> list[AdvantageInput]:
    """With copies, which the function may change."""
    groups: dict[tuple[int, int], int] = {}
    return [
        AdvantageInput(
            group=groups.setdefault((each.key.step, each.key.group), len(groups)),
            reward=each.reward,
            scores={name: score.value for name, score in each.scores.items()},
            token_rewards=each.token_rewards.copy(),
            logprobs=each.logprobs.copy(),
            values=None if each.values is None else each.values.copy(),
            transcript=each.transcript,
        )
        for each in batch
    ]


def _for_each_action(function: OwnFunction, found: Any, sample: Trajectory) -> Floats:
    failure = functools.partial(function.failure, sample.transcript.row.name)
    shape = sample.token_rewards.shape
    try:
        array = np.asarray(found.tolist() if hasattr(found, "detach") else found)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise failure(f"returned {found!r:.80}. Return a number or an array of numbers")
    if array.shape not in ((), shape):
        raise failure(
            f"returned the shape {list(array.shape)}. Return one number, or one for each action, "
            f"here {list(shape)}"
        )
    with np.errstate(over="ignore"):
        advantages = np.full(shape, array, np.float32)
    if not np.isfinite(advantages).all():
        raise failure("returned an advantage that is not finite. Do its group's rewards tie?")
    return advantages
