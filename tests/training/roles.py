"""The four roles that train, each with a fixed batch. Also runs in the two-rank processes."""

import time

import numpy as np
import torch
import torch.distributed as dist

from actors.bridge import PolicyCodec, Row, Vocabulary
from actors.config import CriticConfig, LossConfig, PolicyConfig, RolloutConfig, TrainerConfig
from actors.rendezvous import World
from actors.roles.critic import Critic
from actors.roles.policy import Policy
from actors.roles.supervised import RewardModelTrainer, SftTrainer
from actors.types.batches import Demonstration, Pair, Weighted
from tests.trajectories import trajectory

ALONE = World()
ROLLOUT = RolloutConfig(max_new_tokens=24)
TEXTS = [
    ("Say:", " the cat"),
    ("Say:", " a"),
    ("A longer prompt, this:", " abba"),
    ("Why?", " in the end it is"),
    ("x", " yz"),
]
# With a large epsilon, Adam's step follows the gradient's size, so a wrong scale shows.
SETTINGS = {"dtype": "fp32", "lr": 0.05, "eps": 0.1, "max_grad_norm": 0.0, "timeout": 120.0}


def build(role, model, world=ALONE, loss=None, add_tokens=(), **settings):
    settings, loss = SETTINGS | {"model": model} | settings, loss or LossConfig()
    if role == "policy":
        return Policy(PolicyConfig(**settings), ROLLOUT, loss, 0, world)
    if role == "critic":
        return Critic(CriticConfig(**settings), loss, ROLLOUT.max_new_tokens, 0, world)
    if role == "sft":
        return SftTrainer(TrainerConfig(**settings), list(add_tokens), 0, world)
    return RewardModelTrainer(TrainerConfig(**settings), 0, world)


def policy_codec(model):
    config = PolicyConfig(model=model)
    return PolicyCodec(Vocabulary.load("policy", config), config, ROLLOUT)


def transcripts(codec, texts=TEXTS):
    return [codec.from_text(Row(prompt), response) for prompt, response in texts]


def floats(*numbers):
    return np.array(numbers, np.float32)


def wave(transcript, phase=0):
    """[actions] Numbers of both signs."""
    return np.sin(phase + 1 + np.arange(len(transcript.action_ids), dtype=np.float32))


def batch_for(trainer, factor=1.0):
    if isinstance(trainer, Policy):
        examples = [trajectory(t, advantages=wave(t)) for t in transcripts(trainer.codec)]
    elif isinstance(trainer, Critic):
        sampled = transcripts(policy_codec(trainer.config.model))
        examples = [trajectory(t, values=wave(t) / 10, returns=wave(t, 1)) for t in sampled]
    elif isinstance(trainer, SftTrainer):
        examples = [Demonstration(Row(prompt), response) for prompt, response in TEXTS]
    else:
        examples = [Pair(Row(prompt), response, " no") for prompt, response in TEXTS]
    return [Weighted(example, factor / 40) for example in examples]


def share(trainer, items):
    return items[trainer.engine.world.rank :: trainer.engine.world.size]


def update(trainer, batch=None, lr_scale=1.0):
    """One optimizer step, on this rank's share of the batch."""
    mine = share(trainer, batch or batch_for(trainer))
    if isinstance(trainer, Policy):
        return trainer.update(mine, lr_scale, kl_coef=0.0, exact=True)
    return trainer.update(mine, lr_scale)


def weights(trainer):
    """What the model computes with, as opposed to the optimizer's copy."""
    named = dict(trainer.model.pretrained.named_parameters())
    with trainer.engine.gathered(named.values()):
        return {name: p.detach().to("cpu", torch.float32, copy=True) for name, p in named.items()}


def gradients(trainer):
    """After the first update, Adam's first moment is a tenth of the gradient."""
    ranks = [None] * trainer.engine.world.size
    held = trainer.engine.held("exp_avg")
    dist.all_gather_object(ranks, {n: (s.start, s.values.cpu().clone()) for n, s in held.items()})
    whole = {name: torch.full(each.shape, torch.nan) for name, each in held.items()}
    for slices in ranks:
        for name, (start, values) in slices.items():
            whole[name].view(-1)[start : start + len(values)] = 10 * values
    return {name.removeprefix("pretrained."): tensor for name, tensor in whole.items()}


def save(trainer, folder):
    counters = trainer.save(folder)
    while trainer.saved() is None:
        time.sleep(0.005)
    return counters


def close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def same(actual, expected):
    close(actual, expected, 0)


def distance(one, other):
    return float(torch.cat([(one[name] - other[name]).flatten() for name in one]).norm())
