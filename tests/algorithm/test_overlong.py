"""DAPO's penalty, with a limit of 10 tokens and a buffer of 4."""

import pytest

from actors.config import RolloutConfig
from actors.rewards import RewarderConfig, Score
from orchestrator.algorithm.rewards import RewardMix
from orchestrator.config.algorithm import AlgorithmConfig, OverlongPenalty
from orchestrator.config.schema import TrainConfig
from orchestrator.stages.metrics import of_samples
from tests.trajectories import sample, with_advantages

CONFIG = TrainConfig(
    rewards={"r": RewarderConfig(kind="rule", on_error="drop")},
    rollout=RolloutConfig(max_new_tokens=10),
    algorithm=AlgorithmConfig(
        advantage="grpo", overlong_penalty=OverlongPenalty(buffer=4, weight=0.5)
    ),
)


def scored(length, score, **fields):
    scores = {"r": Score(error="failed") if score is None else Score(score)}
    return sample(length, scores=scores, counts={"policy": {"noncanonical": 0}}, **fields)


def estimated(batch, kl_coef):
    return with_advantages([each.rewarded().get() for each in batch], kl_coef, CONFIG.algorithm)


def advantages(batch):
    return [each.advantages[0] for each in estimated(batch, 0)]


def test_it_rises_in_a_line_over_the_buffer():
    batch = [scored(length, 1) for length in (1, 6, 7, 8, 10)]
    _, rewards = RewardMix.of(CONFIG).reward([*batch, scored(10, None)])
    assert rewards.total == [1, 1, 0.875, 0.75, 0.5, None]
    assert rewards.metrics["reward/mean"] == pytest.approx(4.125 / 5)
    assert rewards.metrics["response/overlong_penalty"] == pytest.approx(1.375 / 6)


def test_it_lands_on_the_last_action_beside_the_kl_penalty():
    batch, _ = RewardMix.of(CONFIG).reward([scored(8, 1, reference=[-1] * 8)])
    (found,) = estimated(batch, 0.125)
    assert found.token_rewards.tolist() == [-0.125] * 7 + [1 - 0.25 - 0.125]


def test_an_evaluation_leaves_it_out():
    batch, rewards = RewardMix.of(CONFIG).without_statistics().reward([scored(10, 1)])
    assert (rewards.total, batch[0].reward) == ([1], 1)


def test_wrong_answers_of_different_lengths_tie_and_get_the_penalty_at_its_own_size():
    batch, rewards = RewardMix.of(CONFIG).reward([scored(6, 0), scored(7, 0)])
    assert of_samples(batch, rewards, CONFIG.algorithm)["response/tied"] == 1
    assert advantages(batch) == [0.0625, -0.0625]


def test_a_group_that_does_not_tie_is_standardised_with_its_penalties():
    # The totals are 1, 0.5 and 0: mean 0.5, sample deviation 0.5.
    batch, rewards = RewardMix.of(CONFIG).reward([scored(2, 1), scored(10, 1), scored(2, 0)])
    assert of_samples(batch, rewards, CONFIG.algorithm)["response/tied"] == 0
    assert advantages(batch) == pytest.approx([1, 0, -1])
