"""Against MLflow's own store, in SQLite."""

import os
import socket
from contextlib import contextmanager

import pytest

from actors.errors import InputError, RunError
from orchestrator.config.schema import JobConfig, RunConfig
from orchestrator.telemetry.folder import RunFolder
from orchestrator.telemetry.journal import Journal
from tests.runs import InProcess, tiny_settings

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
mlflow = pytest.importorskip("mlflow")


@pytest.fixture(scope="module")
def uri(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


@pytest.fixture
def store(uri, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", tmp_path.name)
    return Store(tmp_path.name)


class Store:
    def __init__(self, experiment):
        self.client, self.experiment = mlflow.MlflowClient(), experiment

    def runs(self):
        """The newest first."""
        found = self.client.get_experiment_by_name(self.experiment)
        return self.client.search_runs([found.experiment_id])

    def history(self, key):
        metrics = self.client.get_metric_history(self.runs()[0].info.run_id, key)
        return sorted((each.step, each.value) for each in metrics)


@contextmanager
def journal_from(step):
    config = JobConfig(run=RunConfig(dir="run", loggers=["mlflow"]))
    with RunFolder.open("run") as folder, (journal := Journal(folder, config)).opened():
        journal.rewind(step)
        yield journal


def take(journal, steps, kl):
    for step in steps:
        journal.stepped(step, {"time/step": 1, "kl": kl, "broken": float("nan")}, [])


def test_an_extended_run_is_one_run_with_the_folders_history_and_no_secret(
    store, tmp_path, monkeypatch
):
    monkeypatch.setenv("SYSTEM", "sk-only-in-the-environment")
    data = {"eval": f"{tmp_path}/prompts.jsonl", "system": "${oc.env:SYSTEM}"}
    run = InProcess(tiny_settings(tmp_path, run={"loggers": ["mlflow"]}, data=data))
    run.finish("run.steps=1").finish()

    (only,) = store.runs()
    assert (only.info.status, only.info.run_name) == ("FINISHED", "run")
    assert store.history("reward/mean") == list(enumerate(run.column("reward/mean"), 1))
    assert store.history("eval/reward") == [
        (e["step"], e["eval/reward"]) for e in run.lines("evals")
    ]
    assert (only.data.params["run.steps"], only.data.tags["changed.run.steps"]) == ("1", "3")
    assert only.data.params["data.system"] == "${oc.env:SYSTEM}"


def test_steps_that_a_rollback_or_a_kill_undid_never_enter_the_history(store):
    with pytest.raises(RunError), journal_from(None) as journal:  # noqa: PT012
        take(journal, [1, 2], kl=1)
        journal.saved(1)
        assert (store.history("kl"), store.history("live/kl")) == ([(1, 1)], [(1, 1), (2, 1)])
        journal.rewind(1)
        take(journal, [2, 3], kl=2)
        raise RunError("step 2 has a checkpoint, of which the logger has not heard")
    assert store.runs()[0].info.status == "FAILED"

    with journal_from(2) as journal:
        assert store.runs()[0].info.status == "RUNNING"
        take(journal, [3], kl=3)
        journal.saved(3)
    assert store.history("kl") == [(1, 1), (2, 2), (3, 3)]
    assert [run.info.status for run in store.runs()] == ["KILLED"]


@pytest.mark.parametrize("lost", ["checkpoint", "run in mlflow"])
def test_a_run_that_cannot_be_continued_is_replaced_by_one_with_the_whole_history(store, lost):
    with journal_from(None) as journal:
        take(journal, [1, 2], kl=1)
        journal.saved(2 if lost == "checkpoint" else 1)
    first = store.runs()[0].info.run_id
    if lost == "run in mlflow":
        store.client.delete_run(first)
    with journal_from(1) as journal:
        take(journal, [2], kl=2)
        journal.saved(2)
    assert store.history("kl") == [(1, 1), (2, 2)]
    successor = store.runs()[0].info.run_id if lost == "checkpoint" else None
    assert store.client.get_run(first).data.tags.get("parley.replaced_by") == successor


def test_any_value_of_a_column_gets_a_metric_of_its_own(store):
    keys = [
        "eval/pass@4",
        *(f"eval/by/{v}/reward" for v in ("C++", "C#", "", "..", "数", "x" * 300)),
    ]
    with journal_from(None) as journal:
        journal.evaluated(1, {key: number for number, key in enumerate(keys)}, [])
        journal.saved(1)
    metrics = store.runs()[0].data.metrics
    assert (sorted(metrics.values()), metrics["eval/pass_at_4"]) == (list(range(len(keys))), 0)


def test_a_server_that_is_down_is_refused_at_the_start_without_its_password(store, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@{address}")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        with pytest.raises(InputError, match=address) as refusal, journal_from(None):
            pass
    assert "hunter2" not in str(refusal.value)
