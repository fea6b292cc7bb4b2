"""The real scheduler over timed stand-ins, on a clock that moves only when everything waits."""

import asyncio
import selectors

import pytest

from benchmarks.scheduling.simulation import simulate


class SimulatedTime(asyncio.SelectorEventLoop):
    def __init__(self):
        self.now = 0.0
        selector = selectors.SelectSelector()
        selector.select = self.skip
        super().__init__(selector)

    def skip(self, seconds):
        assert seconds is not None, "everything waits for something else"
        self.now += seconds
        return []

    def time(self):
        return self.now


def simulated(*args, **settings):
    with asyncio.Runner(loop_factory=SimulatedTime) as runner:
        return runner.run(simulate(*args, **settings))


@pytest.mark.parametrize("engines", [1, 8, 64, 256])
def test_a_step_waits_for_little_beyond_its_critical_path(tmp_path, engines):
    seconds, critical_path, _ = simulated(tmp_path, engines)
    assert critical_path <= seconds < 1.05 * critical_path


def test_colocated_roles_take_one_turn_each_over_four_minibatches(tmp_path):
    wakes = simulated(tmp_path, engines=1, steps=2, group="all").wakes
    assert wakes == ["rollout", "rewards.model", "reference", "critic", "policy"]
