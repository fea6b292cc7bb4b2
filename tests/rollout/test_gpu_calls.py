"""What only a GPU can run, held against the installed libraries' real classes."""

import inspect
from unittest.mock import call, create_autospec

import pytest
import torch

from actors.config import PolicyConfig, RolloutConfig
from actors.rollout.vllm_engine import VllmEngine, engine_arguments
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


@pytest.mark.vllm
def test_a_sleeping_engine_wakes_its_weights_for_a_sync_and_its_cache_only_to_sample():
    from vllm import LLM

    # A CPU build refuses to sleep, so this stands in for it, and has its real signatures.
    engine = VllmEngine.__new__(VllmEngine)
    engine._llm = llm = create_autospec(LLM, instance=True)
    engine._can_sleep, engine._sleeping = True, set()
    llm.collective_rpc.return_value = [None]
    engine.sleep()
    engine.receive(1)
    assert llm.mock_calls[:3] == [
        call.sleep(level=1),
        call.wake_up(["weights"]),
        call.start_weight_update(),
    ]
    assert llm.wake_up.call_count == 1
    engine.wake()
    assert llm.mock_calls[-1] == call.wake_up(None)


def test_torch_has_the_calls_beneath_cuda_ipc():
    from torch.multiprocessing import reductions

    assert "_share_cuda_()" in inspect.getsource(reductions.reduce_tensor)
    assert "_new_shared_cuda(" in inspect.getsource(reductions.rebuild_cuda_tensor)
    assert hasattr(torch.UntypedStorage, "_new_shared_cuda")
