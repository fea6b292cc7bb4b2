"""The layout does not change the result."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from actors.bridge import Row
from actors.config import LoraConfig, LossConfig, TrainerConfig
from actors.training.export import Export, export_checkpoint
from actors.types.batches import Weighted
from orchestrator.algorithm.minibatches import split
from orchestrator.config.algorithm import AlgorithmConfig
from tests.tiny import tiny_model
from tests.training import plain, ranks, roles
from tests.training.roles import ALONE, close, same
from tests.trajectories import trajectory

# Odd sizes, so that no tensor divides evenly between two ranks.
ODD = {"hidden_size": 33, "num_attention_heads": 1, "intermediate_size": 35}


def assert_same_training(pair, alone):
    same(pair[0]["weights"], pair[1]["weights"])
    close(pair[0]["weights"], alone["weights"])
    for first, second, whole in zip(*(run["updates"] for run in (*pair, alone)), strict=True):
        assert [first.grad_norm, second.grad_norm] == pytest.approx([whole.grad_norm] * 2, rel=1e-4)
        total = first.sums["loss"] + second.sums["loss"]
        assert total == pytest.approx(whole.sums["loss"], abs=1e-5)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize("role", ["policy", "critic"])
def test_two_ranks_give_the_one_rank_update_and_refuse_a_bad_one_together(two_ranks, role, stage):
    model = tiny_model(**ODD)
    pair = two_ranks(
        ranks.train_roughly, role, model, zero_stage=stage, micro_batch_tokens=16, max_grad_norm=0.2
    )
    assert_same_training(pair, ranks.train(ALONE, role, model, zero_stage=0, max_grad_norm=0.2))


@pytest.mark.parametrize(
    ("role", "family", "settings"),
    [
        ("sft", "gpt2", {"zero_stage": 3, "offload": "parameters", "lora": LoraConfig()}),
        ("rm", "opt", {"zero_stage": 2, "offload": "optimizer"}),
        ("rm", "bloom", {"zero_stage": 3, "gradient_checkpointing": True}),
    ],
)
def test_the_supervised_stages_save_memory_on_two_ranks(two_ranks, role, family, settings):
    pair = two_ranks(ranks.train, role, tiny_model(family), micro_batch_tokens=16, **settings)
    alone = ranks.train(ALONE, role, tiny_model(family), zero_stage=0, lora=settings.get("lora"))
    assert_same_training(pair, alone)


@pytest.mark.parametrize("budget", [1, 4096])
def test_the_token_mean_is_the_same_for_any_micro_batch_and_any_ranks(two_ranks, budget):
    codec, model = roles.policy_codec(tiny_model()), plain.language_model(tiny_model())
    short, long = (codec.transcript(Row("p"), [5, 6], range(10, 10 + n)) for n in (1, 9))
    (dealt,) = split([1, 9], AlgorithmConfig(), np.random.default_rng(0))
    batch = [
        Weighted(trajectory(short, advantages=np.ones(1, np.float32)), dealt[0]),
        Weighted(trajectory(long, advantages=-np.ones(9, np.float32)), dealt[1]),
    ]
    loss = (plain.logprobs(model, long).sum() - plain.logprobs(model, short).sum()) / 10
    expected = plain.gradients(model, loss)
    for results in (
        [ranks.step_on(ALONE, tiny_model(), [batch], micro_batch_tokens=budget)],
        two_ranks(ranks.step_on, tiny_model(), [batch], micro_batch_tokens=budget),
    ):
        assert sum(seen[0][1].sums["loss"] for seen, _ in results) == pytest.approx(0.8)
        close(results[0][1], expected)


OWN_LOSS = """
def loss(response):
    assert response.reward >= 0, "a negative reward"
    if response.row.prompt == "x":
        return 0 * response.advantages
    response.advantages.sub_(response.advantages.mean())
    return -response.advantages * response.logprobs - response.entropy * response.logprobs.mean()
