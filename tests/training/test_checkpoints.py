"""Saving and loading a trainer, on one rank."""

import json
import threading

import pytest

from actors.config import LoraConfig
from actors.errors import InputError, RunError
from actors.training import shards
from tests.tiny import tiny_model
from tests.training import roles
from tests.training.roles import close

CASES = [
    ("policy", {"zero_stage": 0}),
    ("critic", {"zero_stage": 1}),
    ("policy", {"zero_stage": 2, "offload": "optimizer"}),
    ("critic", {"zero_stage": 3}),
    ("policy", {"zero_stage": 2, "lora": LoraConfig()}),
    ("critic", {"zero_stage": 3, "offload": "parameters", "lora": LoraConfig()}),
]


def two_more(trainer):
    """The weights now, and after each of two updates."""
    history = [roles.weights(trainer)]
    for _ in range(2):
        roles.update(trainer)
        history.append(roles.weights(trainer))
    return history


@pytest.mark.parametrize(("role", "settings"), CASES, ids=str)
def test_a_trainer_continues_exactly_whatever_it_did_before_loading(role, settings, tmp_path):
    trainer, fresh = (roles.build(role, tiny_model(), weight_decay=0.1, **settings) for _ in "ab")
    saves = []
    for name in ("before any update", "after two"):
        counters = json.loads(json.dumps(roles.save(trainer, tmp_path / name)))
        saves.append((tmp_path / name, counters, two_more(trainer)))
    assert [counters["updates"] for _, counters, _ in saves] == [0, 2]
    for loader, (folder, counters, history) in [(fresh, saves[1]), *((trainer, s) for s in saves)]:
        loader.load(folder, counters)
        close(two_more(loader), history, 0 if loader.engine.device.type == "cpu" else 1e-6)


@pytest.mark.parametrize(
    ("stage", "meanwhile"),
    [
        (0, lambda trainer, _: roles.update(trainer)),
        (3, lambda trainer, _: trainer.sleep()),
        (2, lambda trainer, initial: trainer.load(*initial)),
    ],
    ids=["update", "sleep", "load"],
)
def test_work_may_go_on_while_the_files_are_written(stage, meanwhile, tmp_path):
    trainer, busy_disk = roles.build("policy", tiny_model(), zero_stage=stage), threading.Event()
    initial = (tmp_path / "initial", roles.save(trainer, tmp_path / "initial"))
    roles.update(trainer)
    before = roles.weights(trainer)
    trainer._writer.submit(busy_disk.wait, 60)
    trainer.save(tmp_path)
    meanwhile(trainer, initial)
    assert trainer.saved() is None
    busy_disk.set()
    trainer._writer.shutdown()
    assert set(trainer.saved()) == {path.name for path in tmp_path.glob("*.safetensors")}
    saved = shards.Part(tmp_path, "weights")
    roles.same({name.removeprefix("pretrained."): saved[name] for name in saved}, before)


def test_a_write_that_fails_names_the_role_and_the_next_one_works(tmp_path):
    trainer = roles.build("critic", tiny_model(), zero_stage=0)
    (tmp_path / "bad" / "weights-00000.safetensors").mkdir(parents=True)
    with pytest.raises(RunError, match="critic: could not write its checkpoint"):
        roles.save(trainer, tmp_path / "bad")
    roles.save(trainer, tmp_path / "good")
    assert list(trainer.saved()) == ["weights-00000.safetensors", "standardizer-00000.safetensors"]


@pytest.mark.parametrize("other", [None, LoraConfig(rank=4)])
def test_a_checkpoint_of_other_tensors_is_refused_before_anything_changes(other, tmp_path):
    counters = roles.save(roles.build("policy", tiny_model(), lora=LoraConfig()), tmp_path)
    trainer = roles.build("policy", tiny_model(), lora=other)
    before = roles.weights(trainer)
    with pytest.raises(InputError, match="policy: the checkpoint and the model disagree"):
        trainer.load(tmp_path, counters)
    roles.same(roles.weights(trainer), before)
