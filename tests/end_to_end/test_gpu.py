"""The layouts that only GPUs can run. `make test-gpu` checks a new machine with these."""

import pytest
import torch

from tests.runs import Run, tiny_settings
from tests.tiny import tiny_model

pytestmark = pytest.mark.gpu
ALL, REST = {"group": "all"}, {"group": "rest"}
LAYOUTS = {
    "one shared GPU, by CUDA IPC": (1, ALL, ALL),
    "an engine of its own, by NCCL": (2, {}, REST),
    "a tensor-parallel engine on two ZeRO-3 ranks' GPUs": (2, ALL | {"tensor_parallel": 2}, ALL),
}


@pytest.mark.parametrize("engine", ["transformers", pytest.param("vllm", marks=pytest.mark.vllm)])
@pytest.mark.parametrize("lora", [None, {"rank": 8}], ids=["in full", "LoRA"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_engine_follows_the_policy(tmp_path, layout, lora, engine):
    gpus, rollout, others = LAYOUTS[layout]
    ranks = rollout.get("tensor_parallel", 1)
    if torch.cuda.device_count() < gpus or (ranks > 1 and engine != "vllm"):
        pytest.skip(f"needs {gpus} GPUs, and for tensor parallelism vLLM")
    policy = {"model": tiny_model("llama", "bpe", head_dim=64), "lr": 1e-2, "lora": lora}
    settings = tiny_settings(
        tmp_path,
        run={"steps": 4, "max_retries": 0},
        policy=others | policy | {"workers": ranks, "zero_stage": 1 + ranks},
        rollout=rollout | {"engine": engine},
        reference=others,
        critic=others,
        rewards={"model": others | {"kind": "model", "model": tiny_model("bert", "wordpiece", 1)}},
    )
    run = Run(settings, gpus=True).finish()
    assert "merges the adapters" not in run.output
    assert max(run.column("rollout/logprob_gap")) < 0.05
    assert abs(run.column("kl")[-1]) > 0.1, "a stale engine would have shown in the gap"
