"""However a run is interrupted, it ends as the run that was not."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest

from tests.runs import InProcess, Run, assert_same, parley, survivors, tiny_settings
from tests.tiny import tiny_model

# The rule holds the run in the step after the one that the gate file names.
GATED = """
import pathlib, time

def letters(prompt, response, **columns):
    here = pathlib.Path(__file__).parent
    metrics, gate = here / "run/metrics.jsonl", here / "gate"
    finished = metrics.read_text().count("\\n") if metrics.exists() else 0
    while gate.exists() and finished >= int(allowed := gate.read_text()):
        (here / "held").write_text(allowed)
        time.sleep(0.02)
    return sum("a" <= letter <= "z" for letter in response) / 8
"""
DIES_WHILE_SAVING = """
import os
from orchestrator.checkpoint.store import Checkpoints

def commit(self, partial, manifest, state, genuine=Checkpoints.commit):
    if manifest["step"] == 16:
        os.kill(os.getpid(), 9)
    genuine(self, partial, manifest, state)

Checkpoints.commit = commit
"""


class Gated(Run):
    def __init__(self, folder, **changes):
        super().__init__(tiny_settings(folder, **changes))
        self.folder = folder
        (folder / "rules.py").write_text(GATED)

    finish_here = InProcess.finish

    def allow(self, steps):
        (self.folder / "gate.new").write_text(str(steps))
        (self.folder / "gate.new").replace(self.folder / "gate")
        return self

    def hold(self, steps):
        """Let the run finish that many steps, and wait until it stands in the next."""
        held = self.folder / "held"
        self.allow(steps).until(lambda: held.exists() and held.read_text() == str(steps))

    def send(self, role, number):
        os.kill(pid := self.workers(role)[0]["pid"], number)
        return pid

    def keeper(self):
        """The process that holds the in-memory checkpoint."""
        for process in self.descendants():
            with suppress(OSError):
                files = Path(f"/proc/{process.pid}/fd").iterdir()
                if any("memfd:policy-0" in str(file.readlink()) for file in files):
                    return process
        return None

    def recoveries(self):
        return [event for event in self.lines("events") if event["kind"] == "recovery"]


def ppo(folder):
    """With a schedule, an adaptive penalty, shuffling, and running statistics."""
    return Gated(
        folder,
        run={"steps": 30},
        policy={"lr": 1e-3, "schedule": "cosine", "warmup_steps": 2, "decay_steps": 40},
        critic={"lr": 1e-3},
        rewards={"letters": {"normalize": True}},
        algorithm={"kl_target": 1, "kl_horizon": 16, "minibatches": 2},
        checkpoint={"every": 4, "keep": 2, "in_memory": "always"},
    )


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    """In this process, so the tests also show that Ray's workers give the same result."""
    return ppo(tmp_path_factory.mktemp("baseline")).finish_here()


def test_a_run_survives_the_death_of_any_worker(baseline, tmp_path):
    run = ppo(tmp_path).allow(1).start()
    for step, role in ((1, "reference"), (4, "rewards.letters")):
        run.hold(step)
        run.send(role, signal.SIGKILL)

    # As when a node is lost, the state in its memory goes too.
    run.hold(11)
    run.until(run.keeper).kill()
    run.send("critic", signal.SIGKILL)

    # A stopped engine keeps the next sync open, so that the kill falls into the middle of it.
    for step, role in ((21, "rollout"), (25, "policy")):
        run.hold(step)
        engine = run.send("rollout", signal.SIGSTOP)
        run.allow(step + 3).reach(step + 1)
        time.sleep(1)
        run.send(role, signal.SIGKILL)
        if role == "policy":
            os.kill(engine, signal.SIGCONT)
    run.hold(28)
    refusal = parley("train", run.config, status=2)
    assert "another run is using" in refusal.stderr
    run.allow(99).wait()

    assert_same(run, baseline)
    assert [(event["role"], event["steps_lost"]) for event in run.recoveries()] == [
        ("reference", 0),
        ("rewards.letters", 0),
        ("critic", 11 - 8),
        ("rollout", 0),
        ("policy", 0),
    ]


@pytest.mark.slow
def test_a_run_resumes_after_every_way_of_ending(baseline, tmp_path):
    run = ppo(tmp_path)
    checkpoints = run.dir / "checkpoints"

    # Ctrl-C saves at the end of the step. Evaluation, in this leg only, disturbs nothing.
    run.allow(5).start(f"data.eval={tmp_path / 'prompts.jsonl'}", "eval.every=4").hold(5)
    processes = run.descendants()
    run.interrupt()
    run.until(lambda: "Saving after this step" in run.output)
    run.allow(99).wait(130)
    assert run.saved() == [4, 6]
    assert not survivors(processes, seconds=0)

    # The driver is killed in the middle of a save.
    (tmp_path / "rules.py").write_text(GATED + DIES_WHILE_SAVING)
    run.finish("run.in_process=true", status=-signal.SIGKILL)
    (tmp_path / "rules.py").write_text(GATED)
    assert any(checkpoints.glob(".partial-000016*/policy/*"))
    assert run.saved() == [4, 8, 12], "the best one by evaluation, and the two newest"

    # The newest checkpoint is damaged, and the run goes on with another layout.
    older, newest = run.saved()[-2:]
    shard = checkpoints / f"step-{newest:06}/critic/exp_avg-00000.safetensors"
    os.truncate(shard, shard.stat().st_size // 2)
    split = "policy.workers=2", "policy.zero_stage=3", "policy.sequence_parallel=2"
    run.finish("run.steps=22", *split, "critic.workers=2")
    assert f"{shard} is damaged" in run.output
    assert f"going on after step {older}" in run.output

    run.finish_here(f"policy.model={tiny_model('llama', 'bpe', 0, 1)}", status=2)
    assert "policy.model: the run began with" in run.output

    # The finished run is extended, on one rank again.
    assert_same(run.finish_here(), baseline)
    assert "finished at step 30" in run.finish_here().output


@pytest.mark.slow
@pytest.mark.vllm(device="cpu")
def test_a_stale_lora_run_on_vllm_resumes_with_its_batch_in_flight(tmp_path):
    def stale(name):
        return Gated(
            tmp_path / name,
            run={"steps": 12},
            data={"samples_per_prompt": 4},
            policy={"lora": {"rank": 4}},
            rollout={"engine": "vllm"},
            reference={"share_policy": True},
            algorithm={"advantage": "rloo", "max_staleness": 1},
            checkpoint={"every": 2},
        )

    baseline = stale("baseline").finish("run.in_process=true")
    assert baseline.column("rollout/staleness") == [0] + [1] * 11
    assert baseline.column("rollout/logprob_gap")[0] < 1e-3

    run = stale("interrupted").finish("run.steps=5", "run.in_process=true")
    run.allow(7).start().hold(7)
    run.send("policy", signal.SIGKILL)
    run.allow(99).wait()
    assert [event["role"] for event in run.recoveries()] == ["policy"]
    assert_same(run, baseline)