"""


@pytest.fixture
def own_loss(tmp_path):
    (tmp_path / "own_loss.py").write_text(OWN_LOSS)
    return LossConfig(loss=f"{tmp_path}/own_loss.py:loss")


def test_an_own_loss_that_takes_means_has_one_gradient_in_every_layout(two_ranks, own_loss):
    model, total = plain.language_model(tiny_model()), 0
    sampled = roles.transcripts(roles.policy_codec(tiny_model()))
    for transcript in sampled[:-1]:
        logprobs, wave = plain.logprobs(model, transcript), torch.tensor(roles.wave(transcript))
        every = torch.distributions.Categorical(logits=plain.distributions(model, transcript))
        total -= ((wave - wave.mean()) @ logprobs + every.entropy().sum() * logprobs.mean()) / 40
    batch = [Weighted(trajectory(t, advantages=roles.wave(t)), 1 / 40) for t in sampled]
    run, expected = (tiny_model(), [batch]), plain.gradients(model, total)
    for _, gradients in (
        ranks.step_on(ALONE, *run, loss=own_loss),
        two_ranks(ranks.step_on, *run, loss=own_loss, micro_batch_tokens=1)[0],
    ):
        close(gradients, expected)


def test_when_an_own_loss_raises_on_one_rank_both_refuse_the_update_and_say_why(
    two_ranks, own_loss
):
    first, second = two_ranks(ranks.fail_on_the_last_rank, tiny_model(), own_loss)
    assert first == second
    assert "raised AssertionError at own_loss.py:3: a negative reward" in first[0]
    assert first[1] == 0


@pytest.mark.parametrize("budget", [1, 4096])
def test_five_samples_and_then_one_on_two_zero3_ranks(two_ranks, budget):
    model = plain.language_model(tiny_model())
    sampled = roles.transcripts(roles.policy_codec(tiny_model()))
    five = [Weighted(trajectory(t, advantages=roles.wave(t)), 0.1) for t in sampled]
    results = two_ranks(
        ranks.step_on, tiny_model(), [five, five[:1]], zero_stage=3, micro_batch_tokens=budget, lr=0
    )
    logprobs = [plain.logprobs(model, transcript) for transcript in sampled]
    for rank, (seen, _) in enumerate(results):
        for count, (inferred, update) in zip((5, 1), seen, strict=True):
            expected = [each.detach().numpy() for each in logprobs[:count][rank::2]]
            close(inferred, expected)
            close(update.outputs, expected)
    losses = [
        -0.1 * p @ torch.tensor(roles.wave(t)) for p, t in zip(logprobs, sampled, strict=True)
    ]
    close(results[0][1], plain.gradients(model, 0.9 * sum(losses) + losses[0]))


def test_each_layout_goes_on_from_what_another_wrote(two_ranks, tmp_path):
    run, resume = ("policy", tiny_model(**ODD)), None
    layouts = [(2, 3, "none"), (2, 0, "none"), (2, 2, "optimizer"), (1, 3, "none")]
    layouts += [(2, 1, "none"), (2, 3, "parameters")]
    for index, (count, stage, offload) in enumerate(layouts):
        folder, call = tmp_path / str(index), two_ranks if count == 2 else one_rank
        results = call(ranks.train, *run, 1, resume, folder, zero_stage=stage, offload=offload)
        resume = (folder, results[0]["counters"])
        # Every number is stored once, and the ranks store about equally many.
        stored = [load_file(path) for path in folder.glob("exp_avg-*")]
        sizes = [sum(t.numel() for t in each.values() if t.is_floating_point()) for each in stored]
        assert sum(sizes) == sum(weight.numel() for weight in results[0]["weights"].values())
        assert max(sizes) < 1.05 * sum(sizes) / count
    expected = ranks.train(ALONE, *run, steps=len(layouts), zero_stage=0)["weights"]
    for rank in results:
        close(rank["weights"], expected)


def one_rank(function, *args, **settings):
    return [function(ALONE, *args, **settings)]


def test_damage_that_one_rank_finds_is_raised_by_all_and_they_can_load_again(two_ranks, tmp_path):
    first, second = two_ranks(ranks.fall_back, tiny_model(), tmp_path)
    assert first[0] == second[0]
    assert f"{tmp_path}/later/exp_avg-00001.safetensors is damaged" in first[0]
    assert first[1] == second[1] == 0


@pytest.mark.parametrize(("family", "stage"), [("gpt2", 3), ("llama", 2)])
def test_an_export_from_two_ranks_holds_the_trained_weights(two_ranks, family, stage, tmp_path):
    model = tiny_model(family)
    trained = two_ranks(ranks.train, "policy", model, save_to=tmp_path / "saved", zero_stage=stage)
    config = TrainerConfig(model=model, dtype="fp32")
    export_checkpoint(
        Export("policy", tmp_path / "saved", config, [], False, None), tmp_path / "to"
    )
    exported = plain.weights(plain.language_model(tmp_path / "to"))
    same(exported, trained[0]["weights"])
    assert roles.distance(exported, plain.weights(plain.language_model(model))) > 0.1
