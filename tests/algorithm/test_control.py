"""The KL controller, schedules, minibatches, seeds, and settings that contradict each other."""

import numpy as np
import pytest

from actors.config import RolloutConfig, TrainerConfig
from orchestrator.algorithm import kl, seeds
from orchestrator.algorithm.minibatches import of_step, split
from orchestrator.algorithm.schedule import lr_scale
from orchestrator.config.algorithm import AlgorithmConfig
from orchestrator.config.schema import TrainConfig
from tests.trajectories import sample, trajectory


def test_each_action_pays_for_its_log_ratio_and_the_last_earns_the_reward():
    sampled = trajectory(3, reward=2.0, logprobs=[-1, -4, -2], reference=[-2, -2, -5])
    assert kl.token_rewards(sampled, 0.1).tolist() == pytest.approx([-0.1, 0.2, 1.7])


def test_the_penalty_takes_the_trainers_logprobs_where_it_has_them():
    sampled = trajectory(2, logprobs=[-9, -9], old_logprobs=[-1, -4], reference=[-2, -2])
    assert kl.token_rewards(sampled, 0.1).tolist() == pytest.approx([-0.1, 0.2])


@pytest.mark.parametrize(
    ("found", "samples", "expected"),
    [(6, 100, 0.5), (6.6, 100, 0.505), (60, 100, 0.51), (-1, 100, 0.49), (0, 10**6, 0.4)],
)
def test_the_kl_weight_follows_the_clipped_relative_error(found, samples, expected):
    config = AlgorithmConfig(kl_target=6, kl_horizon=1000)
    assert kl.adapted(0.5, found, samples, config) == pytest.approx(expected)


@pytest.mark.parametrize(("found", "ends"), [(6.0, False), (6.1, True), (float("nan"), False)])
def test_only_a_kl_above_the_budget_ends_a_run(found, ends):
    assert bool(kl.overspent(found, AlgorithmConfig(kl_budget=6))) == ends


def test_without_a_target_the_kl_weight_is_fixed():
    assert kl.adapted(0.5, 60, 100, AlgorithmConfig()) == 0.5


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [1, 1, 1, 1, 1]),
        ({"warmup_steps": 4}, [0.25, 0.5, 0.75, 1, 1]),
        ({"schedule": "linear"}, [1, 0.8, 0.6, 0.4, 0.2]),
        ({"schedule": "linear", "decay_steps": 2}, [1, 0.5, 0, 0, 0]),
        ({"schedule": "cosine", "warmup_steps": 2}, [0.5, 1, 1, 0.75, 0.25]),
    ],
)
def test_schedules(settings, expected):
    config = TrainerConfig(**settings)
    assert [lr_scale(config, step, 5) for step in range(1, 6)] == pytest.approx(expected)


def dealt(lengths, seed=0, **settings):
    return list(split(lengths, AlgorithmConfig(**settings), np.random.default_rng(seed)))


def test_token_averaging_counts_tokens_alike_and_sequence_averaging_responses():
    assert dealt([1, 9]) == [{0: 1 / 10, 1: 1 / 10}]
    assert dealt([1, 9], loss_average="sequence") == [{0: 1 / 2, 1: 1 / 18}]


def test_gspo_averages_over_responses_unless_told_otherwise():
    assert dealt([1, 9], loss="gspo") == [{0: 1 / 2, 1: 1 / 18}]
    assert dealt([1, 9], loss="gspo", loss_average="token") == [{0: 1 / 10, 1: 1 / 10}]


def test_the_constant_average_divides_by_the_limit_whatever_the_lengths():
    algorithm = AlgorithmConfig(loss_average="constant")
    config = TrainConfig(algorithm=algorithm, rollout=RolloutConfig(max_new_tokens=20))
    for lengths in ([1, 9], [20, 20]):
        assert of_step(list(map(sample, lengths)), config, 1) == [{0: 1 / 40, 1: 1 / 40}]


@pytest.mark.parametrize("average", ["token", "sequence"])
def test_each_epoch_uses_each_sample_once_and_each_minibatch_is_a_mean(average):
    lengths = list(range(1, 11))
    minibatches = dealt(lengths, epochs=2, minibatches=3, loss_average=average)
    assert [len(minibatch) for minibatch in minibatches] == [4, 3, 3] * 2
    first, second = ([i for m in minibatches[at : at + 3] for i in m] for at in (0, 3))
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    for minibatch in minibatches:
        assert sum(weight * lengths[i] for i, weight in minibatch.items()) == pytest.approx(1)


def test_no_minibatch_is_empty_when_few_samples_are_left():
    assert [len(minibatch) for minibatch in dealt([3, 4], minibatches=5)] == [1, 1]


def test_randomness_depends_on_seed_purpose_and_step_and_nothing_else():
    keys = [(seed, use, step) for seed in (0, 1) for use in seeds.Purpose for step in (0, 1)]
    draws = [seeds.generator(*key).random() for key in keys * 2]
    assert draws[: len(keys)] == draws[len(keys) :]
    assert len(set(draws)) == len(keys)


@pytest.mark.parametrize(
    ("key", "settings"),
    [
        ("critic_warmup_steps", {"advantage": "grpo", "critic_warmup_steps": 2}),
        ("gamma", {"advantage": "rloo", "gamma": 0.9}),
        ("scale_by_std", {"scale_by_std": False}),
        ("whiten", {"advantage": "reinforce++", "whiten": False}),
        ("critic_lam", {"advantage": "grpo", "critic_lam": 1.0}),
        ("dual_clip", {"loss": "gspo", "dual_clip": 3}),
        ("dual_clip", {"loss": "cispo", "dual_clip": 3}),
        ("loss_args.tau", {"loss_args": {"tau": 1}}),
        ("loss_args.clip", {"loss": "mine.py:f", "loss_args": {"clip": -1}}),
        ("max_importance_weight", {"importance_band": [0.5, 5], "max_importance_weight": 3}),
        ("use_critic", {"advantage": "grpo", "use_critic": True}),
        ("advantage_args", {"advantage_args": {"a": 1}}),
        ("critic_lam", {"advantage": "mine.py:f", "critic_lam": 0.0}),
        ("gamma", {"advantage": "mine.py:f", "gamma": 0.9}),
        ("lam", {"advantage": "mine.py:f", "use_critic": True, "lam": 0.9}),
        ("kl_target", {"kl_coef": 0, "kl_target": 6}),
        ("kl_budget", {"kl_coef": 0, "kl_budget": 6}),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(key, settings):
    assert [problem.split(":")[0] for problem in AlgorithmConfig(**settings).problems()] == [key]
