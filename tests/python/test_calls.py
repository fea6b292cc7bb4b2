"""Whole runs from Python. Each call starts a driver, whose imports take several seconds."""

import asyncio
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from datasets import Dataset

import parley
from tests.runs import PROMPTS, InProcess, Run, assert_same, survivors, tiny_settings
from tests.tiny import tiny_model


def process_state():
    handlers = {number: signal.getsignal(number) for number in signal.Signals}
    return handlers, dict(os.environ), list(sys.path), psutil.Process().children()


def test_an_interrupt_in_an_event_loop_saves_and_a_call_from_a_thread_goes_on(tmp_path, capsys):
    lean = {"run": {"steps": 4, "in_process": True}, "checkpoint": {"every": 0}}
    baseline = InProcess(tiny_settings(tmp_path / "command", **lean)).finish()
    settings = tiny_settings(tmp_path / "python", **lean)
    run, caller, unit = Run(settings), os.getpid(), 8

    def letters(prompt, response):
        if len(run.lines("metrics")) == 1 and not (tmp_path / "pressed").exists():
            (tmp_path / "pressed").touch()
            os.kill(caller, signal.SIGINT)
        return sum("a" <= letter <= "z" for letter in response) / unit

    def train():
        rows = Dataset.from_dict({"prompt": PROMPTS})
        return parley.train(settings, data={"train": rows}, rewards={"letters": letters})

    async def cell():
        with pytest.raises(KeyboardInterrupt):
            train()

    before = process_state()
    loop = asyncio.new_event_loop()
    loop.run_until_complete(cell())
    loop.close()
    assert run.saved() == [2]
    assert "Stopped after step 2" in capsys.readouterr().out

    with ThreadPoolExecutor() as threads:
        result = threads.submit(train).result()
    assert process_state() == before
    assert_same(run, baseline)
    assert (result.dir, result.model, result.evals) == (run.dir, run.dir / "policy", [])
    assert [step["reward/mean"] for step in result.metrics] == baseline.column("reward/mean")


def test_what_the_driver_finds_wrong_is_raised_in_the_caller(tmp_path):
    rows = Dataset.from_dict(
        {"prompt": ["a", "b"], "chosen": ["yes", "yes"], "rejected": ["no", None]}
    )
    settings = {"run": {"dir": tmp_path}, "model": tiny_model("llama", "bpe")}
    with pytest.raises(parley.InputError, match=r"(?s)data\.train: .* row 2: .*rejected"):
        parley.rm(settings, data={"train": rows})


SCRIPT = "import parley, sys; parley.sft(sys.argv[1])"


@pytest.mark.slow
def test_a_run_saves_and_stops_when_its_caller_is_killed(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a", "response": "b"}\n')
    settings = {
        "run": {"dir": str(tmp_path / "run"), "steps": 100_000, "in_process": True},
        "data": {"train": str(tmp_path / "rows.jsonl")},
        "checkpoint": {"every": 0},
        "model": tiny_model("llama", "bpe"),
    }
    run = Run(settings)
    with run.log.open("w") as log:
        command = ["nohup", sys.executable, "-c", SCRIPT, run.config]
        run.process = subprocess.Popen(command, stdout=log, stderr=log)
    run.reach(1)
    processes = run.descendants()
    run.process.kill()
    run.process.wait()
    assert not survivors(processes, seconds=120)
    assert run.saved() == [len(run.lines("metrics"))]
