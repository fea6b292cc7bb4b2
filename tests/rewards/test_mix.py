import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from actors.errors import RunError
from actors.rewards import RewarderConfig, Score
from orchestrator.algorithm.rewards import RewardMix
from tests.rewards.samples import config, sample, samples


def combine(mix, *numbers):
    scores = [each if isinstance(each, Score) else Score(each) for each in numbers]
    return mix.combine(samples(*"x" * len(scores)), {"a": scores})


def mix_of(**settings):
    return RewardMix({"a": RewarderConfig(**settings)})


def test_the_reward_is_the_weighted_sum_of_clipped_scores_less_the_penalty():
    mix = RewardMix(
        {"a": RewarderConfig(weight=2, clip=[0, 1]), "b": RewarderConfig(weight=-1)}, 10
    )
    batch = [sample("x"), sample("y", finish="length"), sample("z", finish="stop")]
    scores = {"a": [Score(5), Score(0.5), Score()], "b": [Score(1), Score(), Score()]}
    rewards = mix.combine(batch, scores)
    assert rewards.total == [1, -9, 0]
    assert rewards.parts == [{"a": 1, "b": 1}, {"a": 0.5, "b": None}, {"a": None, "b": None}]
    assert rewards.metrics["reward/mean"] == pytest.approx(-8 / 3)
    assert rewards.metrics["reward/std"] == pytest.approx(np.std([1, -9, 0]))
    assert (rewards.metrics["reward/a"], rewards.metrics["reward/unscored"]) == (2.75, 1)


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), Score(error="it broke")])
def test_a_nan_reward_names_the_sample_and_leaves_the_statistics_untouched(bad):
    mix = mix_of(normalize=True, clip=[0, 1])
    before = mix.state()
    with pytest.raises(RunError, match=r"rewards\.a could not score row 1"):
        combine(mix, 1.0, bad)
    assert mix.state() == before


def test_eight_equal_rewards_normalise_to_zero():
    assert combine(mix_of(normalize=True), *[0.1] * 8).total == [0] * 8


@pytest.mark.parametrize(("on_error", "total", "dropped"), [("drop", None, 1), (-3, -6, 0)])
def test_a_failure_is_dropped_or_replaced_and_counted(on_error, total, dropped):
    rewards = combine(mix_of(on_error=on_error, weight=2, clip=[0, 1]), 1, float("nan"))
    assert rewards.total == [2, total]
    counted = [rewards.metrics[f"reward/{key}"] for key in ("a", "a/failures", "dropped")]
    assert counted == [1, 1, dropped]


def test_a_batch_without_any_reward_reports_no_mean():
    assert "reward/mean" not in combine(mix_of(on_error="drop"), Score(error="no")).metrics


def test_an_overflow_follows_on_overflow_and_not_on_error():
    overflow = Score(error="too long", overflow=True)
    rewards = combine(RewardMix({"a": config("model", on_overflow=-1)}), overflow)
    assert (rewards.total, rewards.metrics["bridge/rewards.a/overflows"]) == ([-1], 1)
    with pytest.raises(RunError, match=r"rewards\.a\.on_overflow"):
        combine(RewardMix({"a": config("model", on_error=0)}), overflow)


@given(st.lists(st.lists(st.integers(-99, 99), min_size=1, max_size=6), min_size=1, max_size=4))
def test_normalisation_uses_every_score_so_far_also_across_a_restart(batches):
    state = {}
    for batch in batches:
        mix = mix_of(normalize=True)
        mix.restore(json.loads(json.dumps(state)))
        assert combine(mix.without_statistics(), 1e6).total == [1e6]
        rewards = combine(mix, *batch)
        state = mix.state()
    seen = np.concatenate(batches)
    expected = (np.array(batches[-1]) - seen.mean()) / (seen.std() or 1)
    assert rewards.total == pytest.approx(expected, abs=1e-9)


def test_counts_are_summed_and_logs_averaged():
    counts = [{"retries": n, "logs/acc": n, "bridge/cut": n} for n in (1, 3)]
    metrics = combine(mix_of(), *(Score(0, counts=each) for each in counts)).metrics
    keys = ("reward/a/retries", "reward/a/logs/acc", "bridge/rewards.a/cut")
    assert [metrics[key] for key in keys] == [4, 2, 4]


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ({}, True),
        ({"task": "maths"}, True),
        ({"task": "math"}, False),
        ({"task": ["code", "maths"], "level": 1}, True),
        ({"task": "maths", "level": 2}, False),
        ({"extra_info.hard": True}, True),
        ({"absent": "maths"}, False),
    ],
)
def test_where_filters_rows_by_their_columns(where, expected):
    row = sample("x", task="maths", level="1", extra_info={"hard": True}).row
    assert mix_of(where=where).applies("a", row) is expected


def test_a_rewarder_that_miscounts_is_named():
    with pytest.raises(RunError, match=r"rewards\.a gave 1 scores for 2 samples"):
        mix_of().combine(samples("x", "y"), {"a": [Score(1)]})
