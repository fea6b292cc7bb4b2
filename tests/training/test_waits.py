"""The host must be free to queue the next micro-batch while the device works on this one."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests.tiny import tiny_model
from tests.training import roles

READS = {"item", "tolist", "numpy", "cpu", "nonzero", "unique", "__bool__", "__int__", "__float__"}


class Reads(TorchFunctionMode):
    """Counts the calls that on a GPU would wait for it."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += getattr(function, "__name__", "") in READS
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("stage", [0, 2])
@pytest.mark.parametrize("role", ["policy", "critic", "sft", "rm"])
def test_more_micro_batches_do_not_wait_for_the_device_more_often(role, stage):
    trainer = roles.build(role, tiny_model(), zero_stage=stage, micro_batch_tokens=1)
    roles.update(trainer)

    def waits(micro_batches):
        batch = roles.batch_for(trainer)[:micro_batches]
        with Reads() as reads:
            roles.update(trainer, batch)
        return reads.count

    assert 0 < waits(1) == waits(5)


@pytest.mark.gpu
def test_a_forward_pass_does_not_wait_for_the_gpu():
    policy = roles.build("policy", tiny_model(), dtype="auto")
    batch = [policy.codec.encode(each) for each in roles.transcripts(policy.codec)]
    expected, _ = policy.model(batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual, _ = policy.model(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    roles.close(actual, expected)
