"""Two ranks that split each row give what one rank gives."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from actors.bridge import Row, Tokens
from actors.config import LoraConfig, LossConfig, TrainerConfig
from actors.dry_load import dry_load
from actors.errors import InputError
from actors.types.batches import Weighted
from actors.types.trajectory import Key, Trajectory
from benchmarks.families.roles import SEQUENCES, plain_model
from benchmarks.families.tiny import tiny_family
from orchestrator.cluster.fleet import Fleet
from tests.models import plain as by_sequence
from tests.models.test_episodes import played
from tests.plan.published import run_check
from tests.runs import InProcess, Run, tiny_settings
from tests.tiny import tiny_model
from tests.training import plain, ranks, roles
from tests.training.roles import ALONE, close
from tests.trajectories import trajectory

SPLIT = {"sequence_parallel": 2}
LORA, CHECKPOINTING = {"lora": LoraConfig()}, {"gradient_checkpointing": True}


@pytest.mark.parametrize(
    ("role", "family", "settings"),
    [
        ("policy", "llama", {"zero_stage": 0, "loss": LossConfig(loss="gspo", entropy_coef=0.1)}),
        ("policy", "qwen2", {"zero_stage": 1, "loss": LossConfig(loss="cispo")} | LORA),
        ("policy", "qwen2", {"zero_stage": 3, "micro_batch_tokens": 8} | CHECKPOINTING),
        ("critic", "gpt_neox", {"zero_stage": 2}),
        ("critic", "llama", {"zero_stage": 3, "micro_batch_tokens": 8} | LORA | CHECKPOINTING),
        ("sft", "gpt2", {"zero_stage": 2, "micro_batch_tokens": 8} | CHECKPOINTING),
        ("rm", "opt", {"zero_stage": 3}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_each_role_has_one_ranks_outputs_loss_and_gradient(two_ranks, role, family, settings):
    """qwen2 has one head of keys, which both ranks need."""
    run = (role, tiny_model(family))
    alone = ranks.one_update(ALONE, *run, **settings)
    pair = two_ranks(ranks.one_update, *run, **settings | SPLIT)
    for rank, found in enumerate(pair):
        assert found["layout"] == "shared"
        close(found["gradients"], alone["gradients"])
        close(found["update"].outputs, alone["update"].outputs[rank::2])
    assert alone["update"].grad_norm > 0.01
    for name, whole in alone["update"].sums.items():
        assert sum(each["update"].sums[name] for each in pair) == pytest.approx(whole, abs=1e-5)
    # Neither does the other's work again. A row of odd length gets one more token.
    assert pair[0]["tokens"] == pair[1]["tokens"] == pytest.approx(alone["tokens"] / 2, rel=0.1)


OWN_LOSS = """
def loss(response):
    return response.entropy.flip(0) * response.logprobs.cumsum(0)
