"""Roles on episodes, whose reads have gaps. Each turn alone, through transformers, is expected."""

import numpy as np
import pytest
import torch

from actors.config import ReferenceConfig
from actors.roles.reference import Reference
from actors.types.batches import Weighted
from actors.types.trajectory import Key, Trajectory
from tests.bridge.episodes import Move, chain, play
from tests.models import plain
from tests.models.test_layouts import LAYOUTS
from tests.tiny import tiny_model
from tests.training import roles

TREES = [
    chain(("Guess it", [10, 11, 2]), ("lower", [12]), ("higher", [13, 14, 2])),
    # Two branches that take turns, and a prompt that an agent rewrote.
    [
        Move(None, "Guess it", [20, 2]),
        Move(0, "a", [21, 22]),
        Move(0, "bb", [23, 2]),
        Move(None, "Anew", [24]),
        Move(1, "c", [25, 26, 27]),
        Move(2, [], [28]),
    ],
    chain(("Guess it", [30, 31])),
]


def played(folder):
    """The episodes, and for each its turns as separate sequences."""
    episodes, shown = zip(*(play(roles.policy_codec(folder), m) for m in TREES), strict=True)
    return episodes, [
        [plain.tokens(prompt, move.actions) for prompt, move in zip(*pair, strict=True)]
        for pair in zip(shown, TREES, strict=True)
    ]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_action_gets_the_log_prob_that_it_has_in_its_own_context(layout):
    folder = tiny_model()
    episodes, alone = played(folder)
    config = ReferenceConfig(model=folder, dtype="fp32", **LAYOUTS[layout])
    reference = Reference(config, episodes[0].fingerprint, 1.0)
    assert reference.model.layout_name == layout
    for found, turns in zip(reference.logprobs(episodes), alone, strict=True):
        expected, _ = plain.logprobs(plain.language_model(folder), turns)
        plain.close(torch.tensor(found.logprobs), expected.detach())
        assert found.counts["response_tokens"] == len(expected)


def test_the_critic_gives_and_trains_one_value_for_each_action_in_turn_order():
    folder = tiny_model(labels=1)
    episodes, alone = played(tiny_model())
    critic, model = roles.build("critic", folder), plain.classifier(folder)
    prefixes = [
        plain.tokens(turn.ids[: at + 1], [])
        for turns in alone
        for turn in turns
        for at in turn.reads
    ]
    expected = plain.scores(model, prefixes)
    values = [found.values for found in critic.values(episodes)]
    plain.close(torch.tensor(np.concatenate(values)), expected.detach())

    returns = [np.arange(len(each), dtype=np.float32) for each in values]
    batch = [
        Weighted(Trajectory(Key(1, 0, 0), episode, old, old, values=old, returns=target), 0.1)
        for episode, old, target in zip(episodes, values, returns, strict=True)
    ]
    update = roles.update(critic, batch)
    loss = 0.05 * (expected - torch.tensor(np.concatenate(returns))).square().sum()
    loss.backward()
    assert update.sums["loss"] == pytest.approx(loss.item(), rel=1e-4)
    roles.close(roles.gradients(critic), {n: p.grad for n, p in model.named_parameters()}, 1e-3)


def test_the_policy_trains_each_action_once_in_its_own_context():
    folder = tiny_model()
    episodes, alone = played(folder)
    policy, model = roles.build("policy", folder), plain.language_model(folder)
    expected, _ = plain.logprobs(model, [turn for turns in alone for turn in turns])
    logprobs = policy.logprobs(episodes)
    plain.close(torch.tensor(np.concatenate(logprobs)), expected.detach())

    advantages = [np.sin(np.arange(len(each), dtype=np.float32)) for each in logprobs]
    batch = [
        Weighted(Trajectory(Key(1, 0, 0), episode, old, old, advantages=signs), 0.1)
        for episode, old, signs in zip(episodes, logprobs, advantages, strict=True)
    ]
    roles.update(policy, batch)
    (-0.1 * expected * torch.tensor(np.concatenate(advantages))).sum().backward()
    roles.close(roles.gradients(policy), {n: p.grad for n, p in model.named_parameters()}, 1e-3)
