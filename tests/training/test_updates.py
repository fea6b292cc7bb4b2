"""The policy's and the critic's updates on one rank, against plain torch and transformers."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from actors.bridge import Row
from actors.config import LoraConfig, LossConfig, ReferenceConfig
from actors.errors import RunError
from actors.roles.reference import Reference
from actors.types.batches import Weighted
from actors.types.sample import Sample
from tests.tiny import tiny_model
from tests.training import plain, roles
from tests.training.roles import close, floats, same, wave
from tests.trajectories import trajectory

STAGES = [0, 1, 2, 3]


@pytest.mark.parametrize("stage", STAGES)
def test_the_policy_steps_as_adamw_does_with_clipping_decay_and_a_schedule(stage):
    policy = roles.build(
        "policy", tiny_model(), zero_stage=stage, max_grad_norm=0.1, weight_decay=0.1
    )
    model, batch = plain.language_model(tiny_model()), roles.batch_for(policy)
    matrices = [p for p in model.parameters() if p.ndim > 1]
    others = [p for p in model.parameters() if p.ndim == 1]
    adam = plain.adam([{"params": matrices, "weight_decay": 0.1}, {"params": others}])
    for scale in (1.0, 0.5):
        gain = sum(
            item.weight * plain.logprobs(model, t) @ torch.tensor(wave(t))
            for item in batch
            for t in [item.example.transcript]
        )
        plain.gradients(model, -gain)
        norm = float(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1))
        for group in adam.param_groups:
            group["lr"] = 0.05 * scale
        adam.step()
        assert norm > 0.2
        assert roles.update(policy, batch, scale).grad_norm == pytest.approx(norm, rel=1e-4)
    close(roles.weights(policy), plain.weights(model))


def test_the_critic_steps_as_adamw_does_with_a_rate_of_its_own_for_the_head():
    folder = tiny_model(labels=1)
    critic, model = roles.build("critic", folder, head_lr=0.2), plain.classifier(folder)
    head = {"params": model.score.parameters(), "lr": 0.2}
    adam = plain.adam([{"params": model.base_model.parameters()}, head])
    for _ in range(2):
        loss = 0
        for item in roles.batch_for(critic):
            values = plain.values(model, item.example.transcript)
            old, returns = torch.tensor(item.example.values), torch.tensor(item.example.returns)
            near = old + (values - old).clamp(-0.2, 0.2)
            loss += (
                item.weight * torch.max((values - returns) ** 2, (near - returns) ** 2).sum() / 2
            )
        plain.gradients(model, loss)
        adam.step()
        sums = roles.update(critic).sums
        assert sums["loss"] == pytest.approx(loss.item(), rel=1e-4)
        assert sums["clip_fraction"] > 0
    close(roles.weights(critic), plain.weights(model))
    assert critic.notes() == []


def test_a_new_value_head_is_announced_and_learns_ten_times_as_fast():
    critic = roles.build("critic", tiny_model())
    before = roles.weights(critic)["score.weight"]
    roles.update(critic)
    gradient = roles.gradients(critic)["score.weight"]
    close(roles.weights(critic)["score.weight"], before - 0.5 * gradient / (gradient.abs() + 0.1))
    assert critic.notes() == ["has a new value head, which this run trains"]


@pytest.mark.parametrize(("exact", "estimator"), [(False, "k3"), (True, "k3"), (False, "k1")])
def test_clipping_kl_importance_weights_and_entropy_add_up_to_the_plain_gradient(exact, estimator):
    config = LossConfig(
        clip_high=0.3,
        dual_clip=1.5,
        entropy_coef=0.1,
        kl_estimator=estimator,
        max_importance_weight=1.5,
    )
    policy = roles.build("policy", tiny_model(), loss=config, micro_batch_tokens=30)
    model = plain.language_model(tiny_model())
    batch, loss, mean_entropy = [], 0, 0
    for number, transcript in enumerate(roles.transcripts(policy.codec)):
        new, every = plain.logprobs(model, transcript), plain.distributions(model, transcript)
        old, sampler, anchor = (new.detach() + torch.tensor(wave(transcript, n)) for n in (2, 4, 5))
        advantages, weight = torch.tensor(wave(transcript, number)), (number + 1) / 100
        example = trajectory(
            transcript,
            logprobs=sampler.numpy(),
            reference=anchor.numpy(),
            old_logprobs=old.numpy(),
            advantages=advantages.numpy(),
        )
        batch.append(Weighted(example, weight))

        ratio = (new - old).exp()
        gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.3) * advantages)
        gain = torch.where(advantages < 0, torch.max(gain, 1.5 * advantages), gain)
        k3 = (anchor - new).exp() - (anchor - new) - 1
        penalty = 0.3 * k3 if estimator == "k3" else 0  # k1 is in the advantages.
        entropy = torch.distributions.Categorical(logits=every).entropy()
        importance = 1 if exact else (old - sampler).exp().clamp(max=1.5)
        loss += weight * (importance * (penalty - gain) - 0.1 * entropy).sum()
        mean_entropy += weight * entropy.sum().item()

    sums = policy.update(batch, 1.0, kl_coef=0.3, exact=exact).sums
    assert sums["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert sums["entropy"] == pytest.approx(mean_entropy, rel=1e-4)
    close(roles.gradients(policy), plain.gradients(model, loss))


def test_tokens_outside_the_importance_band_give_no_gradient_and_stay_in_the_denominator():
    policy = roles.build("policy", tiny_model(), loss=LossConfig(importance_band=[0.5, 5.0]))
    model = plain.language_model(tiny_model())
    transcript = policy.codec.transcript(Row("p"), [5, 6], [10, 11, 12, 13])
    logprobs = plain.logprobs(model, transcript)
    sampler = logprobs.detach() - torch.tensor([0.4, 0.6, 4, 6]).log()
    example = trajectory(transcript, logprobs=sampler.numpy(), advantages=[1] * 4)
    sums = policy.update([Weighted(example, 1 / 4)], 1.0, kl_coef=0, exact=False).sums
    assert [sums["loss"], sums["masked_fraction"]] == pytest.approx([-4.6 / 4, 0.5], rel=1e-4)
    expected = plain.gradients(model, -(0.6 * logprobs[1] + 4 * logprobs[2]) / 4)
    close(roles.gradients(policy), expected)


def test_the_entropy_bonus_alone_raises_the_entropy():
    policy = roles.build("policy", tiny_model(), loss=LossConfig(entropy_coef=1.0))
    sampled = roles.transcripts(policy.codec)
    batch = [Weighted(trajectory(t, advantages=0 * wave(t)), 0.02) for t in sampled]
    first, second = (roles.update(policy, batch).sums["entropy"] for _ in range(2))
    assert second > first + 0.01


@pytest.mark.parametrize("packing", [True, False])
def test_an_end_token_that_is_also_the_pad_is_attended_to_and_trained(packing):
    folder = tiny_model(pad_token_id=2)
    policy, model = roles.build("policy", folder, packing=packing), plain.language_model(folder)
    sampled = [policy.codec.transcript(Row("p"), [1, 5, 2, 6], ids) for ids in ([7, 2], [8, 9, 2])]
    batch = [Weighted(trajectory(t, advantages=wave(t) * 0 + 1), 1 / 5) for t in sampled]
    expected = [plain.logprobs(model, transcript) for transcript in sampled]
    outputs = roles.update(policy, batch).outputs
    assert [len(output) for output in outputs] == [2, 3]
    close([torch.tensor(output) for output in outputs], expected)
    found, wanted = roles.gradients(policy), plain.gradients(model, -torch.cat(expected).mean())
    close(found, wanted)


def test_dropout_in_the_config_leaves_ratio_one_and_kl_zero_under_checkpointing():
    folder = tiny_model("gpt2", attn_pdrop=0.5, embd_pdrop=0.5, resid_pdrop=0.5)
    policy = roles.build("policy", folder, gradient_checkpointing=True)
    reference = Reference(
        ReferenceConfig(model=folder, dtype="fp32"), policy.codec.vocabulary.fingerprint, 1.0
    )
    sampled = roles.transcripts(policy.codec)
    old = policy.logprobs(sampled)
    close([each.logprobs for each in reference.logprobs(sampled)], old)

    passes = []
    policy.model.pretrained.transformer.h[0].ln_1.register_forward_hook(
        lambda *_: passes.append(None)
    )
    close(roles.update(policy).outputs, old)
    assert len(passes) == 2  # Forward, and again for the backward pass.


@pytest.mark.parametrize("stage", STAGES)
def test_a_gradient_that_is_not_finite_leaves_no_trace(stage):
    policy, untroubled = (roles.build("policy", tiny_model(), zero_stage=stage) for _ in range(2))
    for poison in (math.nan, math.inf):
        before = roles.weights(policy)
        with pytest.raises(RunError, match="policy: the gradient is not finite"):
            roles.update(policy, roles.batch_for(policy, poison))
        same(roles.weights(policy), before)
        roles.update(policy)
        roles.update(untroubled)
        close(roles.weights(policy), roles.weights(untroubled), 1e-6)


def test_a_response_of_only_the_end_token_trains():
    policy, model = roles.build("policy", tiny_model()), plain.language_model(tiny_model())
    transcript = policy.codec.transcript(Row("p"), [5], [2])
    roles.update(policy, [Weighted(trajectory(transcript, advantages=floats(1)), 1.0)])
    close(roles.gradients(policy), plain.gradients(model, -plain.logprobs(model, transcript).sum()))


@pytest.mark.parametrize("stage", [2, 3])
def test_a_policy_without_its_adapters_is_the_reference_also_after_training(stage):
    policy = roles.build("policy", tiny_model(), zero_stage=stage, lora=LoraConfig(), lr=0.2)
    reference = Reference(
        ReferenceConfig(model=tiny_model(), dtype="fp32"), policy.codec.vocabulary.fingerprint, 1.0
    )
    sampled = roles.transcripts(policy.codec)
    expected = [each.logprobs for each in reference.logprobs(sampled)]
    for _ in range(3):
        close([each.logprobs for each in policy.reference_logprobs(sampled)], expected)
        roles.update(policy)
    assert np.abs(np.concatenate(policy.logprobs(sampled)) - np.concatenate(expected)).max() > 0.1


@pytest.mark.parametrize(("family", "tokenizer"), [("gpt2", "wordpiece"), ("llama", "pieces")])
def test_values_are_equal_for_as_long_as_two_responses_are(family, tokenizer):
    critic = roles.build("critic", tiny_model(family, tokenizer))
    texts = [("He is ", "unhappy"), ("He is ", "unhelpful")]
    sampled = roles.transcripts(roles.policy_codec(tiny_model()), texts)
    happy, helpful = (critic.values([transcript])[0].values for transcript in sampled)
    assert (len(happy), len(helpful)) == (8, 10)
    close(happy[:4], helpful[:4], 1e-6)
    assert abs(happy[4] - helpful[4]) > 1e-4


def test_a_response_too_long_for_the_critic_is_dropped_alone_or_fails_by_name():
    texts = [("a", "b"), ("a", "c" * 60)]
    short, long = roles.transcripts(roles.policy_codec(tiny_model()), texts)
    long = replace(long, row=Row("a", name="row 7"))
    critic = roles.build("critic", tiny_model(), max_length=40, on_overflow="drop")
    dropped, kept = critic.values([long, short])
    assert (dropped.by, len(kept.values)) == ("critic", 2)
    assert "row 7" in dropped.reason
    found = Sample.of(trajectory(long)).with_values(dropped)
    assert (found.trajectory.get().values, found.dropped) == (None, (dropped,))
    assert found.counts == {"critic": {"overflows": 1}}
    with pytest.raises(RunError, match=r"critic\.on_overflow=drop"):
        roles.build("critic", tiny_model(), max_length=40).values([long, short])


def test_a_trainer_starts_in_a_process_group_that_another_library_made(monkeypatch):
    first = roles.update(roles.build("policy", tiny_model()))
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"):
        monkeypatch.delenv(name)
    assert roles.update(roles.build("policy", tiny_model())).sums == first.sums
