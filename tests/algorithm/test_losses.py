"""The loss terms by hand, and the KL gradients on a policy small enough to enumerate."""

import itertools

import pytest
import torch

from actors.training import losses
from actors.training.policy_losses import cispo, gspo, ppo
from orchestrator.config.algorithm import AlgorithmConfig
from tests.trajectories import response, trajectory, with_advantages


def worked(module, ratios, advantages, **settings):
    """Each action's loss, its slope and whether it was clipped, where all log-probs are -3."""
    logprobs = torch.full([len(ratios)], -3.0, requires_grad=True)
    given = response(logprobs, -3 - torch.tensor(ratios).log(), torch.tensor(advantages))
    terms, metrics = module.loss(given, **settings)
    terms.sum().backward()
    return terms.tolist(), logprobs.grad.tolist(), metrics["clip_fraction"].tolist()


def near(loss, slopes, clipped):
    return pytest.approx(loss, rel=1e-5), pytest.approx(slopes, rel=1e-5), clipped


@pytest.mark.parametrize(
    ("ratio", "advantage", "settings", "loss", "clipped"),
    [
        (1.0, 2, {}, -2.0, False),
        (1.1, 2, {}, -2.2, False),
        (1.5, 2, {}, -2.4, True),
        (0.5, 2, {}, -1.0, False),
        (0.5, -2, {}, 1.6, True),
        (5.0, -2, {}, 10.0, False),
        (1.25, 2, {"clip_high": 0.28}, -2.5, False),
        (1.5, 2, {"clip_high": 0.28}, -2.56, True),
        (0.75, -2, {"clip_high": 0.28}, 1.6, True),
        (5.0, -2, {"dual_clip": 3}, 6.0, True),
        (2.0, -2, {"dual_clip": 3}, 4.0, False),
        (5.0, 2, {"dual_clip": 3}, -2.4, True),
    ],
)
def test_the_clipped_surrogate(ratio, advantage, settings, loss, clipped):
    found = worked(ppo, [ratio], [advantage], **settings)
    assert found == near([loss], [0 if clipped else loss], [clipped])


@pytest.mark.parametrize(
    ("ratios", "advantages", "settings", "loss", "clipped"),
    [
        # The geometric mean of 4 and 1/4 is 1, so neither is clipped.
        ([4, 0.25], [2, 2], {}, [-2, -2], [False, False]),
        ([1.0006, 1], [2, 2], {}, [-2.0006, -2.0006], [False, False]),
        ([1.21, 1], [2, 2], {}, [-2.0008, -2.0008], [True, True]),
        ([0.81, 1], [-2, -2], {}, [1.9994, 1.9994], [True, True]),
        ([0.81, 1], [2, 2], {}, [-1.8, -1.8], [False, False]),
        ([1.21, 1], [2, -3], {}, [-2.0008, 3.3], [True, False]),
        ([1.21, 1], [2, 2], {"clip": 0.05}, [-2.1, -2.1], [True, True]),
        ([1.21, 1], [2, 2], {"clip": 0.05, "clip_high": 0.2}, [-2.2, -2.2], [False, False]),
    ],
)
def test_gspo_clips_the_geometric_mean_of_the_ratios(ratios, advantages, settings, loss, clipped):
    slopes = [0 if flag else each for each, flag in zip(loss, clipped, strict=True)]
    assert worked(gspo, ratios, advantages, **settings) == near(loss, slopes, clipped)


@pytest.mark.parametrize(
    ("ratio", "advantage", "settings", "weight"),
    [
        (3.0, 2, {}, 3.0),
        (8.0, 2, {}, 5.0),
        (8.0, -2, {}, 5.0),
        (0.01, -2, {}, 0.01),
        (3.0, 2, {"clip_high": 0.28}, 1.28),
        (0.5, 2, {"clip": 0.2}, 0.8),
        (3.0, 2, {"clip": 0.2}, 3.0),
    ],
)
def test_cispo_clips_the_weight_and_keeps_the_gradient(ratio, advantage, settings, weight):
    found = worked(cispo, [ratio], [advantage], **settings)
    assert found == near([3 * weight * advantage], [-weight * advantage], [weight != ratio])