"""


def test_an_own_loss_sees_the_whole_of_a_response_that_only_one_rank_was_given(two_ranks, tmp_path):
    (tmp_path / "own.py").write_text(OWN_LOSS)
    model, codec = plain.language_model(tiny_model()), roles.policy_codec(tiny_model())
    sampled = codec.transcript(Row("p"), [5, 6], range(10, 22))
    logprobs, every = plain.logprobs(model, sampled), plain.distributions(model, sampled)
    entropy = -(every.exp() * every).sum(-1)
    expected = plain.gradients(model, entropy.flip(0) @ logprobs.cumsum(0) / 1000)

    batch = [Weighted(trajectory(sampled, advantages=roles.wave(sampled)), 1 / 1000)]
    loss = LossConfig(loss=f"{tmp_path}/own.py:loss")
    first, second = two_ranks(ranks.step_on, tiny_model(), [batch], loss=loss, **SPLIT)
    close(first[0][0][0], [logprobs.detach().numpy()])
    assert second[0][0][0] == []
    close([first[1], second[1]], [expected] * 2)


def test_each_rank_gets_its_own_episodes_actions_in_turn_order(two_ranks):
    batch = []
    for episode, turns in zip(*played(tiny_model()), strict=True):
        signs = np.sin(np.arange(sum(len(turn.reads) for turn in turns), dtype=np.float32))
        sampled = Trajectory(Key(1, 0, 0), episode, 0 * signs, 0 * signs, advantages=signs)
        batch.append(Weighted(sampled, 0.1))
    [(logprobs, update)], gradients = ranks.step_on(ALONE, tiny_model(), [batch])
    for rank, found in enumerate(two_ranks(ranks.step_on, tiny_model(), [batch], **SPLIT)):
        [(own_logprobs, own_update)], own_gradients = found
        close([own_logprobs, own_update.outputs], [logprobs[rank::2], update.outputs[rank::2]])
        close(own_gradients, gradients)


@pytest.mark.parametrize("stage", [0, 2])
def test_in_bf16_the_gradient_is_within_rounding(two_ranks, stage):
    """Stage 0 computes under autocast, and stage 2 on weights in bf16."""
    exact = ranks.one_update(ALONE, "sft", tiny_model())
    run = ("sft", tiny_model())
    found, _ = two_ranks(ranks.one_update, *run, zero_stage=stage, dtype="bf16", **SPLIT)
    error = roles.distance(found["gradients"], exact["gradients"])
    assert 0 < error < 0.05 * exact["update"].grad_norm


def test_a_critics_pass_for_its_values_serves_for_its_update(two_ranks):
    alone = ranks.one_update(ALONE, "critic", tiny_model())
    for found in two_ranks(ranks.one_update, "critic", tiny_model(), values_first=True, **SPLIT):
        close(found["gradients"], alone["gradients"])
        assert found["tokens"] < 0.6 * alone["tokens"]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        pytest.param("gemma3", {"sliding_window": 4}, id="a wrapper with sliding windows"),
        pytest.param("deepseek_v3", {}, id="experts, and values that are narrower than keys"),
        pytest.param("qwen2_vl", {}, id="multimodal RoPE"),
    ],
)
def test_attention_of_other_kinds_is_split_too(two_ranks, family, settings):
    folder = tiny_family(family, **settings)
    expected, _ = by_sequence.logprobs(plain_model(folder), SEQUENCES, 264)
    for found in two_ranks(ranks.infer, folder, SEQUENCES, **SPLIT):
        close(np.concatenate(found), expected.detach().numpy(), 1e-4)


def test_a_shard_is_rotated_by_the_length_of_its_whole_sequence(two_ranks, tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    folder = by_sequence.rewritten(tiny_model(), tmp_path, dict)
    settings = json.loads((tmp_path / "config.json").read_text())
    settings |= {"rope_parameters": rope, "max_position_embeddings": 16}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    long = Tokens(np.arange(5, 45, dtype=np.int32), 4, np.arange(3, 39, dtype=np.int32))
    sequences = [long, replace(long, ids=long.ids[:10], reads=long.reads[:6])]
    alone = [by_sequence.logprobs(plain_model(folder), [each])[0] for each in sequences]
    for found in two_ranks(ranks.infer, folder, sequences, max_length=64, **SPLIT):
        close(found, [each.detach().numpy() for each in alone], 1e-4)


def test_a_model_that_mixes_tokens_outside_attention_is_found_out_as_it_loads(two_ranks):
    first, second = two_ranks(ranks.refusal_of_a_token_shift, tiny_model(), **SPLIT)
    assert first == second
    assert "sequence_parallel: " in first
    assert "changed its hidden states in a trial" in first


@pytest.mark.parametrize(
    ("role", "model", "workers", "message"),
    [
        ("policy", lambda: tiny_family("qwen3_5_text"), 2, "linear_attention layers would carry"),
        ("policy", lambda: tiny_family("gpt_oss"), 2, "such as sinks"),
        ("policy", lambda: tiny_family("llama4_text"), 2, "temperature depends on a token's place"),
        ("critic", lambda: tiny_model("bloom"), 2, "its own attention code"),
        ("critic", tiny_model, 4, "4 workers cannot divide the 2 attention heads .* one of 1, 2$"),
        ("model", lambda: tiny_model("bert", "wordpiece"), 2, "pools the tokens in its own way"),
    ],
)
def test_a_model_that_cannot_be_split_is_refused_without_its_weights(role, model, workers, message):
    config = TrainerConfig(model=model(), workers=workers, sequence_parallel=workers)
    key = "" if role == "model" else f"{role}."
    with pytest.raises(InputError, match=f"^{key}sequence_parallel: .*{message}"):
        dry_load(role, config, ranks=role == "model")


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ({"workers": 3}, "policy.workers: 3 is not a multiple of sequence_parallel=2"),
        ({"workers": 2, "packing": False}, "policy.packing: sequence_parallel splits a packed row"),
        ({"workers": 4, "sequence_parallel": 4}, "policy.sequence_parallel: 4 workers cannot"),
    ],
)
def test_check_refuses_settings_that_cannot_be_split(policy, message, tmp_path, capsys):
    run = Run(tiny_settings(tmp_path, policy=SPLIT | policy))
    assert message in " ".join(run_check(capsys, run.config, status=2).split())


def test_a_run_in_one_process_has_nothing_to_split(tmp_path):
    settings = tiny_settings(tmp_path, policy=SPLIT | {"workers": 2}, run={"steps": 1})
    assert InProcess(settings).finish().column("step") == [1]


def test_a_role_is_not_scaled_to_workers_that_cannot_split_evenly(tmp_path):
    fleet = Fleet(SimpleNamespace(cluster=None, max_retries=0, logs=tmp_path), {})
    fleet.trainers["policy"] = SimpleNamespace(config=TrainerConfig(workers=2, **SPLIT), size=2)
    assert fleet.sizes_with({"policy": 4}) == {"policy": 4}
    with pytest.raises(InputError, match=r"policy.workers: 3 is not a multiple of sequence_par"):
        fleet.sizes_with({"policy": 3})
