import pytest

from orchestrator.telemetry.health import Health
from tests.report.synthetic import CONFIG, healthy_metrics

FOREIGN = CONFIG | {"reference": {"model": "EleutherAI/pythia-70m"}}
BY_TEXT, BY_IDS = {"bridge/reference/inflation": 1.03}, {"bridge/reference/inflation": 1.0}


def odd_splits(step):
    return {"bridge/noncanonical": step / 50}


def watch(changes=lambda step: {}, config=CONFIG, steps=40, seed=0):
    health = Health(config)
    lines = (line | changes(line["step"]) for line in healthy_metrics(steps, seed))
    return [warning for line in lines for warning in health.observe(line)]


@pytest.mark.parametrize("config", [CONFIG, FOREIGN], ids=["native", "foreign"])
def test_a_healthy_run_draws_no_warning(config):
    assert [warning for seed in range(30) for warning in watch(config=config, seed=seed)] == []
    assert watch(config=config, steps=2000) == []


@pytest.mark.parametrize(
    ("kind", "setting", "config", "changes"),
    [
        ("runaway_kl", "algorithm.kl_coef", CONFIG, lambda step: {"kl": 1.2**step}),
        ("constant_reward", "data.samples_per_prompt", CONFIG, lambda step: {"response/tied": 1}),
        ("entropy_collapse", "policy.lr", CONFIG, lambda step: {"policy/entropy": 4 * 0.9**step}),
        ("cut_responses", "rollout.max_new_tokens", {}, lambda step: {}),
        ("useless_critic", "critic.lr", CONFIG, lambda step: {"critic/explained_variance": -0.01}),
        ("odd_splits", "reference.model", FOREIGN, lambda step: BY_TEXT | odd_splits(step)),
    ],
)
def test_each_fault_draws_one_warning_that_names_a_setting(kind, setting, config, changes):
    (warning,) = watch(changes, config)
    assert warning.kind == kind
    assert setting in warning.message


@pytest.mark.parametrize(
    ("config", "crossing", "advice"),
    [
        (CONFIG | {"rollout": {"top_p": 0.9, "ignore_eos": True}}, BY_IDS, "rollout.top_p=1."),
        (CONFIG | {"algorithm": {"max_staleness": 1}}, BY_IDS, "algorithm.max_staleness=0."),
        (FOREIGN, BY_TEXT, "a reference.model with the policy's tokenizer."),
        (FOREIGN, {"bridge/reference/inflation": 0.9, "bridge/reference/overflows": 1}, "the same"),
        (FOREIGN, BY_IDS, "the same policy.dtype and reference.dtype"),
    ],
)
def test_negative_kl_draws_only_the_advice_that_applies(config, crossing, advice):
    (warning,) = watch(lambda step: crossing | {"kl": -0.5}, config)
    assert warning.kind == "negative_kl"
    assert f"Try {advice}" in warning.message


def test_a_reward_that_never_varies_draws_a_warning():
    (warning,) = watch(lambda step: {"reward/mean": 0.0, "reward/std": 0.0})
    assert (warning.kind, warning.step) == ("constant_reward", 3)


def stuck_after_20(reward):
    stuck = {"reward/mean": reward, "reward/std": 0.0, "response/tied": 1}
    return lambda step: stuck if step > 20 else {}


def test_a_solved_task_draws_a_warning_only_after_ten_steps_and_blames_no_rewarder():
    (warning,) = watch(stuck_after_20(1.0))
    assert (warning.kind, warning.step) == ("constant_reward", 30)
    assert "lower run.steps" in warning.message


def test_a_reward_that_falls_to_a_constant_draws_a_warning_at_once():
    (warning,) = watch(stuck_after_20(0.0))
    assert warning.step == 23
    assert "fix the rewards section" in warning.message


def test_a_constant_rewarder_is_named_though_the_sum_varies():
    (warning,) = watch(lambda step: {"reward/sentiment": 0.0})
    assert "rewards.sentiment" in warning.message


@pytest.mark.parametrize(
    ("config", "changes"),
    [
        (CONFIG, lambda step: {"kl": 500.0} if step == 20 else {}),
        (CONFIG, lambda step: {"kl": step, "response/length": 800}),
        (FOREIGN, lambda step: {"kl": 30 + step / 4}),
        (CONFIG, lambda step: {"kl": -1e-6}),
        (CONFIG, lambda step: {"reward/std": 0.0}),
        (CONFIG, lambda step: {"policy/entropy": 0.2}),
        (CONFIG, lambda step: {"critic/explained_variance": step / 20 - 2}),
        (FOREIGN, lambda step: BY_IDS | odd_splits(step)),
        (CONFIG, lambda step: {"response/tied": 0.9}),
    ],
    ids=[
        "one spike",
        "long responses",
        "a distant reference",
        "rounding",
        "one sample a step",
        "a confident model",
        "a critic that is climbing",
        "odd splits with another model of the same vocabulary",
        "some prompts that still teach",
    ],
)
def test_what_only_looks_like_a_fault_draws_none(config, changes):
    assert watch(changes, config) == []


def test_a_fault_warns_again_only_after_it_has_been_gone_a_while():
    bad = {*range(10, 15), *range(20, 25), *range(80, 85)}
    warnings = watch(lambda step: {"kl": 99.0} if step in bad else {}, steps=100)
    assert [warning.step for warning in warnings] == [11, 81]


@pytest.mark.parametrize("gap", [None, float("nan")])
def test_missing_values_draw_no_warning(gap):
    keys = next(healthy_metrics()).keys() - {"step"}
    assert watch(lambda step: dict.fromkeys(keys, gap), config=None) == []
