"""What half precision must not round."""

import pytest
import torch

from actors.config import FrozenConfig
from actors.models.loading import load_score_model
from actors.models.logprobs import Squash, TokenHead
from actors.models.placement import default_device
from tests.models.plain import SCORED
from tests.tiny import tiny_model
from tests.training import roles
from tests.training.roles import close


def fit_in_bf16(numbers):
    numbers = torch.as_tensor(numbers)
    return torch.equal(numbers.bfloat16().float(), numbers)


def test_large_logits_of_bf16_weights_are_not_rounded():
    torch.manual_seed(0)
    layer = torch.nn.Linear(64, 100).to(default_device(), torch.bfloat16)
    hidden, targets = 30 * torch.randn(100, 64).to(layer.weight), torch.arange(100)
    logits = hidden.double() @ layer.weight.double().T + layer.bias.double()
    logprobs, _ = TokenHead(layer, 100, Squash())(hidden, targets, False)
    close(logprobs, logits.log_softmax(-1).diagonal().float(), 1e-4)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_bf16_critics_values_are_not_rounded(stage):
    critic = roles.build("critic", tiny_model(labels=1), dtype="bf16", zero_stage=stage)
    (first, *_) = critic.values([item.example.transcript for item in roles.batch_for(critic)])
    assert not fit_in_bf16(first.values)


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_bf16_reward_models_scores_are_not_rounded(family):
    config = FrozenConfig(model=tiny_model(family, labels=1), dtype="bf16")
    assert not fit_in_bf16(load_score_model("rewards.r", config)(SCORED))


@pytest.mark.parametrize(
    "settings", [{"zero_stage": 2}, {"zero_stage": 2, "offload": "optimizer"}, {"zero_stage": 3}]
)
def test_small_gradients_of_later_micro_batches_are_not_lost_beside_a_large_one(settings):
    def gradient(*factors):
        policy = roles.build("policy", tiny_model(), dtype="bf16", micro_batch_tokens=1, **settings)
        roles.update(policy, [roles.batch_for(policy, factor)[0] for factor in factors])
        return roles.gradients(policy)["lm_head.weight"]

    # In bf16, adding a 512th changes nothing.
    close(gradient(1.0, *[1 / 512] * 16), gradient(1.0) * (1 + 16 / 512), 1e-6)
