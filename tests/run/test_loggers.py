import os
import subprocess
import sys

import pytest

from actors.errors import InputError
from orchestrator.config.schema import JobConfig, RunConfig
from orchestrator.telemetry.folder import RunFolder
from orchestrator.telemetry.journal import Journal
from orchestrator.telemetry.loggers import open_loggers
from orchestrator.telemetry.report import write_report


def read_tensorboard(folder):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    read = events.EventAccumulator(str(folder / "tensorboard")).Reload()
    return {tag: [(e.step, e.value) for e in read.Scalars(tag)] for tag in read.Tags()["scalars"]}


def test_tensorboard_shows_numbers_while_the_run_goes_on(tmp_path):
    pytest.importorskip("tensorboard")
    loggers = open_loggers(["tensorboard"], tmp_path, {}, print)
    loggers.log(1, {"kl": 0.5})
    loggers.log(1, {"eval/reward": 2})
    assert read_tensorboard(tmp_path) == {"kl": [(1, 0.5)], "eval/reward": [(1, 2)]}
    loggers.close()


@pytest.mark.parametrize("restart", [True, False], ids=["resume", "recovery"])
def test_tensorboard_hides_the_steps_that_a_checkpoint_undid(tmp_path, restart):
    pytest.importorskip("tensorboard")
    loggers = open_loggers(["tensorboard"], tmp_path, {}, print)
    for step in (1, 2):
        loggers.log(step, {"kl": 1})
    if restart:
        loggers.close()
        loggers = open_loggers(["tensorboard"], tmp_path, {}, print)
    loggers.rewind()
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
from orchestrator.telemetry.loggers import open_loggers
for step in (1, 2):
    loggers = open_loggers(["wandb"], pathlib.Path(sys.argv[1]), {"model": "tiny-one"}, print)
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
    ("name", "module"), [("wandb", "wandb"), ("tensorboard", "torch.utils.tensorboard")]
)
def test_a_missing_client_names_its_extra(tmp_path, monkeypatch, name, module):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=f"pip install {name}"):
        open_loggers([name], tmp_path, {}, print)


def test_an_unknown_logger_is_refused_with_the_known_ones():
    (problem,) = RunConfig(dir="run", loggers=["mlflow"]).problems()
    assert "'mlflow' is neither tensorboard nor wandb" in problem
