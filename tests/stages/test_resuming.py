"""Whatever ends a run, finished steps are saved, and the same command goes on from there."""

import asyncio
import functools
import itertools
import json
import os
import shutil
import signal
from types import SimpleNamespace

import pytest
from safetensors.numpy import load_file

from actors.errors import DataLost, RunError
from actors.rewards.kinds.rule import RuleRewarder
from actors.roles.critic import Critic
from actors.roles.policy import Policy
from actors.roles.reference import Reference
from actors.roles.rollout import Rollout
from actors.roles.supervised import RewardModelTrainer
from actors.rollout.transformers_engine import TransformersEngine
from actors.training.shards import PendingSave
from actors.types import held
from actors.types.trajectory import Trajectory
from orchestrator.checkpoint import in_flight
from orchestrator.checkpoint.best import Evaluation
from orchestrator.clients.rewarder import RewarderClient
from orchestrator.cluster.in_process import InProcessWorker
from orchestrator.stages import metrics
from orchestrator.stages.ppo import PPO
from tests.runs import PROMPTS, InProcess, assert_same, tiny_settings
from tests.servers import RewardServer
from tests.tiny import tiny_model

# It fails once as many steps as the file `broken` says are finished, or on a held-out row.
FRAGILE = """
import pathlib

def letters(prompt, response, **columns):
    here = pathlib.Path(__file__).parent
    metrics, broken = here / "run/metrics.jsonl", here / "broken"
    finished = metrics.read_text().count("\\n") if metrics.exists() else 0
    if broken.exists():
        after, where = broken.read_text().split()
        if finished >= int(after) and (where == "eval") == (prompt == "held out"):
            raise OSError("the grader is gone")
    return sum("a" <= letter <= "z" for letter in response) / 8
"""
STALENESS = pytest.mark.parametrize("staleness", [0, 1])


class Fragile(InProcess):
    def __init__(self, folder, staleness=0):
        settings = tiny_settings(
            folder,
            run={"steps": 6},
            data={"eval": str(folder / "held-out.txt")},
            policy={"schedule": "cosine", "decay_steps": 8},
            rewards={"letters": {"normalize": True}},
            algorithm={
                "kl_target": 1,
                "kl_horizon": 16,
                "minibatches": 2,
                "max_staleness": staleness,
            },
            eval={"every": 6},
            checkpoint={"every": 0, "in_memory": "always"},
        )
        super().__init__(settings)
        (folder / "rules.py").write_text(FRAGILE)
        (folder / "held-out.txt").write_text("held out\n")
        self.broken = folder / "broken"


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    return functools.cache(
        lambda staleness: Fragile(tmp_path_factory.mktemp("plain"), staleness).finish()
    )


def sabotage(monkeypatch, role, method, nth, failure):
    """The `nth` call of the method raises. A ConnectionError stands for its worker's death."""
    genuine, ask, calls = getattr(role, method), InProcessWorker.ask, itertools.count(1)

    def failing(*args):
        if next(calls) == nth:
            raise failure
        return genuine(*args)

    async def mortal(worker, *args, **options):
        try:
            return await ask(worker, *args, **options)
        except ConnectionError:
            raise worker.lose("died") from None

    monkeypatch.setattr(role, method, failing)
    monkeypatch.setattr(InProcessWorker, "ask", mortal)


@STALENESS
def test_a_run_that_pauses_equals_one_that_does_not(baseline, tmp_path, staleness):
    run = Fragile(tmp_path, staleness).finish("run.steps=3").finish()
    assert run.column("rollout/staleness") == [0] + [staleness] * 5
    assert_same(run, baseline(staleness))


@STALENESS
def test_a_failing_rewarder_loses_no_finished_step(baseline, tmp_path, staleness):
    run = Fragile(tmp_path, staleness)
    run.broken.write_text("3 train")
    assert "the grader is gone" in run.finish(status=1).output
    assert run.saved() == run.column("step")[-1:]
    assert 3 <= run.saved()[0] <= 3 + staleness, "the batch ahead may be scored already"
    run.broken.unlink()
    assert_same(run.finish(), baseline(staleness))


