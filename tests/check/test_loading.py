"""`parley check` refuses what loading refuses, in the same words, without reading a weight."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import yaml

from actors.bridge import Vocabulary
from actors.errors import InputError
from actors.models.loading import load_language_model, load_score_model, load_value_model
from benchmarks.families.tiny import tiny_family
from orchestrator.check import check
from orchestrator.config.loader import load
from orchestrator.config.schema import TrainConfig
from tests.models import plain
from tests.runs import tiny_settings
from tests.tiny import tiny_model


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def edited(folder, **changes):
    path = Path(shutil.copytree(folder, "model"), "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return {"model": "model"}


def with_file(name, text):
    settings = edited(tiny_model())
    Path("model", name).write_text(text)
    return settings


def sharded(damage):
    shutil.copytree(tiny_model(), "model", ignore=shutil.ignore_patterns("*.safetensors"))
    plain.language_model(tiny_model()).save_pretrained("model", max_shard_size="40KB")
    damage(next(Path("model").glob("model-00002-*")), Path("model/model.safetensors.index.json"))
    return {"model": "model"}


def with_tensors(**tensors):
    return {"model": plain.rewritten(tiny_model(), Path("model"), lambda own: own | tensors)}


def adapter_on(base):
    adapted = peft.get_peft_model(plain.language_model(tiny_model()), peft.LoraConfig())
    adapted.peft_config["default"].base_model_name_or_path = base
    adapted.save_pretrained("adapter", save_embedding_layers=False)
    return {"model": "adapter"}


CASES = {
    "would be random": ("policy", lambda: edited(tiny_model(), num_hidden_layers=3)),
    "no weights of the right shape": ("critic", lambda: edited(tiny_model(), intermediate_size=8)),
    "shape for model.layers.0.mlp.experts": (
        "reference",
        lambda: edited(tiny_family("mixtral"), num_local_experts=6),
    ),
    "shape for lm_head.weight": ("reference", lambda: {"model": tiny_model(labels=1)}),
    "lacks one of their shards": ("policy", lambda: sharded(lambda shard, _: shard.unlink())),
    "is damaged": ("critic", lambda: sharded(lambda shard, _: shard.write_text("version 1"))),
    "has no model.safetensors": (
        "critic",
        lambda: sharded(lambda _, index: index.write_text("{}")),
    ),
    "cannot read the config": ("critic", lambda: edited(tiny_model(), hidden_size="wide")),
    "cannot load 'model'": ("critic", lambda: edited(tiny_model(), hidden_act="unheard_of")),
    "generation_config.json": (
        "policy",
        lambda: with_file("generation_config.json", '{"max_new_tokens": -1}'),
    ),
    "are quantized (awq)": (
        "policy",
        lambda: edited(tiny_model(), quantization_config={"quant_method": "awq"}),
    ),
    "quantized already": (
        "reference",
        lambda: (
            edited(tiny_model(), quantization_config={"quant_method": "fp8"}) | {"quantize": "8bit"}
        ),
    ),
    "not a linear map": ("policy", lambda: {"model": tiny_model("bert", is_decoder=True)}),
    "no linear layer 'c_attn'": ("critic", lambda: {"lora": {"targets": ["c_attn"]}}),
    "does not fit its base": ("policy", lambda: adapter_on(tiny_model(num_hidden_layers=3))),
    "size mismatch": ("policy", lambda: adapter_on(tiny_model(hidden_size=16))),
    "reads 7 numbers": ("critic", lambda: with_tensors(**{"v_head.weight": torch.ones(1, 7)})),
    "no scoring head": ("rewards.rm", lambda: {"model": tiny_model()}),
    "needs a label": ("rewards.rm", lambda: {"model": tiny_model(labels=3)}),
}


@pytest.mark.parametrize("cause", CASES)
def test_check_refuses_what_loading_refuses(cause):
    role, settings = CASES[cause]
    changes = {role: settings()}
    if role == "rewards.rm":
        changes = {"rewards": {"rm": {"kind": "model"} | changes[role]}}
    elif role == "policy":
        changes["reference"] = {"model": tiny_model()}
    Path("config.yaml").write_text(yaml.safe_dump(tiny_settings(Path.cwd(), **changes)))
    config = load(TrainConfig, "config.yaml")

    with pytest.raises(InputError) as refusal:
        really_load(role, config.roles()[role])
    (problem,) = check(config).problems
    assert problem.startswith(role)
    assert cause in problem
    assert problem.endswith(str(refusal.value))


def really_load(role, config):
    size = Vocabulary.load(role, config).size
    if role in ("policy", "reference"):
        return load_language_model(role, config, vocab_size=size)
    return (load_value_model if role == "critic" else load_score_model)(role, config)
