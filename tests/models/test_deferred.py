"""A model whose layers stay in their files is the model that transformers reads at once."""

import json
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file

from actors.config import LoraConfig, TrainerConfig
from actors.models import weight_files
from actors.models.deferred import is_deferred, value_of
from actors.models.export import export
from actors.models.loading import load_language_model, load_score_model
from benchmarks.families.tiny import tiny_family
from tests.models import plain
from tests.models.plain import close
from tests.tiny import tiny_model, tiny_tokenizer


def both(folder, load=load_language_model, lora=None, **options):
    """Deferred, and read at once."""
    config = TrainerConfig(model=str(folder), dtype="fp32", lora=lora)
    return [load("model", config, deferred=deferred, **options) for deferred in (True, False)]


def values(model):
    named = (*model.named_parameters(), *model.named_buffers())
    return {name: value_of(tensor) for name, tensor in named}


def bytes_in_layers(model):
    named = model.named_parameters()
    return sum(p.untyped_storage().nbytes() for n, p in named if ".0." in n and "lora_" not in n)


@pytest.mark.parametrize("family", ["gpt2", "qwen3_moe", "gpt_oss", "llama4", "qwen3_vl_moe"])
def test_it_holds_no_layer_and_gives_the_same_numbers_each_time(family):
    folder = tiny_model(family) if family == "gpt2" else tiny_family(family)
    deferred, whole = both(folder, lora=LoraConfig(rank=2), vocab_size=300, grow=True)
    for _ in range(2):
        close(values(deferred), values(whole), 0)
        assert bytes_in_layers(deferred) < bytes_in_layers(whole) / 100


def test_an_encoder_gets_the_same_new_head():
    deferred, whole = both(tiny_model("bert", "pieces"), load_score_model, new_head=True)
    close(values(deferred), values(whole), 0)
    assert any(map(is_deferred, deferred.parameters()))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("settings", "defers"),
    [
        ({"modules_to_save": ["lm_head"]}, True),
        ({"modules_to_save": ["input_layernorm"]}, False),
        ({"init_lora_weights": "pissa"}, False),
        ({"use_dora": True}, False),
    ],
    ids=str,
)
def test_a_saved_adapter_is_merged_into_each_layer_as_it_is_read(settings, defers, tmp_path):
    theirs = peft.get_peft_model(plain.language_model(tiny_model()), peft.LoraConfig(**settings))
    plain.disturb(theirs)
    theirs.save_pretrained(tmp_path)
    deferred, whole = both(tmp_path, vocab_size=200)
    for _ in range(2):
        close(values(deferred), values(whole), 0)
    assert (bytes_in_layers(deferred) < bytes_in_layers(whole) / 100) == defers


def test_a_large_export_is_sharded_and_loads_here_and_in_transformers(tmp_path, monkeypatch):
    folder = tiny_family("qwen3_moe")
    original = load_file(Path(folder, "model.safetensors"))
    monkeypatch.setattr(weight_files, "SHARD_BYTES", sum(t.nbytes for t in original.values()) // 5)
    deferred, whole = both(folder, vocab_size=200)
    export(deferred, tiny_tokenizer("bpe"), tmp_path)

    shards = {path.name: load_file(path) for path in tmp_path.glob("*.safetensors")}
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(shards) >= 5
    assert set(shards) == set(index.values())
    close({name: shards[file][name] for name, file in index.items()}, original, 0)
    close(plain.language_model(tmp_path).state_dict(), whole.pretrained.state_dict(), 0)
    close(values(both(tmp_path, vocab_size=200)[0]), values(whole), 0)


def test_tensors_of_every_width_are_written_as_safetensors_reads_them(tmp_path):
    kinds = (torch.bool, torch.bfloat16, torch.int64, torch.uint8, torch.float32, torch.float16)
    tensors = {str(kind): torch.arange(15).view(3, 5).T.to(kind) for kind in kinds}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 2)}
    weight_files.write_weights(tmp_path, tensors, reversed(tensors.items()))
    close(load_file(tmp_path / "model.safetensors"), tensors, 0)
