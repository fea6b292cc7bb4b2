import os
import socket
import subprocess
import sys

import pytest

from actors.errors import InputError
from orchestrator.cluster.connect import connect
from orchestrator.config.schema import JobConfig, RunConfig
from orchestrator.telemetry.folder import RunFolder
from orchestrator.telemetry.journal import Journal
from orchestrator.telemetry.loggers import Loggers
from orchestrator.telemetry.loggers.prometheus import series
from orchestrator.telemetry.report import write_report


def read_tensorboard(folder):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    read = events.EventAccumulator(str(folder / "tensorboard")).Reload()
    return {tag: [(e.step, e.value) for e in read.Scalars(tag)] for tag in read.Tags()["scalars"]}


def test_tensorboard_shows_numbers_while_the_run_goes_on(tmp_path):
    pytest.importorskip("tensorboard")
    loggers = Loggers(["tensorboard"], RunFolder(tmp_path, ""), {}, print)
    loggers.log(1, {"kl": 0.5})
    loggers.log(1, {"eval/reward": 2})
    assert read_tensorboard(tmp_path) == {"kl": [(1, 0.5)], "eval/reward": [(1, 2)]}
    loggers.close()


@pytest.mark.parametrize("restart", [True, False], ids=["resume", "recovery"])
def test_tensorboard_hides_the_steps_that_a_checkpoint_undid(tmp_path, restart):
    pytest.importorskip("tensorboard")
    loggers = Loggers(["tensorboard"], RunFolder(tmp_path, ""), {}, print)
    for step in (1, 2):
        loggers.log(step, {"kl": 1})
    if restart:
        loggers.close()
        loggers = Loggers(["tensorboard"], RunFolder(tmp_path, ""), {}, print)
    loggers.rewind(1)
    loggers.log(2, {"kl": 5})
    loggers.close()
    assert read_tensorboard(tmp_path) == {"kl": [(1, 1), (2, 5)]}


def test_a_run_gives_its_loggers_only_finite_numbers_and_tells_them_of_a_rollback(tmp_path):
    pytest.importorskip("tensorboard")
    config = JobConfig(run=RunConfig(dir=str(tmp_path), loggers=["tensorboard"]))
    with RunFolder.open(config.run.dir) as folder, (journal := Journal(folder, config)).opened():
        for step in (1, 2, 3):
            journal.stepped(step, {"time/step": 1, "broken": float("nan")}, [])
        journal.rewind(1)
        journal.stepped(2, {"time/step": 5}, [])
    assert read_tensorboard(tmp_path) == {"time/step": [(1, 1), (2, 5)]}


def test_a_logger_that_fails_warns_once_and_does_not_stop_the_run(tmp_path, capsys):
    pytest.importorskip("tensorboard")
    (tmp_path / "tensorboard").write_text("a file where its folder should be")
    config = JobConfig(run=RunConfig(dir=str(tmp_path), loggers=["tensorboard"]))
    with RunFolder.open(config.run.dir) as folder, (journal := Journal(folder, config)).opened():
        journal.stepped(1, {"time/step": 1}, [])
        journal.stepped(2, {"time/step": 1}, [])
    assert capsys.readouterr().out.count("tensorboard logger failed") == 1
    assert "tensorboard logger failed" in write_report([tmp_path]).read_text()


def test_a_resumed_run_continues_the_same_wandb_run_and_hides_the_command_line(tmp_path):
    pytest.importorskip("wandb")
    script = """
import pathlib, sys
from orchestrator.telemetry.folder import RunFolder
from orchestrator.telemetry.loggers import Loggers
folder = RunFolder(pathlib.Path(sys.argv[1]), "")
for step in (1, 2):
    loggers = Loggers(["wandb"], folder, {"model": "tiny-one"}, print)
    loggers.log(step, {"kl": step + 0.625})
    loggers.close()
"""
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    folder = tmp_path / "run"
    command = [sys.executable, "-c", script, folder, "url=secret-token"]
    subprocess.run(command, env=os.environ | offline, check=True)

    records = list(folder.glob("wandb/offline-run-*/*.wandb"))
    assert len({record.name for record in records}) == 1
    written = b"".join(record.read_bytes() for record in records)
    assert all(text in written for text in (b"1.625", b"2.625", b"tiny-one"))
    assert not any(b"secret-token" in f.read_bytes() for f in folder.rglob("*") if f.is_file())


@pytest.mark.parametrize(
    ("key", "name", "labels"),
    [
        ("reward/mean", "reward_mean", {}),
        ("reward/meaning", "rewarder_score", {"rewarder": "meaning"}),
        ("reward/my-rule/logs/a/b\n", "rewarder_log", {"rewarder": "my-rule", "key": "a/b\n"}),
        ("bridge/noncanonical", "bridge_noncanonical", {}),
        ("speed/rewards.rm/mfu", "role_mfu", {"role": "rewards.rm"}),
        ("teacher_kl", "teacher_kl", {}),
        ("teacher/big/kl", "per_teacher_kl", {"teacher": "big"}),
        ("eval/by/C++/pass@4", "eval", {"figure": "by/C++/pass@4"}),
    ],
)
def test_the_names_that_users_choose_are_labels_for_prometheus(key, name, labels):
    assert series(key) == (f"parley_{name}", labels)


def test_a_metrics_port_that_is_taken_is_refused_before_ray_starts(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cluster = connect(None, metrics_port=taken.getsockname()[1])
        with pytest.raises(InputError, match=r"run\.metrics_port: .* already in use"), cluster:
            pass


def test_a_logger_that_cannot_work_is_refused():
    unknown, no_ray = RunConfig(
        dir="r", loggers=["comet", "prometheus"], in_process=True
    ).problems()
    assert "'comet' is none of mlflow, prometheus, tensorboard, wandb" in unknown
    assert "run.in_process has no Ray" in no_ray
