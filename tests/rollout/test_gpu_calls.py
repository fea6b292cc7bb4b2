"""What only a GPU can run, held against the installed libraries' real classes."""

import inspect
from unittest.mock import call, create_autospec

import pytest
import torch

from actors.config import LoraConfig, PolicyConfig, RolloutConfig
from actors.environ import GIVEN_GPUS
from actors.errors import RunError
from actors.models.placement import default_device, resolve_dtype
from actors.rollout.outline import Outline
from actors.rollout.vllm_engine import VllmEngine, engine_arguments, lora_arguments
from actors.weight_sync.window import allocate, fixed_segments
from tests.tiny import tiny_model


@pytest.mark.vllm
def test_vllm_accepts_the_arguments_for_shared_gpus():
    from vllm import EngineArgs

    config = RolloutConfig(group="all", tensor_parallel=2)
    found = EngineArgs(
        **engine_arguments(config, PolicyConfig(model=tiny_model()), 64, on_gpu=True)
    )
    assert found.enable_sleep_mode
    assert not found.enforce_eager
    assert (found.tensor_parallel_size, found.distributed_executor_backend) == (2, "mp")
    assert found.weight_transfer_config.backend == "parley"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (0.85, 256)),
        ({"gpus": 0.5, "group": "all"}, (0.3, 256)),
        ({"gpus": 0.5, "memory_share": 0.4, "max_sequences": 1024}, (0.4, 1024)),
        ({"max_sequences": 1024, "micro_batch_tokens": 512}, (0.85, 512)),
        ({"memory_share": 0.4, "engine_args": {"gpu_memory_utilization": 0.2}}, (0.2, 256)),
    ],
)
def test_the_engines_sizes_follow_the_settings_and_engine_args_win(settings, expected):
    found = engine_arguments(RolloutConfig(**settings), PolicyConfig(model=tiny_model()), 64, True)
    assert (found["gpu_memory_utilization"], found["max_num_seqs"]) == expected


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("dtype", "rank", "engine_args", "reason"),
    [
        ("fp32", 8, {}, "do not run in fp32"),
        ("bf16", 513, {}, "no adapter of rank 513"),
        ("bf16", 8, {"enable_lora": False}, "enable_lora is false"),
    ],
)
def test_an_engine_on_a_gpu_knows_when_it_has_to_merge(dtype, rank, engine_args, reason):
    policy = PolicyConfig(model=tiny_model(), dtype=dtype, lora=LoraConfig(rank=rank))
    arguments = engine_arguments(RolloutConfig(engine_args=engine_args), policy, 64, on_gpu=True)
    assert reason in lora_arguments(Outline.of(policy, 259, torch.float32), arguments, on_gpu=True)


@pytest.mark.vllm
def test_a_sleeping_engine_wakes_its_weights_for_a_sync_and_its_cache_only_to_sample():
    from vllm import LLM

    # A CPU build refuses to sleep, so this stands in for it, and has its real signatures.
    engine = VllmEngine.__new__(VllmEngine)
    engine._llm = llm = create_autospec(LLM, instance=True)
    engine._can_sleep, engine._sleeping, engine._adapter = True, set(), None
    llm.collective_rpc.return_value = [None]
    engine.sleep()
    engine.receive(1, needs_base=True)
    assert llm.mock_calls[:3] == [
        call.sleep(level=1),
        call.wake_up(["weights"]),
        call.start_weight_update(),
    ]
    assert llm.wake_up.call_count == 1
    engine.wake()
    assert llm.mock_calls[-1] == call.wake_up(None)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that can use no GPU")
@pytest.mark.parametrize("ask", [default_device, lambda: resolve_dtype("auto")])
def test_a_worker_that_cannot_use_its_gpus_does_not_fall_back_to_the_cpu(monkeypatch, ask):
    monkeypatch.setenv(GIVEN_GPUS, "2")
    with pytest.raises(RunError, match=r"was given 2 GPU.* can use none.*gpus=0"):
        ask()


@pytest.fixture
def expandable():
    before = torch._C._accelerator_getAllocatorSettings()
    torch._C._accelerator_setAllocatorSettings("max_split_size_mb:512,expandable_segments:True")
    yield torch._C._accelerator_getAllocatorSettings
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    torch._C._accelerator_setAllocatorSettings(before)


def test_only_expandable_segments_are_off_and_only_while_a_window_is_made(expandable):
    with fixed_segments():
        assert expandable() == "max_split_size_mb:512,expandable_segments:False"
    assert expandable() == "max_split_size_mb:512,expandable_segments:True"


@pytest.mark.gpu
@pytest.mark.usefixtures("expandable")
def test_a_window_lies_in_no_expandable_segment():
    window = allocate(2**26)
    (segment,) = (
        each
        for each in torch.cuda.memory_snapshot()
        if 0 <= window.data_ptr() - each["address"] < each["total_size"]
    )
    assert not segment["is_expandable"]


def test_torch_has_the_calls_beneath_cuda_ipc():
    from torch.multiprocessing import reductions

    assert "_share_cuda_()" in inspect.getsource(reductions.reduce_tensor)
    assert "_new_shared_cuda(" in inspect.getsource(reductions.rebuild_cuda_tensor)
    assert hasattr(torch.UntypedStorage, "_new_shared_cuda")
