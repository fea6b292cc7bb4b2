"""The roles and the algorithm together, in one process."""

import numpy as np
import pytest
import torch

from actors.bridge import Row
from actors.config import ReferenceConfig
from actors.rewards import rewarder_class
from actors.roles.reference import Reference
from actors.types.batches import CriticExample, PolicyExample, Weighted
from orchestrator.algorithm.advantages import estimate
from orchestrator.algorithm.episodes import Episode, whitened
from orchestrator.algorithm.kl import token_rewards
from orchestrator.config.algorithm import AlgorithmConfig
from tests.tiny import tiny_model
from tests.training import roles

FAMILIES = [
    ("llama", "pieces"),
    ("gpt2", "bytes"),
    ("gpt_neox", "bpe"),
    ("opt", "pieces"),
    ("bloom", "bytes"),
    ("qwen2", "bpe"),
]


def learn(policy, critic, sampled, rewards, config):
    """One update of each, from every action's reward. Returns the advantages and the targets."""
    values = [each.values for each in critic.values(sampled)] if critic else [None] * len(sampled)
    estimated = estimate([Episode(r, v) for r, v in zip(rewards, values, strict=True)], config)
    advantages = whitened(estimated) if critic else estimated
    weight = 1 / sum(map(len, rewards))
    examples = [PolicyExample(t, a) for t, a in zip(sampled, advantages, strict=True)]
    roles.update(policy, [Weighted(example, weight) for example in examples])
    if not critic:
        return advantages, None
    targets = [
        CriticExample(t, v, v + a) for t, v, a in zip(sampled, values, estimated, strict=True)
    ]
    roles.update(critic, [Weighted(target, weight) for target in targets])
    return advantages, targets


@pytest.mark.parametrize("turn", range(7))
def test_every_family_plays_every_role_beside_other_families(turn):
    cast = [FAMILIES[(turn + n) % 6] for n in (0, 1, 2, 4)]
    if turn == 6:
        cast[3] = ("bert", "wordpiece")
    policy = roles.build("policy", tiny_model(*cast[0]), lr=1e-3)
    critic = roles.build("critic", tiny_model(*cast[1]), lr=1e-4)
    fingerprint = policy.codec.vocabulary.fingerprint
    reference = Reference(ReferenceConfig(model=tiny_model(*cast[2])), fingerprint, 1.0)
    kind = rewarder_class("model")
    rewarder = kind("judge", kind.Config(model=tiny_model(*cast[3], labels=1), dtype="fp32"))

    sampled = roles.transcripts(policy.codec)
    old, scores = policy.logprobs(sampled), [score.value for score in rewarder.score(sampled)]
    anchors = reference.reference_logprobs(sampled)
    rewards = [
        token_rewards(score, anchor.spans.log_ratios(own, anchor.logprobs), 0.02)
        for score, anchor, own in zip(scores, anchors, old, strict=True)
    ]
    assert len(set(scores)) == len(sampled)
    advantages, targets = learn(policy, critic, sampled, rewards, AlgorithmConfig())

    change = np.concatenate(policy.logprobs(sampled)) - np.concatenate(old)
    assert change @ np.concatenate(advantages) > 0
    returns = np.concatenate([target.returns for target in targets])
    before = np.concatenate([target.old_values for target in targets])
    after = np.concatenate([each.values for each in critic.values(sampled)])
    assert np.square(after - returns).sum() < np.square(before - returns).sum()


@torch.no_grad()
def sample(policy, random, count=32, length=2):
    ids = torch.full((count, 1), 5)
    for _ in range(length):
        logits = policy.model.pretrained(ids.to(policy.engine.device)).logits[:, -1].cpu()
        ids = torch.cat([ids, torch.multinomial(logits.softmax(-1), 1, generator=random)], 1)
    return [policy.codec.transcript(Row("p"), row[:1], row[1:]) for row in ids.tolist()]


@pytest.mark.parametrize(
    "settings",
    [
        {"advantage": "gae"},
        {"advantage": "grpo"},
        {"advantage": "grpo", "scale_by_std": False},
        {"advantage": "rloo"},
        {"advantage": "reinforce++"},
    ],
    ids=str,
)
def test_each_estimator_teaches_the_policy_to_write_ascii(settings):
    config, random = AlgorithmConfig(**settings), torch.Generator().manual_seed(0)
    adam = {"eps": 1e-8, "zero_stage": 0}
    policy = roles.build("policy", tiny_model(), lr=0.02, **adam)
    critic = roles.build("critic", tiny_model(), lr=1e-3, **adam) if config.needs_critic else None
    means = []
    for _ in range(16):
        sampled = sample(policy, random)
        scores = [sum(byte < 128 for byte in each.response) / 2 for each in sampled]
        rewards = [roles.floats(0, score) for score in scores]
        learn(policy, critic, sampled, rewards, config)
        means.append(np.mean(scores))
    assert np.mean(means[-3:]) > np.mean(means[:3]) + 0.25
