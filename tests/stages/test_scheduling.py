"""The real scheduler over timed stand-ins, in simulated time."""

import pytest

from benchmarks.scheduling.simulation import simulate
from tests.stages.simulated_time import run


@pytest.mark.parametrize("engines", [1, 8, 64, 256])
def test_a_step_waits_for_little_beyond_its_critical_path(tmp_path, engines):
    seconds, critical_path, _ = run(simulate(tmp_path, engines))
    assert critical_path <= seconds < 1.05 * critical_path


def test_colocated_roles_take_one_turn_each_over_four_minibatches(tmp_path):
    wakes = run(simulate(tmp_path, engines=1, steps=2, group="all")).wakes
    assert wakes == ["rollout", "rewards.model", "reference", "critic", "policy"]
