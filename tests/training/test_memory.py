"""The settings that save memory, half precision, and sleep."""

import functools
import gc
import json
import math

import pytest
import torch
from deepspeed.accelerator import get_accelerator

from actors.config import LoraConfig
from actors.errors import InputError, RunError
from tests.tiny import tiny_model
from tests.training import ranks, roles
from tests.training.roles import ALONE, close

STAGES = [0, 1, 2, 3]
SAVINGS = {
    "optimizer": {"zero_stage": 2, "offload": "optimizer", "gradient_checkpointing": True},
    "parameters": {"zero_stage": 3, "offload": "parameters"},
    "lora": {"zero_stage": 3, "lora": LoraConfig(), "gradient_checkpointing": True},
}


@functools.cache
def plainly(role, lora=False):
    """The weights before and after two updates, in fp32 and with nothing saved."""
    trainer = roles.build(role, tiny_model(), zero_stage=0, lora=LoraConfig() if lora else None)
    before = roles.weights(trainer)
    for _ in range(2):
        roles.update(trainer)
    return before, roles.weights(trainer)


@pytest.fixture
def slow_fp16(monkeypatch):
    """DeepSpeed wants fp16 instructions of a CPU, though torch computes it without them too."""
    if not torch.cuda.is_available():
        monkeypatch.setattr(get_accelerator(), "is_fp16_supported", lambda: True)


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("role", ["policy", "critic", "sft", "rm"])
def test_saving_memory_leaves_the_update_as_it_is(role, saving):
    before, after = plainly(role, saving == "lora")
    close(ranks.train(ALONE, role, tiny_model(), **SAVINGS[saving])["weights"], after)
    assert roles.distance(before, after) > 0.02


def test_lora_trains_the_adapters_and_the_head_and_nothing_else():
    before, after = plainly("critic", True)
    moved = {name for name in before if not before[name].equal(after[name])}
    assert {name for name in moved if "lora_" not in name} == {"score.weight"}
    assert len(moved) > 10


def assert_near_fp32(role, dtype, **settings):
    before, after = plainly(role, "lora" in settings)
    trainer = roles.build(role, tiny_model(), dtype=dtype, **settings)
    applied = (n for n in range(20) if math.isfinite(roles.update(trainer).grad_norm))
    next(applied), next(applied)  # fp16 may first have to lower its scale.
    assert trainer.precision() == dtype
    assert all(buffer.device == trainer.engine.device for buffer in trainer.model.buffers())
    assert roles.distance(roles.weights(trainer), after) < 0.3 * roles.distance(before, after)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("stage", STAGES)
def test_half_precision_comes_near_the_fp32_update(slow_fp16, stage, dtype):
    assert_near_fp32("policy", dtype, zero_stage=stage)


@pytest.mark.parametrize(("dtype", "stage"), [("bf16", 3), ("fp16", 2)])
def test_lora_trains_in_half_precision(slow_fp16, dtype, stage):
    assert_near_fp32("policy", dtype, zero_stage=stage, lora=LoraConfig())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("settings", [*({"zero_stage": n} for n in STAGES), *SAVINGS.values()])
@pytest.mark.parametrize("role", ["policy", "sft", "rm"])
def test_half_precision_trains_on_a_gpu(role, settings, dtype):
    if dtype == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bf16")
    assert_near_fp32(role, dtype, **settings)


@pytest.mark.parametrize("stage", STAGES)
def test_bf16_refuses_a_gradient_that_is_not_finite(stage):
    policy = roles.build("policy", tiny_model(), dtype="bf16", zero_stage=stage)
    before = roles.weights(policy)
    with pytest.raises(RunError, match="not finite"):
        roles.update(policy, roles.batch_for(policy, math.nan))
    roles.same(roles.weights(policy), before)


