"""A small run that a test can hold at any step, so that nothing depends on timing."""

import runpy
from concurrent.futures import Future
from threading import Thread

from tests.jobs.cluster import until
from tests.runs import Run, tiny_settings

STEPS = 4
RULES = """
import gate

gate.hold("loading")

def letters(prompt, response, **columns):
    gate.hold(f"step-{gate.step()}")
    return sum("a" <= letter <= "z" for letter in response) / 8
"""
GATE = """
import pathlib, time

FOLDER = pathlib.Path({folder!r})

def step():
    metrics = FOLDER / "run" / "metrics.jsonl"
    return 1 + (metrics.read_text().count("\\n") if metrics.exists() else 0)

def hold(name):
    while (FOLDER / f"hold-{{name}}").exists():
        (FOLDER / f"held-{{name}}").touch()
        time.sleep(0.05)
"""


class GatedRun(Run):
    """Three roles. A policy rank takes more than half a node, so two never share one."""

    def __init__(self, folder, client, **policy):
        settings = tiny_settings(
            folder,
            run={"steps": STEPS},
            data={"samples_per_prompt": 2},
            policy={"cpus": 0.6} | policy,
            rewards={"letters": {"deadline": 900}},
            algorithm={"advantage": "grpo", "kl_coef": 0},
            checkpoint={"every": 0},
        )
        (folder / "rules.py").write_text(RULES)
        (folder / "gate.py").write_text(GATE.format(folder=str(folder)))
        super().__init__(settings)
        self.folder, self.client = folder, client

    def letters(self, prompt, response):
        """The same rule and gates, for a server in this process, which is tried during step 1."""
        gate = runpy.run_path(str(self.folder / "gate.py"))
        if (step := gate["step"]()) > 1:
            gate["hold"](f"step-{step}")
        return sum("a" <= letter <= "z" for letter in response) / 8

    def submit(self):
        self.job = self.client.submit(self.config).job

    def hold(self, *gates):
        for gate in gates:
            (self.folder / f"hold-{gate}").touch()

    def arrive(self, gate):
        until((self.folder / f"held-{gate}").exists, self._ended, pause=0.3)

    def release(self, gate):
        (self.folder / f"hold-{gate}").unlink()

    def queue(self, *requests, until_logged=None):
        """Make calls that block until a step boundary. Returns once the job has them all."""
        futures = [Future() for _ in requests]

        def call(request, future):
            try:
                future.set_result(request())
            except Exception as error:
                future.set_exception(error)

        for pair in zip(requests, futures, strict=True):
            Thread(target=call, args=pair, daemon=True).start()

        def has_them():
            if until_logged:
                return until_logged in self.client.logs(self.job)
            return len(self.client.status(self.job).waiting) == len(requests)

        until(has_them, lambda: [future.result() for future in futures if future.done()])
        return futures

    def scale(self, *sizes):
        return self.queue(*(lambda each=each: self.client.scale(self.job, each) for each in sizes))

    def succeed(self):
        assert self.client.wait(self.job).state == "succeeded", self.client.logs(self.job)

    def nodes(self, role):
        return [worker["node"] for worker in self.workers(role)]

    def _ended(self):
        return self.client._api.status(self.job).ended and self.client.logs(self.job)