@pytest.mark.parametrize(
    ("value", "clip", "loss", "gradient"),
    [
        (0.1, 0.2, 0.405, -0.9),
        (0.6, 0.2, 0.32, 0),  # It has come far enough toward its target.
        (-0.6, 0.2, 1.28, -1.6),
        (0.6, None, 0.08, -0.4),
    ],
)
def test_the_clipped_value_loss_from_zero_toward_one(value, clip, loss, gradient):
    value = torch.tensor(value, requires_grad=True)
    found, flag = losses.value_loss(value, torch.tensor(0.0), torch.tensor(1.0), clip)
    found.backward()
    assert [found.item(), value.grad.item()] == pytest.approx([loss, gradient], rel=1e-5)
    assert flag.item() == (gradient == 0)


def test_importance_weights_are_capped_above_only():
    trainer, sampler = torch.tensor([0.1, 0.3, 0.9]).log(), torch.tensor([0.4, 0.2, 0.1]).log()
    weights = losses.importance_weights(trainer, sampler, 2.0)
    assert weights.tolist() == pytest.approx([0.25, 1.5, 2.0])


def test_the_importance_band_masks_on_both_sides_and_caps_nothing():
    trainer = torch.tensor([0.1, 0.3, 0.8, 0.9]).log()
    sampler = torch.tensor([0.4, 0.5, 0.2, 0.1]).log()
    weights = losses.banded_weights(trainer, sampler, 0.5, 5.0)
    assert weights.tolist() == pytest.approx([0, 0.6, 4, 0])


@pytest.mark.parametrize("module", [ppo, gspo, cispo])
def test_a_huge_log_ratio_stays_finite(module):
    new, old = torch.tensor([0.0, -500.0], requires_grad=True), torch.tensor([-500.0, 0.0])
    loss = module.loss(response(new, old, -torch.ones(2)))[0]
    loss = (loss + losses.kl_loss(new, old, "k3")).sum()
    loss.backward()
    assert loss.isfinite()
    assert new.grad.isfinite().all()


# Responses are two tokens out of three. Row 0 is the first token's; row 1 + a follows token a.
LOGITS, ANCHOR = torch.randn(2, 4, 3, generator=torch.Generator().manual_seed(0))
REFERENCE = ANCHOR.log_softmax(-1)
RESPONSES = [([0, 1 + a], [a, b]) for a, b in itertools.product(range(3), repeat=2)]


def gradient(function):
    logits = LOGITS.clone().requires_grad_()
    return torch.autograd.grad(function(logits.log_softmax(-1)), logits)[0]


def expected_gradient(token_losses):
    """Of a response's summed loss, over all responses as the policy would sample them."""
    return gradient(
        lambda policy: sum(
            policy[at].sum().exp().detach() * token_losses(policy[at], REFERENCE[at]).sum()
            for at in RESPONSES
        )
    )


def response_kl(policy):
    return sum(policy[at].sum().exp() * (policy[at] - REFERENCE[at]).sum() for at in RESPONSES)


def next_token_kl(policy, first, second):
    """Summed over prefixes, whose probabilities are held fixed."""
    visits = torch.cat([torch.ones(1), policy[0].exp().detach()])
    return visits @ (first.exp() * (first - second)).sum(-1)


def test_k1_as_a_reward_has_the_gradient_of_the_kl_between_whole_responses():
    def surrogate(logprobs, reference):
        old = logprobs.detach()
        sampled = trajectory(2, logprobs=old.tolist(), reference=reference.tolist(), values=[0, 0])
        (found,) = with_advantages([sampled], 1.0, AlgorithmConfig(lam=1.0, whiten=False))
        return ppo.loss(response(logprobs, old, torch.tensor(found.advantages)))[0]

    torch.testing.assert_close(expected_gradient(surrogate), gradient(response_kl))


def test_k2_has_the_gradient_of_the_next_token_kl_from_policy_to_reference():
    found = expected_gradient(lambda own, reference: losses.kl_loss(own, reference, "k2"))
    torch.testing.assert_close(found, gradient(lambda p: next_token_kl(p, p, REFERENCE)))
    assert not torch.allclose(found, gradient(response_kl), atol=1e-3)


def test_k3_has_the_gradient_of_the_next_token_kl_the_other_way_round():
    found = expected_gradient(lambda own, reference: losses.kl_loss(own, reference, "k3"))
    torch.testing.assert_close(found, gradient(lambda p: next_token_kl(p, REFERENCE, p)))


def test_the_mean_of_k3_is_the_kl_from_policy_to_reference():
    policy = LOGITS.log_softmax(-1)
    mean = sum(
        policy[at].sum().exp() * losses.kl_loss(policy[at], REFERENCE[at], "k3").sum()
        for at in RESPONSES
    )
    torch.testing.assert_close(mean, response_kl(policy))
