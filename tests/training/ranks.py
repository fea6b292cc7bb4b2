"""What the two-rank tests run in each process. With `ALONE` as the world, in the test's own."""

import contextlib
import math
from dataclasses import replace

import pytest
import torch.distributed as dist

from actors.config import TrainerConfig
from actors.errors import Damaged, InputError, RunError
from actors.models.loading import load_language_model
from actors.training.trainer import Trainer
from tests.training import roles


def train(world, role, model, steps=2, resume=None, save_to=None, **settings):
    trainer = roles.build(role, model, world, **settings)
    if resume:
        trainer.load(*resume)
    updates = [roles.update(trainer) for _ in range(steps)]
    counters = roles.save(trainer, save_to) if save_to else None
    return {"weights": roles.weights(trainer), "updates": updates, "counters": counters}


def fall_back(world, model, folder):
    """The error of a damaged checkpoint, and how far the one before it is from what it saved."""
    policy = roles.build("policy", model, world, zero_stage=3)
    earlier, before = roles.save(policy, folder / "earlier"), roles.weights(policy)
    roles.update(policy)
    later = roles.save(policy, folder / "later")
    if world.rank == 1:
        path = folder / "later/exp_avg-00001.safetensors"
        with path.open("r+b") as file:
            file.seek(path.stat().st_size // 2)
            file.write(b"rot!")
    dist.barrier()
    with pytest.raises(Damaged) as raised:
        policy.load(folder / "later", later)
    policy.load(folder / "earlier", earlier)
    return str(raised.value), roles.distance(roles.weights(policy), before)


def succeed(world, model, folder, **settings):
    """A critic's weights two updates after a backup, and those of another that restores it."""
    (file := folder / str(world.rank)).touch()
    first, second = (roles.build("critic", model, world, **settings) for _ in "ab")
    second.model.standardizer = None
    roles.update(first)
    first.back_up(file)
    second.restore_backup(file)
    for trainer in (first, first, second, second):
        roles.update(trainer)
    return roles.weights(first), roles.weights(second)


def step_on(world, model, batches, **settings):
    """For each batch in turn: this rank's log-probs and its update. Then Adam's first moment."""
    policy = roles.build("policy", model, world, **settings)
    seen = []
    for batch in batches:
        mine = [item.example.transcript for item in roles.share(policy, batch)]
        seen.append((policy.logprobs(mine), roles.update(policy, batch)))
    return seen, roles.gradients(policy)


def train_roughly(world, role, model, **settings):
    """Two good updates. Between them, one that is not finite on the last rank, and a sleep."""
    trainer = roles.build(role, model, world, **settings)
    updates = [roles.update(trainer)]
    poison = math.nan if world.rank == world.size - 1 else 1.0
    with contextlib.suppress(RunError):
        updates.append(roles.update(trainer, roles.batch_for(trainer, poison)))
    trainer.sleep()
    trainer.wake()
    updates.append(roles.update(trainer))
    return {"weights": roles.weights(trainer), "updates": updates}


def fail_on_the_last_rank(world, model, loss):
    """The error that this rank raises, and how far the weights moved."""
    policy = roles.build("policy", model, world, loss=loss)
    batch, before = roles.batch_for(policy), roles.weights(policy)
    batch[-2] = replace(batch[-2], example=replace(batch[-2].example, reward=-1.0))
    with pytest.raises(RunError) as raised:
        roles.update(policy, batch)
    return str(raised.value), roles.distance(roles.weights(policy), before)


def one_update(world, role, model, values_first=False, **settings):
    trainer = roles.build(role, model, world, **settings)
    if values_first:
        mine = roles.share(trainer, roles.batch_for(trainer))
        trainer.values([item.example.transcript for item in mine])
    return {
        "update": roles.update(trainer),
        "gradients": roles.gradients(trainer),
        "layout": trainer.model.layout_name,
        "tokens": trainer.meter.take().tokens,
    }


def infer(world, model, sequences, **settings):
    return roles.build("policy", model, world, zero_stage=0, **settings).infer(sequences)


def refusal_of_a_token_shift(world, model, **settings):
    """Its config does not show that each token's embedding is mixed with its neighbour's."""
    config = TrainerConfig(model=model, **roles.SETTINGS | settings)
    shifting = load_language_model("policy", config, vocab_size=100)
    embedding = shifting.pretrained.get_input_embeddings()
    embedding.register_forward_hook(lambda _, ids, states: states + states.roll(1, 1))
    with pytest.raises(InputError) as raised:
        Trainer("policy", shifting, config, world)
    return str(raised.value)
