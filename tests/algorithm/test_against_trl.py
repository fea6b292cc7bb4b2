"""The same tensors through Parley's objective and through the installed TRL's own loss."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import trl
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from actors.roles.policy import loss_function
from actors.training.objective import objective
from actors.types.batches import Weighted
from orchestrator.algorithm.minibatches import split
from orchestrator.config.algorithm import AlgorithmConfig
from tests.tiny import tiny_model
from tests.trajectories import trajectory

LIMIT = 12
LENGTHS = [1, 9, 4, 12, 7, 2, 5, 10, 3, 6, 8, 11]
MASK = torch.arange(LIMIT) < torch.tensor(LENGTHS)[:, None]
GSPO = {"loss_type": "grpo", "importance_sampling_level": "sequence"}


def by_trl(folder, settings, logprobs, old, advantages):
    trainer = GRPOTrainer(
        tiny_model(),
        reward_funcs=lambda completions, **_: [0.0] * len(completions),
        args=GRPOConfig(
            str(folder), use_cpu=True, bf16=False, max_completion_length=LIMIT, **settings
        ),
        train_dataset=Dataset.from_dict({"prompt": ["p"]}),
    )
    # In place of its model's forward pass.
    trainer._get_per_token_logps_and_entropies = lambda *_, **__: (logprobs, 0 * old, None)
    trainer.model.eval()  # Otherwise it divides by the accumulation steps of a running loop.
    ids = torch.zeros_like(MASK, dtype=torch.long)
    inputs = {
        "prompt_ids": ids,
        "prompt_mask": ids + 1,
        "completion_ids": ids,
        "completion_mask": MASK.long(),
        "num_items_in_batch": MASK.sum(),
        "old_per_token_logps": old,
        "advantages": advantages,
    }
    return trainer.compute_loss(trainer.model, inputs)


def by_parley(settings, logprobs, old, advantages):
    config = AlgorithmConfig(**settings)
    (weights,) = split(LENGTHS, config, np.random.default_rng(0), LIMIT)
    batch = [
        Weighted(trajectory(n, old_logprobs=old[i, :n].tolist(), advantages=[a] * n), weights[i])
        for i, (n, a) in enumerate(zip(LENGTHS, advantages.tolist(), strict=True))
    ]
    output = (logprobs[MASK], 0 * old[MASK])
    return objective(loss_function(config), config, batch, output, kl_coef=0, exact=True)


@pytest.mark.parametrize(
    ("ours", "theirs", "drift"),
    [
        ({"loss": "gspo"}, GSPO | {"epsilon": 3e-4, "epsilon_high": 4e-4}, 0.001),
        ({"loss": "gspo", "clip": 0.1}, GSPO | {"epsilon": 0.1}, 0.5),
        ({"loss": "cispo"}, {"loss_type": "cispo"}, 1.5),
        ({"loss": "cispo", "clip_high": 0.28}, {"loss_type": "cispo", "epsilon_high": 1.28}, 0.5),
        ({"clip_high": 0.28}, {"loss_type": "dapo", "epsilon_high": 0.28}, 0.5),
        ({"loss_average": "constant"}, {"loss_type": "dr_grpo"}, 0.5),
    ],
    ids=["gspo", "wide gspo", "cispo", "narrow cispo", "dapo", "dr. grpo"],
)
def test_the_loss_and_its_gradient_are_trls(ours, theirs, drift, tmp_path):
    noise = torch.randn(3, *MASK.shape, generator=torch.Generator().manual_seed(0))
    logprobs = (-noise[0].exp()).requires_grad_()
    tensors = (logprobs, logprobs.detach() + drift * noise[1], noise[2, :, 0])
    sums, expected = by_parley(ours, *tensors), by_trl(tmp_path, theirs, *tensors)
    assert 0.05 < sums["clip_fraction"] < 0.95
    gradients = [torch.autograd.grad(loss, logprobs)[0] for loss in (sums["loss"], expected)]
    torch.testing.assert_close(sums["loss"], expected, rtol=1e-5, atol=1e-7)
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-8)


def test_each_name_in_the_manual_is_one_that_trl_has():
    page = (Path(__file__).parents[2] / "docs/migrating.md").read_text()
    table = page.partition("## From TRL")[2].partition("\n## ")[0]
    named = set(re.findall(r"`(\w+)`", "".join(re.findall(r"^\|[^|]*", table, re.M))))
    trainers = {name for name in named if name.endswith("Trainer")}
    assert len(trainers) == 5
    takers = [
        taker
        for name in trainers
        for trainer in [getattr(trl, name)]
        for taker in (trainer, trainer.train, getattr(trl, name.replace("Trainer", "Config")))
    ]
    assert named - trainers <= {
        key for each in takers for key in inspect.signature(each).parameters
    }
