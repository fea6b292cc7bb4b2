"""Real jobs on a real cluster. Workers are slow to start, so each job shows several things."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest
import yaml

from parley import Client, InputError, ParleyError
from tests.jobs.cluster import BIN, WORKERS, Cluster, await_deletions
from tests.jobs.gated import STEPS, GatedRun
from tests.runs import InProcess, Run, largest_difference, parley, tiny_settings
from tests.servers import RewardServer
from tests.tiny import tiny_model

ROUNDING = 1e-5
"""Ranks add up their gradients in another order. A single step moves a weight by up to 3e-3."""


@pytest.fixture(scope="module")
def machines():
    # Ray's sockets go here, and their paths have to be short.
    home = Path(tempfile.mkdtemp(prefix="jobs-", dir="/tmp"))
    cluster = Cluster(home)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", cluster.token)
        try:
            yield cluster
        finally:
            cluster.kill(*cluster.nodes)
            shutil.rmtree(home, ignore_errors=True)


@pytest.fixture
def cluster(machines, monkeypatch):
    machines.mend()
    monkeypatch.setenv("RAY_API_SERVER_ADDRESS", machines.address)
    before = machines.jobs().keys()
    yield machines
    await_deletions()
    for job in machines.jobs().keys() - before if machines.nodes else ():
        Client(machines.address).stop(job, now=True)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """The run that the others must equal."""
    return InProcess.finish(GatedRun(tmp_path_factory.mktemp("plain"), None))


@pytest.fixture
def server():
    with RewardServer() as server:
        yield server


def assert_same(run, other):
    assert run.column("step") == list(range(1, STEPS + 1))
    assert run.responses() == other.responses()
    difference = largest_difference(run.weights(), other.weights())
    print(f"largest weight difference: {difference:.2g}")
    assert difference < ROUNDING


def sizes(status):
    return {name: role.workers for name, role in status.roles.items()}


@pytest.mark.slow
def test_scaling_changes_no_sample_and_a_refused_request_changes_nothing(
    cluster, undisturbed, tmp_path
):
    run = GatedRun(tmp_path, Client(cluster.address))
    run.hold("step-1", "step-2")
    run.submit()
    run.arrive("step-1")
    assert run.client.status(run.job).step == 0

    [grown] = run.queue(
        lambda: parley("scale", run.job, "rollout=2", "rewards.letters=3", "policy=2")
    )
    run.release("step-1")
    assert "step 1 of 4" in grown.result().stdout
    run.arrive("step-2")
    assert [len(run.nodes(role)) for role in ("rollout", "rewards.letters", "policy")] == [2, 3, 2]

    too_many, unknown, shrunk = run.scale({"policy": 4}, {"critic": 2}, {"rollout": 1})
    run.release("step-2")
    with pytest.raises(InputError, match=r"not scaled: the cluster has no room.*Available"):
        too_many.result()
    with pytest.raises(InputError, match="no role 'critic'"):
        unknown.result()
    assert sizes(shrunk.result()) == {"rollout": 1, "rewards.letters": 3, "policy": 2}

    run.succeed()
    assert_same(run, undisturbed)
    events = [(event["step"], event["kind"]) for event in run.lines("events")]
    assert events == [(1, "resize")] * 3 + [(2, "resize")]
    await_deletions()
    # A starved Ray may bring a deleted job back, but only as a failed one.
    assert {job["status"] for name, job in cluster.jobs().items() if "relay" in name} <= {"FAILED"}
    with pytest.raises(InputError, match="only a running job"):
        run.client.scale(run.job, {"rollout": 2})


def test_ranks_on_two_nodes_take_a_change_stop_resume_and_outlive_a_node(
    cluster, undisturbed, server, tmp_path
):
    # The warm-up halves this rate in step 1. It equals the undisturbed run only if `set` does so
    # for all later steps.
    run = GatedRun(tmp_path, Client(cluster.address), workers=2, lr=6e-3, warmup_steps=2)
    server.reward = run.letters
    run.hold("step-1", "step-2", "step-3")
    run.job = parley("submit", run.config, "--no-wait").stdout.strip()
    (tmp_path / "rules.py").rename(tmp_path / "away")  # The job has its own copy.
    run.arrive("step-1")
    assert len(set(run.nodes("policy"))) == 2
    trainers = run.workers("policy")

    (tmp_path / "broken.py").write_text("def rule(prompt, response): return 1 / 0")
    broken = parley(
        "set", run.job, "rewards.letters.function=broken.py:rule", cwd=tmp_path, status=2
    )
    assert "ZeroDivisionError" in broken.stderr
    swap = f"rewards.letters={{kind: http, url: '{server.url}/score', request_timeout: 900}}"
    [swapped] = run.queue(
        lambda: parley("set", run.job, swap, "policy.lr=3e-3"), until_logged="After this step"
    )
    run.release("step-1")
    assert "From step 2 on:\n" in swapped.result().stdout
    run.arrive("step-2")
    assert run.workers("policy") == trainers
    kept = yaml.safe_load((run.dir / "config.yaml").read_text())["data"]["train"]
    assert (run.dir / kept).read_text() == (tmp_path / "prompts.jsonl").read_text()

    status = json.loads(parley("status", run.job, "--json").stdout)
    assert (status["state"], status["step"], status["steps"]) == ("running", 1, STEPS)
    assert status["reward"] == pytest.approx(run.column("reward/mean")[0])
    assert status["roles"]["policy"]["workers"] == 2
    assert 0 < status["roles"]["policy"]["time_share"] <= 1
    assert status["seconds_left"] == pytest.approx(3 * run.column("time/step")[0])
    assert "step 1/4" in parley("logs", run.job).stdout

    [stopped] = run.queue(lambda: parley("stop", run.job))
    run.release("step-2")
    assert "stopped after step 2" in stopped.result().stdout
    [listed] = (row.split() for row in parley("jobs").stdout.splitlines() if run.job in row)
    assert (listed[1], listed[-1]) == ("stopped", str(run.dir))

    (tmp_path / "away").rename(tmp_path / "rules.py")
    run.submit()
    run.arrive("step-3")
    server.requests.clear()
    victim = next(node for node in run.nodes("policy") if node in WORKERS)
    cluster.kill(victim)
    run.hold("step-4")
    run.release("step-3")
    run.arrive("step-4")
    assert len(set(run.nodes("policy"))) == 2
    assert victim not in run.nodes(None)
    run.release("step-4")

    run.succeed()
    assert "going on after step 2" in parley("logs", run.job, "--follow").stdout
    assert sum(len(each.body["samples"]) for each in server.requests) >= 8  # All of step 4.
    assert [e["step"] for e in run.lines("events") if e["kind"] == "change"] == [1]
    assert_same(run, undisturbed)


@pytest.mark.slow
def test_a_kill_during_a_resize_and_the_loss_of_the_head_lose_nothing(
    cluster, undisturbed, tmp_path
):
    run = GatedRun(tmp_path, Client(cluster.address))
    run.hold("step-1", "step-2")
    run.submit()
    run.arrive("step-1")

    [resized] = run.scale({"policy": 2, "rewards.letters": 2})
    run.hold("loading")
    run.release("step-1")
    run.arrive("loading")  # The new rewarder is half way up.
    psutil.Process(run.workers("policy")[0]["pid"]).kill()
    run.release("loading")
    assert resized.result().step == 1
    run.arrive("step-2")

    await_deletions()
    cluster.kill(*cluster.nodes)
    with pytest.raises(ParleyError, match="cannot reach"):
        run.client.status(run.job)
    cluster.mend()
    run.client = Client(cluster.address)
    (tmp_path / "held-step-2").unlink()
    run.submit()
    run.arrive("step-2")
    assert [len(run.nodes(role)) for role in ("policy", "rewards.letters")] == [2, 2]
    run.release("step-2")

    run.succeed()
    assert "going on after step 1" in run.client.logs(run.job)
    assert_same(run, undisturbed)


@pytest.mark.slow
def test_a_job_from_rays_own_command_runs_beside_another(cluster, undisturbed, tmp_path):
    held = GatedRun(tmp_path / "held", Client(cluster.address))
    held.hold("step-1")
    held.submit()
    held.arrive("step-1")

    run = GatedRun(tmp_path / "plain", Client(cluster.address), cpus=None)
    run.job = "plain"
    command = [BIN / "ray", "job", "submit", "--address", cluster.address, "--no-wait"]
    command += ["--submission-id", run.job, "--", "parley", "train", run.config]
    subprocess.run(command, env=cluster.environment, check=True)
    run.succeed()
    held.release("step-1")
    held.succeed()
    assert_same(run, undisturbed)
    assert_same(held, undisturbed)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "row"),
    [
        ("sft", {"prompt": "a", "response": "b"}),
        ("rm", {"prompt": "a", "chosen": "b", "rejected": "c"}),
    ],
)
def test_submit_follows_a_supervised_job_whose_paths_are_relative(cluster, tmp_path, stage, row):
    folder = tmp_path / "it's $HOME; here"
    shutil.copytree(tiny_model(), folder / "base")
    (folder / "rows.jsonl").write_text(f"{json.dumps(row)}\n" * 4)
    (folder / "my.yaml").write_text("{model: base, data: {train: rows.jsonl, batch_size: 2}}")
    done = parley("submit", "my.yaml", "run.dir=out", "run.steps=2", "--stage", stage, cwd=folder)
    assert f"run.dir is {folder / 'out'}" in done.stderr
    assert "warning" not in done.stderr
    assert "no node of the cluster has a GPU now" in done.stdout
    assert "step 2/2" in done.stdout
    assert (folder / "out" / "model" / "model.safetensors").is_file()

    (folder / "rows.jsonl").unlink()
    again = InProcess({"run": {"dir": str(folder / "out")}}, stage)
    again.config = again.dir / "config.yaml"
    assert again.finish("run.steps=3").column("step") == [1, 2, 3]


def test_a_secret_stays_with_the_client_and_the_job_says_that_it_lacks_it(
    cluster, tmp_path, monkeypatch
):
    monkeypatch.setenv("JUDGE_KEY", secret := "sk-not-for-the-cluster")
    judge = {"kind": "judge", "base_url": cluster.address, "model": "m", "api_key_env": "JUDGE_KEY"}
    run = Run(tiny_settings(tmp_path, rewards={"judge": judge}))
    done = parley("submit", run.config, status=2)
    assert "The nodes need JUDGE_KEY" in done.stderr
    assert "JUDGE_KEY is not set" in done.stdout
    everything = json.dumps(cluster.jobs()) + done.stdout + done.stderr
    assert secret not in everything
    assert cluster.token not in everything


def test_a_job_that_is_not_listening_is_stopped_by_ray(cluster):
    client = Client(cluster.address)
    client._api.submit("asleep", ["sleep", "600"])
    assert client.stop("asleep").state == "stopped"


def test_the_token_is_found_as_ray_finds_it_and_a_bad_one_is_named(cluster, tmp_path, monkeypatch):
    def complaint():
        [line] = parley("status", "nobody", status=2).stderr.splitlines()
        return line

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_AUTH_TOKEN", "a-wrong-one")
    assert "refused the token in RAY_AUTH_TOKEN" in (line := complaint())
    assert "a-wrong-one" not in line
    monkeypatch.delenv("RAY_AUTH_TOKEN")
    assert "needs a token" in complaint()
    (tmp_path / ".ray").mkdir()
    (tmp_path / ".ray" / "auth_token").write_text(cluster.token + "\n")
    assert "has no job 'nobody'" in complaint()
