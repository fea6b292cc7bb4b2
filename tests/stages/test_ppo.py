"""The real step, with every role in this process."""

import itertools
import json
import sys
import threading
from statistics import fmean

import pytest

from tests.runs import InProcess, tiny_settings
from tests.tiny import tiny_model

FAMILIES = [
    ("llama", "pieces"),
    ("gpt2", "bytes"),
    ("gpt_neox", "bpe"),
    ("opt", "pieces"),
    ("bloom", "bytes"),
    ("qwen2", "bpe"),
]


def finished(folder, **changes):
    return InProcess(tiny_settings(folder, **changes)).finish()


def test_one_step_samples_scores_and_trains_both_models(tmp_path):
    run = finished(tmp_path, run={"steps": 1})
    [metrics], samples = run.lines("metrics"), run.lines("samples")
    letters = [sum("a" <= each <= "z" for each in sample["response"]) for sample in samples]
    assert len(samples) == 4
    assert metrics["reward/mean"] == pytest.approx(fmean(letters) / 8)
    assert metrics["rollout/logprob_gap"] < 1e-5
    assert abs(metrics["kl"]) < 1e-5
    assert min(metrics["policy/grad_norm"], metrics["critic/grad_norm"]) > 0


@pytest.mark.parametrize("turn", range(7))
def test_every_family_plays_every_role_beside_other_families(tmp_path, turn):
    policy, critic, reference, scorer = (FAMILIES[(turn + n) % 6] for n in (0, 1, 2, 4))
    scorer = ("bert", "wordpiece") if turn == 6 else scorer
    run = finished(
        tmp_path,
        run={"steps": 1},
        data={"samples_per_prompt": 2},
        policy={"model": tiny_model(*policy), "lr": 1e-4},
        critic={"model": tiny_model(*critic), "lr": 1e-4},
        reference={"model": tiny_model(*reference)},
        rewards={"letters": None, "rm": {"kind": "model", "model": tiny_model(*scorer, labels=1)}},
        algorithm={"epochs": 2},
    )
    [metrics] = run.lines("metrics")
    assert metrics["reward/std"] > 0
    assert metrics["rollout/logprob_gap"] < 1e-4
    assert metrics["policy/loss"] < -1e-5, "it starts at 0, and the second epoch finds it lower"
    assert metrics["critic/grad_norm"] > 0


@pytest.mark.parametrize(
    "algorithm",
    [
        {"advantage": "gae"},
        {"advantage": "grpo"},
        {"advantage": "grpo", "scale_by_std": False},
        {"advantage": "rloo"},
        {"advantage": "reinforce++"},
    ],
    ids=str,
)
def test_each_estimator_teaches_the_policy_to_write_letters(tmp_path, algorithm):
    run = finished(
        tmp_path,
        run={"steps": 16},
        data={"samples_per_prompt": 8},
        policy={"lr": 0.02, "eps": 1e-8, "zero_stage": 0},
        critic={"lr": 1e-3, "zero_stage": 0},
        rollout={"max_new_tokens": 4},
        algorithm=algorithm | {"kl_coef": 0},
        checkpoint={"every": 0},
    )
    rewards = run.column("reward/mean")
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.15


def test_roles_on_the_same_cores_take_one_turn_each_over_four_minibatches(tmp_path):
    scorer = {"kind": "model", "model": tiny_model("bert", "wordpiece", 1)}
    run = finished(tmp_path, rewards={"letters": None, "rm": scorer}, algorithm={"minibatches": 4})
    events = json.loads((run.dir / "trace.json").read_text())
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    spans = sorted((event["ts"], tracks[event["tid"]]) for event in events if event["ph"] == "X")
    turns = [role for role, _ in itertools.groupby(role for _, role in spans if role != "step")]
    assert turns == ["policy", *["rollout", "rewards.rm", "reference", "critic", "policy"] * 3]


def test_the_adaptive_kl_weight_waits_for_the_policy(tmp_path):
    algorithm = {"critic_warmup_steps": 2, "kl_target": 1, "kl_horizon": 4}
    run = finished(tmp_path, run={"steps": 4}, algorithm=algorithm)
    assert run.column("kl/coef") == pytest.approx([0.02, 0.02, 0.02, 0.016])


def test_with_equal_rewards_the_gradient_of_grpo_is_the_penaltys_alone(tmp_path):
    def gradient(kl_coef):
        settings = tiny_settings(
            tmp_path / str(kl_coef),
            run={"steps": 1},
            data={"samples_per_prompt": 4},
            reference={"model": tiny_model("llama", "bpe", seed=1)},
            rewards={"letters": {"weight": 0}},
            algorithm={"advantage": "grpo", "kl_coef": kl_coef},
        )
        return InProcess(settings).finish().column("policy/grad_norm")[0]

    assert gradient(0.1) == pytest.approx(10 * gradient(0.01), rel=1e-3)


def test_a_breakpoint_in_a_rule_stops_on_the_main_thread_of_this_process(tmp_path, monkeypatch):
    stops = []
    monkeypatch.setattr(
        "sys.breakpointhook",
        lambda: stops.append((threading.current_thread(), sys._getframe(1).f_locals["response"])),
    )
    settings = tiny_settings(tmp_path, run={"steps": 1}, policy={"workers": 4})
    (tmp_path / "rules.py").write_text("def letters(prompt, response): breakpoint(); return 1")
    run = InProcess(settings).finish()
    assert stops == [(threading.main_thread(), response) for _, _, response in run.responses()]