def test_a_failing_evaluation_saves_its_step_and_is_made_up_for(baseline, tmp_path):
    run = Fragile(tmp_path)
    run.broken.write_text("1 eval")
    assert run.finish(status=1).saved() == [6]
    run.broken.unlink()
    assert_same(run.finish(), baseline(0))
    assert run.lines("evals") == baseline(0).lines("evals")
    manifest = json.loads((run.dir / "checkpoints/step-000006/manifest.json").read_text())
    assert manifest["best"]["step"] == 6


def test_a_rewarder_that_drops_everything_for_good_fails_the_run(tmp_path):
    run = Fragile(tmp_path)
    run.broken.write_text("2 train")
    run.finish("rewards.letters.on_error=drop", status=1)
    assert "rewards.letters: 12 samples in a row were dropped" in run.output
    assert "the grader is gone" in run.output
    assert run.saved() == [4]
    assert not (run.dir / "policy").exists()


def test_an_unforeseen_error_keeps_its_traceback_and_loses_no_finished_step(tmp_path, monkeypatch):
    run = Fragile(tmp_path)
    sabotage(monkeypatch, Reference, "logprobs", 4, ZeroDivisionError())
    with pytest.raises(ZeroDivisionError):
        run.finish()
    assert run.saved() == run.column("step")[-1:] == [2]


def test_a_failure_in_the_middle_of_an_update_saves_the_step_before_from_memory(
    baseline, tmp_path, monkeypatch
):
    expected = baseline(0)
    sabotage(monkeypatch, Policy, "update", 6, RunError("policy: the gradient is not finite"))
    run = Fragile(tmp_path).finish(status=1)
    assert run.saved() == [2]
    assert_same(run.finish(), expected)


def test_weights_that_hold_half_a_step_are_not_saved_as_a_whole_one(tmp_path, monkeypatch):
    sabotage(monkeypatch, Policy, "update", 6, RunError("policy: the gradient is not finite"))
    monkeypatch.setattr("orchestrator.run.backups._OF_AVAILABLE", 1e-9)
    run = Fragile(tmp_path).finish("checkpoint.in_memory=auto", status=1)
    assert "In-memory checkpoints are off: 127.0.0.1 can spare 0.0 GiB" in run.output
    assert "could not be saved: step 3 had begun to change the weights" in run.output
    assert run.saved() == []


@STALENESS
@pytest.mark.parametrize(
    ("role", "call"),
    [
        ("policy", (Policy, "update", 8)),
        ("critic", (Critic, "values", 4)),
        ("rollout", (Rollout, "generate", 5)),
        ("reference", (Reference, "logprobs", 4)),
        ("rewards.letters", (RuleRewarder, "score", 4)),
    ],
)
def test_the_loss_of_any_worker_changes_nothing(
    baseline, tmp_path, monkeypatch, staleness, role, call
):
    expected = baseline(staleness)
    sabotage(monkeypatch, *call, ConnectionError())
    run = Fragile(tmp_path, staleness).finish("checkpoint.every=2")
    assert [event["steps_lost"] for event in run.lines("events")] == [0]
    assert {(event["kind"], event["role"]) for event in run.lines("events")} == {("recovery", role)}
    if staleness and role == "rollout":  # Its replacement may get newer weights than it had.
        assert [each[:2] for each in run.responses()] == [each[:2] for each in expected.responses()]
    else:
        assert_same(run, expected)


@pytest.mark.parametrize(
    ("call", "outcome"),
    [
        ((Reference, "logprobs", 2), "sampling anew"),
        ((Critic, "values", 4), "sampling anew"),
        ((Policy, "update", 8), "back to step 3, with 0 finished steps to redo"),
    ],
    ids=["in the first step", "before any update", "between two updates"],
)
def test_samples_that_are_lost_with_their_node_are_made_anew(
    baseline, tmp_path, monkeypatch, call, outcome
):
    expected = baseline(0)
    sabotage(monkeypatch, *call, DataLost())
    run = Fragile(tmp_path).finish()
    assert [event["message"] for event in run.lines("events")] == [f"{DataLost()}; {outcome}"]
    assert_same(run, expected)
    assert run.lines("evals") == expected.lines("evals")


