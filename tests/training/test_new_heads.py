"""A new head learns alike, whatever the size and the centre of the backbone's last hidden state."""

import numpy as np
import pytest
import torch
import transformers

from actors.config import LoraConfig
from actors.models.features import Standardizer
from actors.types.batches import Weighted
from tests.tiny import tiny_model
from tests.training import plain, roles
from tests.training.roles import close
from tests.training.test_supervised import PAIRS, exported, plain_scores
from tests.trajectories import trajectory

SAMPLED = [(p, r) for p in ("It is ", "It ran ") for r in ("a", "the", "no", "in")]


def usual():
    return tiny_model("gpt_neox")


@pytest.fixture(scope="module")
def huge(tmp_path_factory):
    """The same backbone, with features 30 to 100 times as large, around a centre far from zero."""
    folder, model = tmp_path_factory.mktemp("huge"), plain.language_model(usual())
    norm = model.base_model.final_layer_norm
    norm.weight.data *= torch.linspace(30, 100, len(norm.weight))
    norm.bias.data += 500 * torch.arange(len(norm.bias)).cos()
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(usual()).save_pretrained(folder)
    return str(folder)


def transcripts():
    return roles.transcripts(roles.policy_codec(usual()), SAMPLED)


def values(critic):
    return [each.values for each in critic.values(transcripts())]


def offset_losses(critic, steps=12):
    """The return is 2 after one prompt, and -2 after the other."""
    losses = []
    for _ in range(steps):
        batch = [
            trajectory(t, values=old, returns=np.full_like(old, 2 if "is" in t.row.prompt else -2))
            for t, old in zip(transcripts(), values(critic), strict=True)
        ]
        losses.append(critic.update([Weighted(each, 1 / 24) for each in batch], 1.0).sums["loss"])
    return losses


RATES = {"lr": 3e-3, "head_lr": 2e-2, "eps": 1e-8}


@pytest.mark.parametrize(
    "settings",
    [{"zero_stage": 0}, {"zero_stage": 3, "dtype": "bf16", "lora": LoraConfig()}],
    ids=["plain", "sharded bf16 adapters"],
)
def test_a_critic_on_huge_features_learns_without_overshooting(huge, settings):
    losses = offset_losses(roles.build("critic", huge, **RATES | settings))
    assert max(losses) <= 1.5 * losses[0]
    assert min(losses) < losses[0] / 5


def test_on_the_hidden_states_as_they_are_it_would_overshoot(huge):
    critic = roles.build("critic", huge, zero_stage=0, **RATES)
    critic.model.standardizer = None
    losses = offset_losses(critic, 3)
    assert max(losses) > 1.5 * losses[0]


def test_a_critics_first_values_depend_on_neither_the_features_size_nor_the_layout(huge):
    expected = values(roles.build("critic", usual(), zero_stage=0))
    other = roles.build("critic", huge, zero_stage=3, packing=False, micro_batch_tokens=8)
    assert np.concatenate(expected).std() > 0.01
    close(values(other), expected, 1e-4)


def test_a_checkpoint_brings_its_statistics_and_one_without_any_reads_plain_states(huge, tmp_path):
    saver, loader = (roles.build("critic", model, zero_stage=0) for model in (huge, usual()))
    counters = roles.save(saver, tmp_path)
    loader.load(tmp_path, counters)
    close(values(loader), values(saver), 1e-6)

    (tmp_path / "standardizer-00000.safetensors").unlink()
    loader.load(tmp_path, counters)
    model = plain.language_model(huge)
    model.score = saver.model.head
    close(values(loader), [plain.values(model, t).detach().numpy() for t in transcripts()], 1e-3)
    roles.save(loader, tmp_path / "again")
    assert list(loader.saved()) == ["weights-00000.safetensors"]


def test_a_reward_model_on_huge_features_learns_and_exports_its_scores(huge, tmp_path):
    rm = roles.build("rm", huge, zero_stage=0, lr=5e-3, eps=1e-8)
    batch = [Weighted(pair, 0.2) for pair in PAIRS]
    losses = [rm.update(batch, 1.0).sums["loss"] for _ in range(12)]
    assert losses[0] == pytest.approx(np.log(2), abs=0.2)
    assert max(losses) == losses[0] > 2 * losses[-1]
    model = plain.classifier(exported(rm, tmp_path))
    close(plain_scores(model, rm), torch.tensor(rm.predict(PAIRS)), 1e-4)


def test_a_critics_features_have_no_larger_a_norm_for_being_more():
    narrow, wide = (torch.randn(256, n, generator=torch.manual_seed(0)) for n in (1024, 8192))
    norms = [float(Standardizer.for_values(s)(s).abs().sum(1).mean()) for s in (narrow, wide)]
    assert norms == pytest.approx([1024 * (2 / np.pi) ** 0.5] * 2, rel=0.02)


def test_features_that_never_change_stay_finite():
    states = torch.tensor([[0.0, 5.0]] * 4)
    assert Standardizer.for_values(states)(states).tolist() == [[0, 0]] * 4
