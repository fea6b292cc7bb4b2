"""The plan in a real run, and running out of memory all the same."""

import pytest
import torch
import yaml

from actors.config import RolloutConfig
from actors.roles.policy import Policy
from actors.training.trainer import Trainer
from orchestrator.cluster import out_of_memory
from orchestrator.cluster.in_process import InProcessCluster, InProcessWorker
from orchestrator.plan.placement import Node
from tests.runs import InProcess, tiny_settings


def pretend(monkeypatch, gpu=0.0, **free):
    """The roles still run on this machine's own device."""
    node = Node("here", {}, {"CPU": 8} | free, gpu * 2**30)
    monkeypatch.setattr(InProcessCluster, "nodes", lambda _: [node])


@pytest.fixture
def budgets(monkeypatch):
    """The one that each trainer was last built with."""
    seen, genuine = {}, Trainer.__init__

    def build(trainer, role, model, config, *rest):
        seen[role] = config.micro_batch_tokens
        genuine(trainer, role, model, config, *rest)

    monkeypatch.setattr(Trainer, "__init__", build)
    return seen


def test_sizes_reach_the_workers_and_are_chosen_anew_on_other_hardware(
    tmp_path, monkeypatch, budgets
):
    run = InProcess(tiny_settings(tmp_path, critic={"micro_batch_tokens": 77}))
    pretend(monkeypatch, 80, GPU=4)
    run.finish("run.steps=1")
    assert budgets == {"policy": 4096, "critic": 77}
    assert "policy gets micro_batch_tokens=4096" in run.output
    stored = yaml.safe_load((run.dir / "config.yaml").read_text())
    assert stored["policy"]["micro_batch_tokens"] is None

    pretend(monkeypatch, memory=2**40)
    run.finish("run.steps=2")
    assert budgets == {"policy": None, "critic": 77}
    assert run.column("step") == [1, 2]
    assert not run.lines("warnings")


@pytest.mark.parametrize(
    ("hardware", "expected"),
    [
        ({"gpu": 0.5, "GPU": 1}, "and its GPU has 0.5"),  # The other roles' nodes may yet start.
        ({"memory": 2**20}, "host memory: the train phase needs"),
    ],
)
def test_a_run_that_may_not_fit_warns_and_goes_on(hardware, expected, tmp_path, monkeypatch):
    pretend(monkeypatch, **hardware)
    run = InProcess(tiny_settings(tmp_path)).finish("run.steps=1", "run.wait_for_nodes=60")
    (warning,) = run.lines("warnings")
    assert expected in warning["message"]


def exhaust(monkeypatch, at_step):
    """The policy's update of that step asks torch for more than any machine has."""
    genuine = Policy.update

    def update(policy, *arguments):
        if policy.engine.counters["updates"] == at_step - 1:
            torch.empty(2**60, dtype=torch.uint8, device=policy.engine.device)
        return genuine(policy, *arguments)

    monkeypatch.setattr(Policy, "update", update)


GRPO = {"algorithm": {"advantage": "grpo"}, "data": {"samples_per_prompt": 2}}


def test_running_out_in_this_process_names_role_phase_and_settings_and_saves(tmp_path, monkeypatch):
    exhaust(monkeypatch, at_step=3)
    run = InProcess(tiny_settings(tmp_path, **GRPO)).finish(status=1)
    assert "policy ran out of memory in its update phase" in run.output
    assert "policy.micro_batch_tokens below 4096, set policy.gradient_checkpointing" in run.output
    assert run.saved() == [2]


@pytest.mark.parametrize(("in_memory", "redone"), [("never", 2), ("always", 0)])
def test_a_trainer_that_is_lost_for_want_of_memory_costs_no_finished_step(
    tmp_path, monkeypatch, in_memory, redone
):
    """On Ray its worker is gone, and with it the state that it held."""
    genuine = InProcessWorker.ask

    async def ask(worker, *arguments, **options):
        try:
            return await genuine(worker, *arguments, **options)
        except Exception as error:
            raise worker.lose("raised", out_of_memory.is_out_of_memory(error)) from None

    monkeypatch.setattr(InProcessWorker, "ask", ask)
    exhaust(monkeypatch, at_step=3)
    run = InProcess(tiny_settings(tmp_path, checkpoint={"in_memory": in_memory}, **GRPO))
    run.finish("run.max_retries=2", status=1)
    assert [event["steps_lost"] for event in run.lines("events")] == [redone, 0]
    assert "policy worker 0 ran out of memory in its update phase" in run.output
    assert "policy.micro_batch_tokens below 1024" in run.output
    assert run.saved() == [2]


def test_an_engine_that_ran_out_gives_up_some_of_its_share_too():
    sizes = out_of_memory.smaller(RolloutConfig(memory_share=0.85), "CUDA out of memory")
    assert sizes == {"micro_batch_tokens": 8192, "memory_share": 0.8}


def test_an_engine_whose_share_was_too_small_keeps_it():
    sizes = out_of_memory.smaller(
        RolloutConfig(memory_share=0.85), "No available memory for the cache blocks"
    )
    assert sizes == {"micro_batch_tokens": 8192}


def test_a_phase_without_forward_passes_gets_no_advice_on_their_size():
    engine = RolloutConfig()
    assert "micro_batch_tokens" in out_of_memory.advice("rollout", engine, "generate")
    assert "micro_batch_tokens" not in out_of_memory.advice("rollout", engine, "loading")