def test_samples_in_flight_that_are_lost_hold_up_neither_a_checkpoint_nor_the_run(
    baseline, tmp_path, monkeypatch
):
    expected, genuine = baseline(1), held._get

    def get(*recipe):
        value = genuine(*recipe)
        if isinstance(value, Trajectory) and value.key.step == 3 and value.versions.max() == 1:
            raise DataLost
        return value

    monkeypatch.setattr(held, "_get", get)
    run = Fragile(tmp_path, 1).finish("checkpoint.every=2", "checkpoint.keep=3")
    assert run.column("rollout/staleness") == [0, 1, 0, 1, 1, 1]
    assert [each[:2] for each in run.responses()] == [each[:2] for each in expected.responses()]
    assert [path.parent.name for path in sorted(run.dir.glob("checkpoints/*/in_flight"))] == [
        "step-000004",
        "step-000006",
    ]


def test_samples_in_flight_are_saved_as_arrays_in_several_files(baseline, tmp_path, monkeypatch):
    expected = baseline(1)
    monkeypatch.setattr("orchestrator.clients.chunks.CHUNK_TOKENS", 1)
    run = Fragile(tmp_path, 1).finish("run.steps=3")
    files = sorted(run.dir.glob("checkpoints/step-000003/in_flight/*.safetensors"))
    texts = [load_file(file)["response"].tobytes().decode(errors="replace") for file in files]
    assert texts == [response for step, _, response in expected.responses() if step == 4]
    whole = files[1].read_bytes()
    files[1].write_bytes(whole[:-1] + b"?")
    assert f"{files[1].name} is damaged" in run.finish(status=2).output.replace("\n", "")
    files[1].write_bytes(whole)
    assert_same(run.finish(), expected)


def test_a_death_after_the_updates_costs_only_the_step_under_way(baseline, tmp_path, monkeypatch):
    """By then both trainers have written that step's state, but not over the one before."""
    expected = baseline(0)
    sabotage(monkeypatch, metrics, "tally", 4, ConnectionError())
    monkeypatch.delattr(os, "memfd_create", raising=False)  # As in conda's Python.
    run = Fragile(tmp_path).finish()
    assert [(event["step"], event["steps_lost"]) for event in run.lines("events")] == [(3, 0)]
    assert_same(run, expected)


@pytest.mark.parametrize(("in_memory", "back_to"), [("always", 2), ("auto", 1)])
def test_a_death_as_a_checkpoint_begins_saves_no_step_twice(
    tmp_path, monkeypatch, in_memory, back_to
):
    monkeypatch.setattr("orchestrator.run.backups._NEGLIGIBLE", 0)
    monkeypatch.setattr("orchestrator.run.backups._OF_TIME", 1e-9)
    sabotage(monkeypatch, Critic, "save", 2, ConnectionError())
    run = Fragile(tmp_path)
    run.finish(f"checkpoint.in_memory={in_memory}", "checkpoint.every=1", "run.steps=2")
    assert [event["step"] for event in run.lines("events")] == [back_to]
    assert run.saved() == [1, 2]


