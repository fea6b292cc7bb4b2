"""One family for each way in which a model's tensors can differ between transformers and vLLM."""

import pytest

from actors.config import LoraConfig
from benchmarks.families.sampler import PROMPTS, gap_after_an_update
from benchmarks.families.tiny import tiny_family
from orchestrator.stages.sampler_check import ROUNDING_MARGIN
from tests.rollout import remote

pytestmark = pytest.mark.vllm(device="cpu")


@pytest.fixture
def pair():
    with remote.process() as executor:
        yield lambda family, dtype="fp32": remote.Pair(
            executor,
            "vllm",
            tiny_family(family),
            {"dtype": dtype, "lora": LoraConfig(rank=2)},
            bucket_mb=1,
        )


def gaps_in_full_and_under_lora(both):
    return gap_after_an_update(both, base=True), gap_after_an_update(both)


@pytest.mark.parametrize(
    "family",
    [
        pytest.param("gemma4", id="a wrapper with a buffer that scales each layer"),
        pytest.param("llama4", id="a wrapper with transposed experts"),
        pytest.param("mixtral", id="experts that are saved one by one, under other names"),
        pytest.param("gpt_oss", id="experts and sinks that vLLM copies without a loader"),
        pytest.param("deepseek_v3", id="latent attention and a buffer that routes"),
    ],
)
def test_the_engine_follows_updates_and_misses_any_tensor_that_is_withheld(pair, family):
    both = pair(family)
    assert max(gaps_in_full_and_under_lora(both)) < 1e-4
    assert both.unmissed() == []
    assert both.gap(both.sample(PROMPTS)) < 1e-4, "failed syncs leave no trace in a whole one"


def test_a_hybrid_with_linear_attention_follows_updates(pair):
    both = pair("qwen3_5", "bf16")  # The CPU build has its kernel in no other precision.
    assert max(gaps_in_full_and_under_lora(both)) < ROUNDING_MARGIN / 2


@pytest.mark.parametrize(
    "family",
    [
        pytest.param("mamba2", id="a config with infinity, and a layer that takes no adapter"),
        pytest.param("phi", id="a bias that vLLM makes as it loads"),
        pytest.param("qwen3_vl_moe", id="experts that transformers reads in either orientation"),
        pytest.param("gemma4_unified", id="a tower that vLLM builds although it is not used"),
    ],
)
def test_the_engine_follows_updates(pair, family):
    assert max(gaps_in_full_and_under_lora(pair(family))) < 1e-4