@pytest.mark.parametrize("stage", STAGES)
def test_fp16_skips_updates_until_its_scale_fits_and_resumes_with_it(slow_fp16, stage, tmp_path):
    policy, resumed = (
        roles.build("policy", tiny_model(), dtype="fp16", zero_stage=stage) for _ in range(2)
    )
    steep, before = roles.batch_for(policy, 300.0), roles.weights(policy)
    assert math.isnan(roles.update(policy, steep).grad_norm)
    roles.same(roles.weights(policy), before)
    assert any(math.isfinite(roles.update(policy, steep).grad_norm) for _ in range(20))

    counters = json.loads(json.dumps(roles.save(policy, tmp_path)))
    resumed.load(tmp_path, counters)
    assert counters["updates"] == 1
    assert resumed.engine.counters == policy.engine.counters
    gentler = roles.batch_for(policy, 100.0)
    norms = [roles.update(trainer, gentler).grad_norm for trainer in (policy, resumed)]
    assert norms[1] == pytest.approx(norms[0], rel=1e-2)
    close(roles.weights(resumed), roles.weights(policy), 1e-3)


def test_fp16_on_a_device_without_it_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(get_accelerator(), "is_fp16_supported", lambda: False)
    with pytest.raises(InputError, match=r"policy\.dtype: .* fp16"):
        roles.build("policy", tiny_model(), dtype="fp16")


def bytes_in_tensors(device):
    """Of all that this test made, since older objects are frozen. Mapped files do not count."""
    gc.collect()
    tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
    stores = [tensor.untyped_storage() for tensor in tensors if tensor.device == device]
    return sum({s.data_ptr(): s.nbytes() for s in stores if s.resizable()}.values())


@pytest.mark.parametrize(
    "settings",
    [*({"zero_stage": n} for n in STAGES), {"lora": LoraConfig()}, SAVINGS["lora"]],
    ids=str,
)
def test_sleep_empties_the_device_and_the_next_update_is_the_same(settings):
    policy = roles.build("policy", tiny_model(), **settings)
    policy.sleep()
    policy.wake()
    roles.update(policy)
    awake = bytes_in_tensors(policy.engine.device)
    policy.sleep()
    policy.sleep()
    assert bytes_in_tensors(policy.engine.device) < min(awake / 20, 20_000)
    policy.wake()
    roles.update(policy)
    close(roles.weights(policy), plainly("policy", "lora" in settings)[1])


def test_a_sleeping_trainer_wakes_when_it_is_used(tmp_path):
    policy = roles.build("policy", tiny_model())
    for use in (roles.update, lambda trainer: roles.save(trainer, tmp_path), roles.update):
        policy.sleep()
        use(policy)
    policy.sleep()
    close(roles.weights(policy), plainly("policy")[1])


@pytest.mark.gpu
@pytest.mark.parametrize("lora", [None, LoraConfig()])
@pytest.mark.parametrize("stage", STAGES)
def test_sleep_frees_the_gpu(stage, lora):
    wide = tiny_model(hidden_size=1024, intermediate_size=4096)
    policy = roles.build("policy", wide, zero_stage=stage, lora=lora, lr=1e-3)
    roles.update(policy)
    named, sampled = policy.model.pretrained.named_parameters(), roles.transcripts(policy.codec)
    trained, before = {name for name, p in named if p.requires_grad}, policy.logprobs(sampled)
    sizes = {name: 4 * weight.numel() for name, weight in roles.weights(policy).items()}
    awake = torch.cuda.memory_allocated()
    policy.sleep()
    weights_and_moments = sum(sizes.values()) + 2 * sum(sizes[name] for name in trained)
    assert awake - torch.cuda.memory_allocated() >= 0.95 * weights_and_moments
    policy.wake()
    close(policy.logprobs(sampled), before)


@pytest.mark.gpu
def test_a_trainer_that_stays_awake_can_give_up_what_its_passes_reserved():
    policy = roles.build("policy", tiny_model(hidden_size=1024, intermediate_size=4096))
    roles.update(policy)
    reserved = torch.cuda.memory_reserved()
    policy.empty_cache()
    assert torch.cuda.memory_reserved() < reserved
