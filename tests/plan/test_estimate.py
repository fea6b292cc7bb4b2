"""The estimate against the real trainer's tensors. `benchmarks.memory` has larger models."""

import pytest
import torch
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

from actors.config import LoraConfig, ModelConfig, TrainerConfig
from actors.dry_load import dry_load, shape_of
from actors.models import logprobs
from actors.rendezvous import World
from actors.training.engine import deepspeed_config
from benchmarks.families.tiny import tiny_family
from benchmarks.memory import compare, save_model
from orchestrator.plan import memory
from tests.plan.published import LARGE, published

_DEEP = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 4, "head_dim": 32}
_WIDE = {"hidden_size": 256, "intermediate_size": 896, "num_hidden_layers": 2}
SHAPES = {
    "deep": ("qwen3", _DEEP | {"num_attention_heads": 4, "vocab_size": 256}, 256),
    "wide": ("llama", _WIDE | {"num_attention_heads": 4, "vocab_size": 256}, 64),
    "vocabulary": ("gpt2", {"n_embd": 64, "n_layer": 2, "n_head": 2, "vocab_size": 8192}, 128),
}

pytestmark = pytest.mark.usefixtures("on_the_cpu")


@pytest.fixture
def on_the_cpu():
    if torch.cuda.is_available():
        pytest.skip("it measures the CPU's allocator")


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        *((shape, {"zero_stage": stage}) for shape in SHAPES for stage in range(4)),
        ("deep", {"gradient_checkpointing": True}),
        ("wide", {"lora": LoraConfig()}),
    ],
    ids=str,
)
def test_the_estimate_is_within_a_fifth_of_the_peak_of_live_tensors(shape, settings, tmp_path):
    family, sizes, tokens = SHAPES[shape]
    save_model(tmp_path, family, sizes)
    estimate, peak = compare(World(), tmp_path, tokens, **settings)
    assert estimate == pytest.approx(peak, rel=0.2)


def test_the_plan_has_the_workers_buffer_sizes():
    assert (memory.LOGIT_CHUNK, memory.LOGIT_BLOCK) == (logprobs.CHUNK, logprobs.BLOCK)
    own = deepspeed_config(TrainerConfig(zero_stage=3))["zero_optimization"]
    zero = DeepSpeedZeroConfig(**own)
    used = [zero.reduce_bucket_size, zero.sub_group_size, zero.max_live_parameters]
    assert list(memory.ZERO_DEFAULTS.values()) == used


def shape(model):
    return shape_of(dry_load("policy", ModelConfig(model=model)))


def test_the_cache_holds_a_key_and_a_value_for_each_layer_and_shared_head():
    assert shape(published(LARGE)).cached == 36 * 2 * 8 * 128


def test_a_model_whose_layers_differ_is_counted_by_its_widest():
    model = dry_load("policy", ModelConfig(model=tiny_family("gemma4_text")))
    layers = model.source.config.per_layer_config
    assert shape_of(model).cached >= sum(2 * c.num_key_value_heads * c.head_dim for c in layers)


def test_a_token_passes_through_only_its_own_experts():
    folder = tiny_family("mixtral")
    config = dry_load("policy", ModelConfig(model=folder)).source.config
    expert = 3 * config.hidden_size * config.intermediate_size
    idle = config.num_hidden_layers * (config.num_local_experts - config.num_experts_per_tok)
    embeddings = 2 * config.vocab_size * config.hidden_size
    found = shape(folder)
    assert idle
    assert found.active == pytest.approx(found.parameters - embeddings - idle * expert, rel=0.02)
