"""A step's samples that no model made, for trying the user's own loss or estimator."""

import numpy as np

from actors.types.score import Score
from actors.types.spans import Spans
from actors.types.trajectory import Key, ReferenceLogprobs, Trajectory
from actors.types.transcript import Floats, Row, Transcript
from orchestrator.algorithm.lengths import max_actions
from orchestrator.algorithm.rewards import RewardMix
from orchestrator.config.schema import TrainConfig
from orchestrator.data import Examples

_PROMPTS = 8
_LENGTHS = (5, 1, 12, 3, 8)


def made_up_batch(rows: Examples[Row], config: TrainConfig) -> list[Trajectory]:
    """On real rows, with what every run meets sooner or later: a response of one action, ratios
    of exactly 1, and a group that ties and so has no advantage.
    """
    algorithm, random = config.algorithm, np.random.default_rng(0)
    applies = RewardMix(config.rewards).applies

    def normal(count: int) -> Floats:
        return random.standard_normal(count, np.float32)

    batch: list[Trajectory] = []
    for group, row in enumerate(rows.batch(1, _PROMPTS, seed=0, shuffle=True)):
        ties = group == _PROMPTS - 1 and not algorithm.drop_ties
        for sample in range(config.data.samples_per_prompt):
            count = min(_LENGTHS[len(batch) % len(_LENGTHS)], max_actions(config))
            reward = 0.0 if ties else float((group + sample) % 2)
            logprobs = -np.exp(normal(count))
            reference = ReferenceLogprobs(-np.exp(normal(count)), Spans.identity(count), {})
            ids = np.zeros(count, np.int32)
            ends = np.arange(1, count + 1, dtype=np.int32)
            batch.append(
                Trajectory(
                    Key(1, group, sample),
                    Transcript(row, b"a" * count, ends=ends, prompt_ids=ids, action_ids=ids),
                    logprobs,
                    versions=ids,
                    scores={n: Score(reward if applies(n, row) else None) for n in config.rewards},
                    reference=reference if algorithm.kl_coef else None,
                    values=normal(count) if algorithm.needs_critic else None,
                    reward=reward,
                    old_logprobs=logprobs * np.exp(normal(count) / 4) if group % 2 else logprobs,
                    advantages=normal(count) * (not ties),
                )
            )
    return batch
