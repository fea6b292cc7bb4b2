"""Running the real command on tiny models, and reading the run folder."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
import yaml
from safetensors.torch import load_file

from orchestrator.cli import main
from tests.tiny import tiny_model

PARLEY = [sys.executable, "-m", "parley"]
_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
PROMPTS = ["the cat", "a dog ran", "in the", "he said", "ab ab", "one", "the end is", "naïve 🙂"]
RULES = """
def letters(prompt, response, **columns):
    return sum("a" <= letter <= "z" for letter in response) / 8
"""


def merged(base, changes):
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        base = base | {key: merged(base[key], value) if nested else value}
    return base


def tiny_settings(folder, **changes):
    """PPO on three vocabularies, with a rule that a tiny policy can learn."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "prompts.jsonl").write_text(
        "".join(json.dumps({"prompt": p}) + "\n" for p in PROMPTS)
    )
    (folder / "rules.py").write_text(RULES)
    # Adam turns rounding noise in a gradient of zero into full steps, unless eps outweighs it.
    trainer = {"lr": 3e-3, "eps": 1e-4}
    settings = {
        "run": {"dir": str(folder / "run"), "steps": 3},
        "data": {"train": str(folder / "prompts.jsonl"), "prompts_per_step": 4},
        "policy": {"model": tiny_model("llama", "bpe"), **trainer},
        "rollout": {"engine": "transformers", "max_new_tokens": 8},
        "critic": {"model": tiny_model("gpt_neox", "pieces"), **trainer},
        "rewards": {"letters": {"kind": "rule", "function": f"{folder / 'rules.py'}:letters"}},
    }
    return merged(settings, changes)


def parley(*args, status=0, **options):
    done = subprocess.run([*PARLEY, *map(str, args)], capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def command(*args, status=0):
    """As `parley`, but in this process, which spares the imports. `capsys` has the output."""
    with patch.object(sys, "argv", ["parley", *map(str, args)]), pytest.raises(SystemExit) as ended:
        main()
    assert ended.value.code == status


class Run:
    def __init__(self, settings, stage="train", gpus=False):
        self.stage = stage
        self.devices = {} if gpus else {"CUDA_VISIBLE_DEVICES": ""}
        self.dir = Path(settings["run"]["dir"])
        self.config = self.dir.with_suffix(".yaml")
        self.config.parent.mkdir(parents=True, exist_ok=True)
        self.config.write_text(yaml.safe_dump(settings))
        self.log = self.dir.with_suffix(".out")

    def start(self, *overrides, **environment):
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*PARLEY, self.stage, self.config, *overrides],
                stdout=log,
                stderr=log,
                env=os.environ | self.devices | environment,
                start_new_session=True,
            )
        return self

    def wait(self, status=0):
        try:
            self.process.wait(900)
        finally:
            self.process.kill()
        assert self.process.returncode == status, self.output
        return self

    def finish(self, *overrides, status=0, **environment):
        return self.start(*overrides, **environment).wait(status)

    def until(self, condition, pause=0.01):
        deadline = time.monotonic() + 600
        while not (found := condition()):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.process.kill()
                raise AssertionError(f"the run ended first:\n{self.output}")
            time.sleep(pause)
        return found

    def reach(self, step):
        self.until(lambda: len(self.lines("metrics")) >= step)

    def interrupt(self):
        """As Ctrl-C does: the whole process group gets the signal."""
        os.killpg(self.process.pid, signal.SIGINT)

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def workers(self, role=None):
        workers = json.loads((self.dir / "workers.json").read_text())
        return [worker for worker in workers if role in (None, worker["role"])]

    @property
    def output(self):
        return self.log.read_text()

    def lines(self, name):
        path = self.dir / f"{name}.jsonl"
        return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []

    def column(self, key):
        return [line[key] for line in self.lines("metrics")]

    def responses(self):
        return [(line["step"], line["prompt"], line["response"]) for line in self.lines("samples")]

    def saved(self):
        return sorted(int(path.name[5:]) for path in self.dir.glob("checkpoints/step-*"))

    def weights(self, folder="policy"):
        return load_file(self.dir / folder / "model.safetensors")


class InProcess(Run):
    """The same command in the test's own process, where a run takes a second or two."""

    def finish(self, *overrides, status=0):
        argv = ["parley", self.stage, str(self.config), "run.in_process=true", *overrides]
        handlers = {number: signal.getsignal(number) for number in _STOPPING}
        with self.log.open("w") as log, redirect_stdout(log), redirect_stderr(log):
            try:
                with patch.object(sys, "argv", argv), pytest.raises(SystemExit) as ended:
                    main()
            finally:
                for number, handler in handlers.items():
                    signal.signal(number, handler)
        assert ended.value.code == status, self.output
        return self


def largest_difference(first, second):
    assert first.keys() == second.keys()
    return max(float((first[name] - second[name]).abs().max()) for name in first)


def assert_same(run, baseline, tolerance=1e-5):
    assert run.column("step") == baseline.column("step")
    assert run.responses() == baseline.responses()
    for key in ("policy/lr", "kl/coef", "reward/mean"):
        assert run.column(key) == pytest.approx(baseline.column(key), abs=1e-5)
    assert run.column("kl") == pytest.approx(baseline.column("kl"), abs=1e-3)
    assert largest_difference(run.weights(), baseline.weights()) <= tolerance


def survivors(processes, seconds=20):
    """Those that are still running. A zombie only waits for its exit status to be read."""

    def running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + seconds
    while (alive := list(filter(running, processes))) and time.monotonic() < deadline:
        time.sleep(0.1)
    return alive