def test_a_full_disk_under_the_samples_in_flight_costs_no_worker(tmp_path, monkeypatch):
    def no_room(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(in_flight, "storage", SimpleNamespace(write=no_room))
    run = Fragile(tmp_path, staleness=1).finish("run.steps=1", status=1)
    assert "step 1 was not saved: the samples in flight could not be written" in run.output


def test_reward_training_measures_its_offset_only_for_a_checkpoint(tmp_path, monkeypatch):
    genuine, updates = RewardModelTrainer.predict, []
    monkeypatch.setattr(
        RewardModelTrainer, "predict", lambda own, x: updates.append(own.updates) or genuine(own, x)
    )
    (rows := tmp_path / "rows.jsonl").write_text('{"prompt": "a", "chosen": "b", "rejected": "c"}')
    settings = {
        "run": {"dir": str(tmp_path / "run"), "steps": 3},
        "data": {"train": str(rows), "batch_size": 1},
        "model": tiny_model(),
    }
    InProcess(settings, "rm").finish("checkpoint.in_memory=always")
    assert updates == [3]


def test_a_checkpoint_that_a_death_cuts_short_is_made_up_for(tmp_path, monkeypatch):
    run, genuine = Fragile(tmp_path), Critic.saved
    monkeypatch.setattr(Critic, "saved", lambda own: genuine(own) if run.lines("events") else None)
    sabotage(monkeypatch, Critic, "values", 3, ConnectionError())
    run.finish("checkpoint.every=2", "run.steps=3")
    assert "the last checkpoint was not finished" in run.output
    assert run.saved() == [2, 3]


def test_auto_spaces_out_in_memory_checkpoints_that_take_long(tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.run.backups._NEGLIGIBLE", 0)
    monkeypatch.setattr("orchestrator.run.backups._OF_TIME", 1e-9)
    sabotage(monkeypatch, Critic, "values", 4, ConnectionError())
    run = Fragile(tmp_path).finish("checkpoint.in_memory=auto", "run.steps=4")
    assert [(event["step"], event["steps_lost"]) for event in run.lines("events")] == [(1, 2)]


def test_damage_that_only_a_rank_finds_leads_to_the_checkpoint_before(baseline, tmp_path):
    def rot(step):
        with (path := run.dir / f"checkpoints/step-{step:06}/critic/{file}").open("r+b") as stream:
            stream.seek(path.stat().st_size // 2)
            stream.write(b"rot!")

    run, file = Fragile(tmp_path), "exp_avg-00000.safetensors"
    rot(run.finish("run.steps=3", "checkpoint.every=1").saved()[-1])
    assert_same(run.finish(), baseline(0))
    assert f"step-000003/critic/{file} is damaged" in run.output
    assert "going on after step 2" in run.output

    for step in (saved := run.saved()):
        rot(step)
    assert "there is no earlier checkpoint" in run.finish("run.steps=7", status=2).output
    assert run.saved() == saved


def test_a_background_save_that_fails_is_reported_and_not_counted(tmp_path, monkeypatch):
    sabotage(monkeypatch, PendingSave, "write", 2, OSError("No space left on device"))
    run = Fragile(tmp_path).finish("run.steps=2", status=1)
    assert "the checkpoint of step 2 was not saved: critic" in run.output
    assert "Step 2 is saved" in run.output, "by a second attempt"
    assert "going on after step 2" in run.finish("run.steps=2").output


@STALENESS
def test_another_number_of_prompts_goes_on_from_the_next_row(tmp_path, staleness):
    run = Fragile(tmp_path, staleness)
    run.finish("data.shuffle=false", "data.prompts_per_step=2", "run.steps=1")
    run.finish("data.shuffle=false", "data.prompts_per_step=3", "run.steps=4")
    assert [prompt for _, prompt, _ in run.responses()] == (PROMPTS * 2)[: 11 - staleness]


def test_another_batch_size_of_sft_goes_on_from_the_next_row(tmp_path):
    def losses(name, *legs):
        rows = "".join(json.dumps({"prompt": p, "response": p}) + "\n" for p in PROMPTS)
        (tmp_path / "rows.jsonl").write_text(rows)
        data = {"train": str(tmp_path / "rows.jsonl"), "shuffle": False}
        settings = {
            "run": {"dir": str(tmp_path / name)},
            "data": data,
            "model": tiny_model(),
            "lr": 0,
        }
        run = InProcess(settings, "sft")
        for steps, size in legs:
            run.finish(f"run.steps={steps}", f"data.batch_size={size}")
        return run.column("loss")

    assert losses("changed", (1, 3), (2, 1))[1] == pytest.approx(losses("singly", (4, 1))[3])


def test_other_sampling_settings_start_the_choice_of_the_best_anew(tmp_path):
    run = Fragile(tmp_path).finish("run.steps=1")
    assert "chosen anew" not in run.finish("run.steps=2", "policy.lr=1e-4").output
    best = json.loads((run.dir / "checkpoints/step-000002/manifest.json").read_text())["best"]
    run.finish("run.steps=3", "rollout.temperature=0.5", "checkpoint.keep=1")
    assert "chosen anew" in run.output
    assert run.saved() == [best["step"], 3]


def test_a_finished_run_without_its_checkpoints_is_not_overwritten(tmp_path):
    run = Fragile(tmp_path).finish("run.steps=1")
    shutil.rmtree(run.dir / "checkpoints")
    kept = [*run.dir.glob("*.jsonl"), run.dir / "config.yaml", *run.dir.glob("policy/*")]
    before = [path.read_bytes() for path in kept]
    for uri in ("null", tmp_path / "store"):
        refusal = run.finish(f"checkpoint.uri={uri}", status=2).output
        assert "holds a finished run, but no checkpoint" in " ".join(refusal.split())
    assert [path.read_bytes() for path in kept] == before


def test_a_run_keeps_its_history_if_only_its_checkpoints_are_copied_to_a_store(tmp_path):
    run = Fragile(tmp_path).finish("run.steps=1")
    shutil.copytree(run.dir / "checkpoints", tmp_path / "store/checkpoints")
    assert run.finish("run.steps=2", f"checkpoint.uri={tmp_path}/store").column("step") == [1, 2]


def test_a_stop_saves_what_a_rollback_would_have_redone(tmp_path, monkeypatch):
    genuine = Policy.update

    def update(policy, *args):
        if policy.updates == 6:
            os.kill(os.getpid(), signal.SIGTERM)
        return genuine(policy, *args)

    monkeypatch.setattr(Policy, "update", update)
    sabotage(monkeypatch, Rollout, "generate", 6, ConnectionError())  # It is sampling step 5.
    run = Fragile(tmp_path, staleness=1).finish(status=128 + signal.SIGTERM)
    assert run.saved() == [4]
    assert "Stopped after step 4" in run.output


def test_a_best_step_that_was_not_saved_does_not_displace_the_one_before(tmp_path, monkeypatch):
    scores = iter([0, 1, 2, 0])

    async def evaluate(stage, step):
        return Evaluation({}, next(scores), "basis")

    monkeypatch.setattr(PPO, "evaluate", evaluate)
    sabotage(monkeypatch, PendingSave, "write", 3, OSError("No space left on device"))
    run = Fragile(tmp_path).finish("eval.every=1", "checkpoint.keep=1", "run.steps=3", status=1)
    assert sorted(each.name for each in run.dir.glob("checkpoints/*")) == [
        "step-000001",
        "step-000003",
    ]
    manifest = json.loads((run.dir / "checkpoints/step-000003/manifest.json").read_text())
    assert manifest["best"]["step"] == 1


def test_an_engine_that_spins_and_ends_nothing_times_out(tmp_path, monkeypatch):
    monkeypatch.setattr(TransformersEngine, "step", lambda engine: [])
    monkeypatch.setattr("actors.roles.rollout.LONGEST_CALL", 0.01)
    run = Fragile(tmp_path).finish("rollout.timeout=0.1", status=1)
    assert "the engine ended no response in 0.1 s" in run.output


def test_a_stand_in_score_does_not_hide_that_a_rewarder_fails_on_everything(tmp_path):
    run = Fragile(tmp_path)
    run.broken.write_text("1 train")
    run.finish("rewards.letters.on_error=0", "run.steps=2")
    assert "rewards.letters could score no sample of step 2: OSError" in run.output


def test_a_wait_for_a_server_is_shown_and_does_not_hold_up_a_stop(tmp_path, monkeypatch):
    genuine = RewarderClient._call

    async def call(client, replica, items):
        if any(each.key.step == 3 for each in items):
            os.kill(os.getpid(), signal.SIGTERM)
            replica = SimpleNamespace(call=lambda method, concurrent: asyncio.sleep(3600))
        return await genuine(client, replica, items)

    monkeypatch.setattr(RewarderClient, "_call", call)
    monkeypatch.setattr("orchestrator.clients.silence.SLOW_CALL", 0.1)
    monkeypatch.setattr("orchestrator.run.signals.GRACE", 3)
    with RewardServer() as server:
        rewards = {"letters": None, "remote": {"kind": "http", "url": f"{server.url}/score"}}
        run = InProcess(tiny_settings(tmp_path, rewards=rewards)).finish(
            status=128 + signal.SIGTERM
        )
    assert "rewards.remote has waited" in run.output
    assert run.saved() == run.column("step")[-1:] == [2]
