import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from actors.config import LoraConfig, TrainerConfig
from actors.models import flops
from actors.models.loading import load_language_model
from actors.work import Work
from orchestrator.telemetry.timeline import Timeline
from tests.models import plain
from tests.models.plain import PROMPT, tokens
from tests.runs import InProcess, tiny_settings
from tests.tiny import tiny_model

SAMPLE = tokens([5], range(10, 30))  # Each of its first 20 tokens is read.


@pytest.fixture
def one_flop_a_second(monkeypatch):
    monkeypatch.setattr(flops, "peak_rate", lambda dtype: 1.0)


def policy(folder, **settings):
    model = load_language_model("policy", TrainerConfig(model=folder, **settings), vocab_size=64)
    model.probe(model)
    return model


@pytest.mark.usefixtures("one_flop_a_second")
@pytest.mark.parametrize(
    ("family", "settings", "pairs"),
    [
        ("llama", {}, 20 * 21 / 2),
        ("gpt2", {}, 20 * 21 / 2),
        ("mistral", {"sliding_window": 4}, 1 + 2 + 3 + 17 * 4),
        ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}, 20 * 21 / 2),
    ],
)
def test_a_pass_counts_the_products_that_torch_counts(family, settings, pairs, tmp_path):
    folder = plain.other_family(tmp_path, family, head_dim=16, **settings)
    ours, theirs = policy(folder), plain.language_model(folder)
    theirs.set_experts_implementation("eager")
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        theirs(plain.row(SAMPLE)[:, :20])
    counts = counter.get_flop_counts()["Global"]
    products = counts[torch.ops.aten.mm] + counts.get(torch.ops.aten.addmm, 0)
    with torch.no_grad():
        ours([SAMPLE])
    assert ours.meter.take() == Work(0, 20, products + 2 * (4 * 32 * pairs))  # Two layers, 32 wide.
    assert ours.meter.take() == Work()


@pytest.mark.usefixtures("one_flop_a_second")
@pytest.mark.parametrize(("lora", "passes"), [(None, 2), (LoraConfig(), 1)])
def test_a_backward_pass_counts_only_if_it_runs(lora, passes):
    model = policy(tiny_model(), lora=lora)
    logprobs, _ = model([SAMPLE])
    forward = model.meter.take().ideal_seconds
    logprobs.sum().backward()
    assert model.meter.take() == Work(0, 0, passes * forward)


def test_a_shared_prompt_counts_once_and_padding_not_at_all():
    samples = [tokens(PROMPT, [40, 41, 42]), tokens(PROMPT, [43, 44])]
    shared, padded = policy(tiny_model()), policy(tiny_model(), packing=False)
    shared(samples), padded(samples)
    assert (shared.meter.take().tokens, padded.meter.take().tokens) == (6 + 2 + 1, 8 + 7)


@pytest.mark.parametrize(
    ("name", "tflops"),
    [("NVIDIA H100 80GB HBM3", 989), ("NVIDIA H100 PCIe", 756), ("NVIDIA A100-SXM4-40GB", 312)],
)
def test_a_gpus_peak_is_found_by_its_name(name, tflops):
    assert flops.listed_rate(name) == tflops * 1e12
    assert flops.listed_rate("NVIDIA L40") is None


def test_a_roles_speed_is_that_of_all_its_workers_until_the_slowest_ends(tmp_path):
    timeline = Timeline(tmp_path / "trace.json")
    timeline.worked("policy", [Work(1.0, 100, 0.5), Work(2.0, 200, 1.0)])
    timeline.worked("policy", [Work(3.0, 700, 0.5), Work()])
    timeline.worked("rewards.rule", [Work(1.0)])
    assert timeline.drain() == {
        "time/role/policy": 5.0,
        "speed/policy/tokens_per_second": 200.0,
        "speed/policy/mfu": 0.2,
        "time/role/rewards.rule": 1.0,
    }


def test_each_step_reports_the_speed_of_every_role_that_runs_a_model(tmp_path):
    settings = tiny_settings(tmp_path, run={"steps": 2})
    settings["rewards"]["model"] = {"kind": "model", "model": tiny_model(labels=1)}
    run = InProcess(settings).finish()
    for line in run.lines("metrics"):
        for role in ("policy", "rollout", "critic", "reference", "rewards.model"):
            assert line[f"speed/{role}/tokens_per_second"] > 0
            assert line[f"speed/{role}/mfu"] > 0
        sampled = line["speed/rollout/tokens_per_second"] * line["time/role/rollout"]
        assert sampled == pytest.approx(4 * line["response/length"])
