import os
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

from actors.models.placement import default_device
from actors.rollout.engine import vllm_device

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    # A command that ran in this process leaves its handlers. Under nohup, or in a script's
    # background, the tests and their runs would ignore a signal.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if marker := item.get_closest_marker("vllm"):
        device = marker.kwargs.get("device", default_device().type)
        if vllm_device() != device:
            if os.environ.get("PARLEY_REQUIRE_VLLM"):
                pytest.fail(f"PARLEY_REQUIRE_VLLM is set, and there is no vLLM for {device}")
            pytest.skip(f"needs vLLM for {device}")
