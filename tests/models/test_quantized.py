"""Models that are published quantized train as the plain weights that they stand for."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from actors.config import LoraConfig, ReferenceConfig, TrainerConfig
from actors.dry_load import check_model
from actors.models.export import export
from actors.models.loading import load_language_model
from benchmarks.families.sampler import gap_after_an_update
from benchmarks.families.tiny import tiny_family
from tests.models.plain import BATCH, close
from tests.rollout import remote
from tests.tiny import tiny_tokenizer

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def fp8(name, weight):
    if not name.endswith("proj.weight"):
        return {name: weight}, weight
    packed = (weight * 64).to(torch.float8_e4m3fn)
    scales = torch.full([size // 32 for size in weight.shape], 1 / 64)
    return {name: packed, f"{name}_scale_inv": scales}, packed.float() / 64


def mxfp4(name, weight):
    """Two numbers in a byte, and a power of two for each 32 of them."""
    if not name.endswith("_proj"):
        return {name: weight}, weight
    experts, inputs, outputs = weight.shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
    packed = {
        f"{name}_blocks": (codes[..., ::2] + 16 * codes[..., 1::2]).byte(),
        f"{name}_scales": torch.full(codes.shape[:-1], 127 - 5).byte(),
    }
    return packed, E2M1[codes].flatten(2).mT / 2**5


FORMATS = {
    "fp8": ("qwen3_moe", fp8, {"activation_scheme": "dynamic", "weight_block_size": [32, 32]}),
    "mxfp4": ("gpt_oss", mxfp4, {}),
}


@pytest.fixture(params=FORMATS)
def published(request, tmp_path):
    """The folder of a quantized model, and the tensors that it stands for."""
    family, quantize, settings = FORMATS[request.param]
    folder = shutil.copytree(tiny_family(family), tmp_path / "published")
    torch.manual_seed(0)
    saved, meant = {}, {}
    for name, weight in load_file(folder / "model.safetensors").items():
        packed, meant[name] = quantize(name, weight)
        saved |= packed
    assert len(saved) > len(meant)
    save_file(saved, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": request.param} | settings
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder), meant


def test_it_passes_the_check_trains_whole_and_is_exported_as_plain_weights(published, tmp_path):
    folder, meant = published
    config = TrainerConfig(model=folder, dtype="fp32")
    check_model("policy", config)
    model = load_language_model("policy", config, vocab_size=288, deferred=True)
    assert {(p.dtype, p.requires_grad) for p in model.parameters()} == {(torch.float32, True)}
    export(model, tiny_tokenizer("bpe"), tmp_path / "out")
    close(load_file(tmp_path / "out/model.safetensors"), meant, 0)
    assert "quantization" not in (tmp_path / "out/config.json").read_text()


def test_as_a_reference_on_a_cpu_it_is_the_policy_before_training(published):
    policy, reference = (
        load_language_model("role", kind(model=published[0], dtype="fp32", gpus=0), vocab_size=288)
        for kind in (TrainerConfig, ReferenceConfig)
    )
    close(reference(BATCH), policy(BATCH))


@pytest.mark.parametrize("engine", ["transformers", pytest.param("vllm", marks=pytest.mark.vllm)])
@pytest.mark.parametrize("lora", [None, LoraConfig(rank=2)], ids=["full", "lora"])
def test_the_engine_follows_its_updates(published, engine, lora):
    with remote.process() as executor:
        pair = remote.Pair(executor, engine, published[0], {"lora": lora}, bucket_mb=1)
        assert gap_after_an_update(pair) < 1e-4
