"""`parley set` on a run in this process, which is held between its steps meanwhile."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest.mock import patch

import pytest

from actors.errors import InputError
from orchestrator.jobs import change_run
from orchestrator.run.runner import Runner


@contextmanager
def at_steps(**actions):
    """`after_2=f` runs f on another thread, once, when that step has ended. Or `before_2=f`."""
    usual = Runner._step

    async def step(self, number):
        await asyncio.to_thread(actions.pop(f"before_{number}", list))
        await usual(self, number)
        await asyncio.to_thread(actions.pop(f"after_{number}", list))

    with patch.object(Runner, "_step", step):
        yield
    assert not actions


class Operator(ThreadPoolExecutor):
    def __init__(self, run):
        super().__init__()
        self.run, self.answers = run, []

    def __exit__(self, *failure):
        self.shutdown()
        self.answers = [answer.result() for answer in self.answers]

    def sets(self, *overrides):
        """An action that returns when the change is refused, or only waits for the step's edge."""

        def action():
            ready = self.run.output.count("After this step")
            self.answers.append(answer := self.submit(change_run, self.run.dir, overrides))
            while not answer.done() and self.run.output.count("After this step") == ready:
                time.sleep(0.02)

        return action

    def refusal(self, *overrides):
        with pytest.raises(InputError, match="was not changed") as refused:
            change_run(self.run.dir, overrides)
        return str(refused.value)
