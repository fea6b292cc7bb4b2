"""The real scheduler over timed stand-ins, in simulated time."""

import pytest

from benchmarks.scheduling.simulation import simulate
from benchmarks.scheduling.stand_ins import StandIn
from tests.stages.simulated_time import run


@pytest.mark.parametrize("engines", [1, 8, 64, 256])
def test_a_step_waits_for_little_beyond_its_critical_path(tmp_path, engines):
    seconds, critical_path, _ = run(simulate(tmp_path, engines))
    assert critical_path <= seconds < 1.05 * critical_path


ROLES = ["rollout", "rewards.model", "reference", "critic", "policy"]


@pytest.mark.parametrize(
    "shared", [ROLES, ROLES[1:], ROLES[1:3], ROLES[3:], ROLES[::2]], ids="+".join
)
def test_colocated_roles_take_one_turn_each_over_four_minibatches(tmp_path, shared):
    assert run(simulate(tmp_path, engines=1, steps=2, shared=shared)).wakes == shared


@pytest.mark.parametrize("shared", [ROLES, []])
def test_a_policy_empties_its_cache_before_a_sync_only_on_a_shared_gpu(
    tmp_path, monkeypatch, shared
):
    calls = []
    monkeypatch.setattr(StandIn, "empty_cache", lambda self: calls.append("empty"))
    monkeypatch.setattr(StandIn, "receive", lambda *_: calls.append("receive"))
    run(simulate(tmp_path, engines=1, steps=2, shared=shared))
    assert calls == (["empty", "receive"] if shared else ["receive"]) * 2
