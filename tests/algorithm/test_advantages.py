"""Each estimator against an example of its paper's formula, worked by hand."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.algorithm.advantages import estimate
from orchestrator.algorithm.moments import pooled
from orchestrator.algorithm.returns import discounted
from orchestrator.algorithm.rewards import Rewards
from orchestrator.config.algorithm import AlgorithmConfig
from orchestrator.config.schema import TrainConfig
from orchestrator.stages.metrics import of_actions, of_samples, tally
from tests.trajectories import sample, trajectory, with_advantages


def floats(*numbers):
    return np.array(numbers, np.float32)


def earning(*rewards, **fields):
    """With one reward for each action, and no penalty among them."""
    return trajectory(len(rewards), token_rewards=[*rewards], reward=sum(rewards), **fields)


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
    batch = [earning(0, 1, 2, values=[0.5, 0.2, 0.4]), earning(1, values=[3])]
    assert_close(estimate(batch, AlgorithmConfig(gamma=gamma, lam=lam)), [expected, [-2]])
    assert_close([batch[0].token_rewards], [[0, 1, 2]])


# Prompt 0 has the totals 1, 2 and 6: mean 3, sample variance 7. Prompt 1 has 10 and 14.
GROUPS = [
    earning(0, 1, group=0),
    earning(10, group=1),
    earning(2, group=0),
    earning(-1, 7, group=0),
    earning(14, group=1),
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
    batch = [penalised(4, 1, 0, group=0), penalised(0, 1, 0, group=1)]
    found = advantages(batch, 1, advantage="reinforce++", gamma=0.5)
    unit = 1 / math.sqrt(3.5)
    assert_close(found, [[0, 3 * unit], [-2 * unit, -unit]])


@pytest.mark.parametrize("advantage", ["grpo", "rloo", "reinforce++"])
@pytest.mark.parametrize("count", [1, 8])
@pytest.mark.parametrize("reward", [0.1, 12345.678])
def test_equal_rewards_and_a_lone_sample_give_no_advantage(advantage, count, reward):
    batch = [penalised(reward, 0) for _ in range(count)]
    assert_close(advantages(batch, 0, advantage=advantage), [[0]] * count)


def penalised(reward, *log_ratios, group=0):
    actions = len(log_ratios)
    reference = [-9 - each for each in log_ratios]
    return trajectory(
        actions, group=group, reward=reward, logprobs=[-9] * actions, reference=reference
    )


def advantages(batch, kl_coef, **settings):
    config = AlgorithmConfig(kl_estimator="k1", **settings)
    return [each.advantages for each in with_advantages(batch, kl_coef, config)]


@pytest.mark.parametrize("k", [0.001, 0.1])
@pytest.mark.parametrize("reward", [0, 1])
def test_grpo_gives_a_tied_group_the_centred_penalty_at_its_own_size(reward, k):
    # The log-ratios add up to 1, 2 and 6, whose mean is 3.
    batch = [penalised(reward, 3, -2), penalised(reward, 2), penalised(reward, 2, 4)]
    assert_close(advantages(batch, k, advantage="grpo"), [[2 * k] * 2, [k], [-3 * k] * 2])


def test_grpo_still_standardises_a_group_that_does_not_tie_beside_one_that_does():
    # The totals are 1, 2 and 6, as in GROUPS. The tied group's are 4.5 and 3.5.
    batch = [penalised(2, 2), penalised(2, 0), penalised(8, 4)]
    batch += [penalised(5, 1, group=1), penalised(5, 3, group=1)]
    a = 1 / math.sqrt(7)
    assert_close(advantages(batch, 0.5, advantage="grpo"), [[-2 * a], [-a], [3 * a], [0.5], [-0.5]])


@pytest.mark.parametrize("k", [0.001, 0.1])
@pytest.mark.parametrize(
    ("reward", "gamma", "to_come"), [(0, 1, [1, -2]), (1, 1, [1, -2]), (0, 0.5, [2, -2])]
)
def test_reinforce_gives_a_tied_step_the_centred_penalty_at_its_own_size(reward, gamma, to_come, k):
    # With the other response's 7, the log-ratios to come have the mean 2, or 7/3 if discounted.
    batch = [penalised(reward, 3, -2), penalised(reward, 7, group=1)]
    mean = (sum(to_come) + 7) / 3
    expected = [[k * (mean - each) for each in to_come], [k * (mean - 7)]]
    assert_close(advantages(batch, k, advantage="reinforce++", gamma=gamma), expected)


def test_reinforce_still_whitens_a_step_whose_groups_tie_only_within_themselves():
    # The returns are 1, 3 and 5, 7: mean 4, variance 5.
    batch = [penalised(3, 4), penalised(3, 0), penalised(8, 6, group=1), penalised(8, 2, group=1)]
    unit = 1 / math.sqrt(5)
    found = advantages(batch, 0.5, advantage="reinforce++")
    assert_close(found, [[-3 * unit], [-unit], [unit], [3 * unit]])


def test_reinforce_still_whitens_one_reward_that_discounting_spreads_out():
    # The returns are 2 and 4.
    found = advantages([penalised(4, 0, 0)], 0.5, advantage="reinforce++", gamma=0.5)
    assert_close(found, [[-1, 1]])


def test_the_critics_targets_come_from_the_advantages_before_whitening():
    # The advantages are 4 - 1 and 4 - 5: mean 1, deviation 2.
    batch = [trajectory(2, reward=4, values=[1, 5])]
    (found,) = with_advantages(batch, 0, AlgorithmConfig(lam=1.0))
    assert_close([found.advantages, found.returns], [[1, -1], [4, 4]])


@pytest.mark.parametrize(
    ("critic_lam", "targets"), [(None, [3.25, 4.5, 4]), (1.0, [4, 4, 4]), (0.0, [2, 5, 4])]
)
def test_the_critics_lambda_moves_its_targets_and_not_the_advantages(critic_lam, targets):
    # The surprises are 1, 3 and -1.
    config = AlgorithmConfig(lam=0.5, critic_lam=critic_lam, whiten=False)
    (found,) = with_advantages([trajectory(3, reward=4, values=[1, 2, 5])], 0, config)
    assert_close([found.advantages, found.returns], [[2.25, 2.5, -1], targets])


def test_whitening_is_over_all_tokens_and_not_each_response():
    unit = 1 / math.sqrt(5)
    batch = [trajectory(1, reward=8, values=[7]), trajectory(3, reward=8, values=[5, 3, 1])]
    assert_close(advantages(batch, 0, lam=1.0), [[-3 * unit], [-unit, unit, 3 * unit]])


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
    batch = [
        earning(*[0] * 255, reward, values=[guess] * 256)
        for reward, guess in zip((0, 1, 0, 1), guesses, strict=True)
    ]
    figures = pooled(tally([each], [each.logprobs], 1, TrainConfig()) for each in batch)
    found = of_actions([], figures)["critic/explained_variance"]
    assert found == pytest.approx(expected, abs=1e-5)


def test_prompts_count_as_tied_when_their_own_samples_have_one_reward():
    rewards = {0: [1.0, 1.0], 1: [1.0, 0.0], 2: [5.0, 5.0], 3: [0.5, 0.25]}
    counts = {"policy": {"noncanonical": 0}}
    batch = [sample(group=p, reward=r, counts=counts) for p in rewards for r in rewards[p]]
    found = of_samples(batch, Rewards([], [], [], {}), AlgorithmConfig(advantage="grpo"))
    assert found["response/tied"] == 0.5
