"""Each estimator against an example of its paper's formula, worked by hand."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.algorithm.advantages import estimate
from orchestrator.algorithm.episodes import Episode, discounted, whitened
from orchestrator.config.algorithm import AlgorithmConfig
from orchestrator.ppo.experience import Batch, Experience
from orchestrator.stages.metrics import explained_variance, tied_prompts


def floats(*numbers):
    return np.array(numbers, np.float32)


def assert_close(found, expected):
    assert [each.tolist() for each in found] == [pytest.approx(e, abs=1e-5) for e in expected]
    assert all(each.dtype == np.float32 for each in found)


@pytest.mark.parametrize(
    ("gamma", "lam", "expected"),
    [
        # The surprises are -0.32, 1.16 and 1.6, and each is worth 0.45 one step earlier.
        (0.9, 0.5, [0.526, 1.88, 1.6]),
        (0.9, 0.0, [-0.32, 1.16, 1.6]),
        (1.0, 1.0, [2.5, 2.8, 1.6]),  # The return less the value.
    ],
)
def test_gae(gamma, lam, expected):
    episodes = [Episode(floats(0, 1, 2), floats(0.5, 0.2, 0.4)), Episode(floats(1), floats(3))]
    assert_close(estimate(episodes, AlgorithmConfig(gamma=gamma, lam=lam)), [expected, [-2]])
    assert_close([episodes[0].rewards], [[0, 1, 2]])


# Prompt 0 has the totals 1, 2 and 6: mean 3, sample variance 7. Prompt 1 has 10 and 14.
GROUPS = [
    Episode(floats(0, 1), prompt=0),
    Episode(floats(10), prompt=1),
    Episode(floats(2), prompt=0),
    Episode(floats(-1, 7), prompt=0),
    Episode(floats(14), prompt=1),
]


def test_grpo_is_the_reward_standardised_within_its_prompt():
    a, b = 1 / math.sqrt(7), 1 / math.sqrt(8)
    found = estimate(GROUPS, AlgorithmConfig(advantage="grpo"))
    assert_close(found, [[-2 * a] * 2, [-2 * b], [-a], [3 * a] * 2, [2 * b]])


def test_grpo_without_scaling_only_centres():
    found = estimate(GROUPS, AlgorithmConfig(advantage="grpo", scale_by_std=False))
    assert_close(found, [[-2, -2], [-2], [-1], [3, 3], [2]])


def test_rloo_subtracts_the_mean_of_the_other_samples():
    found = estimate(GROUPS, AlgorithmConfig(advantage="rloo"))
    assert_close(found, [[1 - 4] * 2, [10 - 14], [2 - 3.5], [6 - 1.5] * 2, [14 - 10]])


def test_reinforce_whitens_the_reward_to_come_over_the_whole_step():
    # The returns are 1, 4 and -1, 0: mean 1, variance 3.5.
    episodes = [Episode(floats(-1, 4), prompt=0), Episode(floats(-1, 0), prompt=1)]
    found = estimate(episodes, AlgorithmConfig(advantage="reinforce++", gamma=0.5))
    unit = 1 / math.sqrt(3.5)
    assert_close(found, [[0, 3 * unit], [-2 * unit, -unit]])


@pytest.mark.parametrize("advantage", ["grpo", "rloo", "reinforce++"])
@pytest.mark.parametrize("count", [1, 8])
@pytest.mark.parametrize("reward", [0.1, 12345.678])
def test_equal_rewards_and_a_lone_sample_give_no_advantage(advantage, count, reward):
    found = estimate([Episode(floats(reward))] * count, AlgorithmConfig(advantage=advantage))
    assert_close(found, [[0]] * count)


def test_whitening_is_over_all_tokens_and_not_each_response():
    unit = 1 / math.sqrt(5)
    assert_close(whitened([floats(1), floats(3, 5, 7)]), [[-3 * unit], [-unit, unit, 3 * unit]])


@given(
    st.lists(st.lists(st.integers(-9, 9), min_size=1, max_size=6), min_size=1, max_size=4),
    st.sampled_from([0, 0.5, 1]),
)
def test_ragged_discounting_is_the_written_sum(rows, factor):
    expected = [
        [sum(factor**k * x for k, x in enumerate(row[t:])) for t in range(len(row))] for row in rows
    ]
    assert_close(discounted([floats(*row) for row in rows], factor), expected)


@pytest.mark.parametrize(
    ("guesses", "expected"),
    [((0, 1, 0, 1), 1), ((0.3, 0.3, 0.3, 0.3), 0), ((0, 0, 1, 1), -1)],
    ids=["right", "constant", "unrelated"],
)
def test_a_critic_gets_no_credit_for_agreeing_with_itself_over_a_long_response(guesses, expected):
    episodes = [
        Episode(floats(*[0] * 255, reward), floats(*[guess] * 256))
        for reward, guess in zip((0, 1, 0, 1), guesses, strict=True)
    ]
    (found,) = explained_variance(episodes, gamma=1).values()
    assert found == pytest.approx(expected, abs=1e-5)


def test_prompts_count_as_tied_when_their_own_samples_have_one_reward():
    rewards = {0: [1.0, 1.0], 1: [1.0, 0.0], 2: [5.0, 5.0], 3: [0.5, 0.25]}
    batch = Batch(Experience(None, p, r, None, None) for p in rewards for r in rewards[p])
    assert tied_prompts(batch) == {"response/tied": 0.5}
