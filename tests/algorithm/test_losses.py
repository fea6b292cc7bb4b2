"""The loss terms by hand, and the KL gradients on a policy small enough to enumerate."""

import itertools
import math

import pytest
import torch

from actors.config import LossConfig
from actors.training import losses
from orchestrator.algorithm.advantages import with_advantages
from orchestrator.config.algorithm import AlgorithmConfig
from tests.trajectories import trajectory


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
    logprob = torch.tensor(math.log(ratio) - 3, requires_grad=True)
    found, flag = losses.policy_loss(
        logprob, torch.tensor(-3.0), torch.tensor(float(advantage)), LossConfig(**settings)
    )
    found.backward()
    assert (found.item(), flag.item()) == (pytest.approx(loss, rel=1e-5), clipped)
    assert logprob.grad.item() == pytest.approx(0 if clipped else loss, rel=1e-5)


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


def test_a_huge_log_ratio_stays_finite():
    new, old = torch.tensor([0.0, -500.0], requires_grad=True), torch.tensor([-500.0, 0.0])
    loss = losses.policy_loss(new, old, -torch.ones(2), LossConfig())[0]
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
        return losses.policy_loss(logprobs, old, torch.tensor(found.advantages), LossConfig())[0]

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
