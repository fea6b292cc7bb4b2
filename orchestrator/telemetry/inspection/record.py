"""What is stored of a sample that trained. Its size has a bound, however long the sample is."""

import codecs
import math
from collections.abc import Mapping, Sequence, Sized
from itertools import accumulate, pairwise
from typing import Annotated

import numpy as np
from pydantic import AfterValidator
from typing_extensions import TypedDict

from actors.bridge.messages import as_text
from actors.types.held import Held
from actors.types.sample import Sample
from actors.types.score import as_number
from actors.types.trajectory import ReferenceLogprobs, Trajectory
from actors.types.transcript import Floats, Message, Transcript
from orchestrator.config.schema import TrainConfig
from orchestrator.telemetry.text import logs_of, reason_of, shorten

MOST_ACTIONS = 1024
_MOST_TURNS, _MOST_MESSAGES = 16, 8
_MESSAGE_CHARACTERS = 2000
_MOST_LOGS = 32


class Actions(TypedDict):
    """Columns, each [stored actions]. One that the run has no role for is absent from `numbers`."""

    position: list[int]
    id: list[int]
    text: list[str]
    version: list[int]
    numbers: dict[str, list[float | None]]


def _aligned(actions: Actions) -> Actions:
    numbers = actions["numbers"]
    columns: list[Sized] = [actions["id"], actions["text"], actions["version"], *numbers.values()]
    if "advantage" not in numbers or any(len(c) != len(actions["position"]) for c in columns):
        raise ValueError("a column is missing, or has lost a part")
    return actions


class Said(TypedDict):
    role: str
    content: str


class Turn(TypedDict):
    observed: list[Said]
    """What the policy read since its last turn."""
    actions: Annotated[Actions, AfterValidator(_aligned)]
    reward: float


class Scored(TypedDict):
    score: float | None
    """As the rewarder gave it, before `normalize` and `clip`."""
    weight: float
    reason: str | None
    logs: dict[str, float]


class Inspected(TypedDict):
    row: str
    finish: str
    reward: float
    group_rewards: list[float]
    """Of all the prompt's samples that trained, this one included."""
    scores: dict[str, Scored]
    turns: list[Turn]


def inspected(
    trained: Sequence[Sample], logprobs: Sequence[Held[Floats]], config: TrainConfig
) -> list[Held[Inspected]]:
    """`run.inspected_samples` of them, evenly from the highest reward to the lowest.

    Among equal rewards, the teachers' credit decides. The `logprobs` are the trainer's.
    """
    ranked = sorted(range(len(trained)), key=lambda i: (-trained[i].reward, -trained[i].credit))
    places = np.linspace(0, len(ranked) - 1, min(config.run.inspected_samples, len(ranked)))
    indices = (ranked[round(place)] for place in places)
    chosen = (trained[index].with_old_logprobs(logprobs[index]) for index in indices)
    return [each.rewarded().then(_sample, _group_rewards(each, trained), config) for each in chosen]


def _group_rewards(sample: Sample, batch: Sequence[Sample]) -> list[float]:
    own = sample.key[:2]
    return sorted((each.reward for each in batch if each.key[:2] == own), reverse=True)


def _sample(sample: Trajectory, group_rewards: list[float], config: TrainConfig) -> Inspected:
    return Inspected(
        row=sample.transcript.row.name,
        finish=sample.transcript.finish,
        reward=sample.reward,
        group_rewards=group_rewards,
        scores={
            name: Scored(
                score=as_number(score.value),
                weight=config.reward_terms[name].weight,
                reason=reason_of(score),
                logs=dict(list(logs_of(score).items())[:_MOST_LOGS]),
            )
            for name, score in sample.scores.items()
        },
        turns=_turns(sample),
    )


def _turns(sample: Trajectory) -> list[Turn]:
    """Of too many, the first and the last. The last turn also has the rewarders' part."""
    turns, starts = sample.transcript.turns, [0, *accumulate(sample.turn_lengths)]
    rewards = list(sample.turn_rewards or [0.0] * len(turns))
    rewards[-1] += sample.reward - sum(rewards)
    kept, columns = _ends(len(turns), _MOST_TURNS), _columns(sample)
    return [
        Turn(
            observed=_observed(turns[n].observed),
            actions=_actions(sample, turns[n], starts[n], columns, MOST_ACTIONS // len(kept)),
            reward=rewards[n],
        )
        for n in kept
    ]


def _ends(count: int, most: int) -> list[int]:
    return (
        [*range(count)] if count <= most else [*range(most // 2), *range(count - most // 2, count)]
    )


def _observed(messages: Sequence[Message]) -> list[Said]:
    if (spare := len(messages) - _MOST_MESSAGES) > 0:
        gap = Message(role="...", content=f"[{spare} messages left out]")
        messages = [messages[0], gap, *messages[spare + 1 :]]
    return [
        Said(role=each["role"], content=shorten(as_text(each), _MESSAGE_CHARACTERS))
        for each in messages
    ]


def _actions(
    sample: Trajectory,
    turn: Transcript,
    start: int,
    columns: Mapping[str, Floats | None],
    most: int,
) -> Actions:
    """Of too many, the first and the last: credit gathers at the end."""
    own, texts = _ends(len(turn.action_ids), most), _texts(turn)
    kept = [start + position for position in own]
    return Actions(
        position=kept,
        id=turn.action_ids[own].tolist(),
        text=[texts[position] for position in own],
        version=sample.versions[kept].tolist(),
        numbers={
            name: [float(f"{x:.6g}") if math.isfinite(x) else None for x in column[kept].tolist()]
            for name, column in columns.items()
            if column is not None
        },
    )


def _texts(transcript: Transcript) -> list[str]:
    """[actions] A character whose bytes take several actions belongs to the last of them."""
    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
    sampled, edges = transcript.sampled, [0, *transcript.ends.tolist()]
    return [decoder.decode(sampled[a:b], final=b == len(sampled)) for a, b in pairwise(edges)]


def _columns(sample: Trajectory) -> dict[str, Floats | None]:
    """Each is [actions], in the order in which one leads to the next."""
    kl = sample.log_ratios(sample.current_logprobs) if sample.reference else None
    return {
        "sampler": sample.logprobs,
        "trainer": sample.old_logprobs,
        "reference": _by_action(sample.reference) if sample.reference else None,
        "KL": kl,
        "reward": sample.token_rewards,
        "value": sample.values,
        **{f"teachers.{name}": _by_action(found) for name, found in sample.teachers.items()},
        "credit": sample.credit,
        "advantage": sample.advantages,
    }


def _by_action(found: ReferenceLogprobs) -> Floats:
    """In another vocabulary, only a whole span has a log-prob, and its last action shows it."""
    reads, count = found.spans.reads, len(found.spans.actions)
    logprobs = np.bincount(reads, found.logprobs, count).astype(np.float32)
    logprobs[np.bincount(reads, minlength=count) == 0] = np.nan
    return logprobs
