"""Whole runs in bf16, where rounding must pass and a wrong sampler must not."""

import sys
from pathlib import Path

import pytest

from actors.weight_sync.receiver import WeightReceiver
from benchmarks.families.tiny import tiny_family
from orchestrator.config.loader import load
from orchestrator.config.schema import TrainConfig
from orchestrator.stages.sampler_check import tolerated_gap
from tests import runs
from tests.end_to_end.sabotage import deprived
from tests.rollout.remote import SMALL_CACHE
from tests.runs import InProcess, Run, tiny_settings

WRONG = "the engine is not running the policy that trains"


def bf16_run(folder, engine):
    """Its policy has experts, and a buffer that routes tokens to them."""
    settings = tiny_settings(
        folder,
        data={"samples_per_prompt": 4},
        policy={"model": tiny_family("glm4_moe"), "dtype": "bf16", "lr": 1e-2},
        rollout={"engine": engine, "engine_args": SMALL_CACHE if engine == "vllm" else {}},
        algorithm={"advantage": "grpo", "kl_coef": 0},
    )
    return (Run if engine == "vllm" else InProcess)(settings)


@pytest.fixture
def sabotaged(monkeypatch):
    monkeypatch.setattr(runs, "PARLEY", [sys.executable, "-m", "tests.end_to_end.sabotage"])
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))


@pytest.mark.parametrize(
    ("settings", "limit"),
    [
        (["rollout.engine_args.kv_cache_dtype=bfloat16"], 0.001),
        (["rollout.engine_args.kv_cache_dtype=fp8"], 0.5),
        (["rollout.engine_args.quantization=fp8"], 0.5),
        (["rollout.engine_args.quantization=fp8", "algorithm.max_logprob_gap=0.05"], 0.05),
    ],
)
def test_a_quantized_engine_has_a_wider_limit_and_not_none(settings, limit):
    assert tolerated_gap(load(TrainConfig, "sentiment", settings)) == limit


@pytest.mark.vllm(device="cpu")
def test_neither_rounding_nor_staleness_stops_a_run(tmp_path):
    run = bf16_run(tmp_path, "vllm").finish("algorithm.max_staleness=1", "run.in_process=true")
    assert run.column("rollout/staleness") == [0, 1, 1]
    fresh, stale, _ = run.column("rollout/logprob_gap")
    assert 1e-3 < fresh < stale / 10, "both gaps would stop a run in fp32"
    assert WRONG not in run.output


@pytest.mark.vllm(device="cpu")
@pytest.mark.usefixtures("sabotaged")
@pytest.mark.parametrize(
    ("withheld", "finished", "named"),
    [
        pytest.param(r"1 experts\.3\.", [1], "w13_weight", id="expert"),
        pytest.param(
            "0 e_score", [], "e_score_correction_bias", id="buffer", marks=pytest.mark.slow
        ),
    ],
)
def test_a_withheld_tensor_stops_the_run_before_it_samples(tmp_path, withheld, finished, named):
    run = bf16_run(tmp_path, "vllm").finish(status=1, WITHHOLD=withheld)
    (message,) = [line for line in run.output.splitlines() if line.startswith("error: ")]
    assert "not wholly overwritten" in message
    assert named in message
    assert run.column("step") == finished


def test_a_stale_layer_stops_the_run_unless_the_user_asks_for_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(WeightReceiver, "receive", deprived(1, r"layers\.0\.", replay=True))
    run = bf16_run(tmp_path / "stops", "transformers").finish(status=1)
    assert WRONG in run.output
    assert run.column("step") == [1]

    lenient = ("algorithm.on_logprob_gap=warn", "algorithm.max_staleness=1")
    run = bf16_run(tmp_path / "warns", "transformers").finish(*lenient)
    assert run.output.count(WRONG) == 1
    assert run.column("step") == [1, 2, 3]
