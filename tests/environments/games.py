"""Environments as users write them."""

import asyncio
import os
import random
import signal
import subprocess
import time
from pathlib import Path
from random import getrandbits

import numpy as np


class Obedient:
    """Does what the policy says, and notes each reset and close in the file `log`."""

    def reset(self, seed, log=os.devnull, **columns):
        self.log = Path(log)
        self._note(f"reset {os.getpid()}")
        self.fails_to_close = False
        return columns.get("hint")

    def step(self, text):
        match text.split():
            case ["raise"]:
                raise KeyError("no such door")
            case ["raise", "once"] if self.log.read_text().count("reset") == 1:
                raise KeyError("not yet")
            case ["hang"]:
                self._note("hanging")
                time.sleep(600)
            case ["freeze"]:
                self._note(f"helper {subprocess.Popen(['sleep', '600']).pid}")
                os.kill(os.getpid(), signal.SIGSTOP)
            case ["exit"]:
                os._exit(3)
            case ["nan"]:
                return "", float("nan"), True
            case ["swapped"]:
                return "no", False, 0.5
            case ["lost"]:
                return "no", np.True_, 0
            case ["truncated"]:
                return "no", 0.0, False, {}, {}
            case ["pair"]:
                return "", 1.0
            case ["long", size]:
                return "<" + "x" * int(size) + "\ud800>", 0, False
            case ["draw"]:
                return f"{random.random()} {getrandbits(30)} {np.random.rand()}", 0, False
            case ["meet", folder, count]:
                (Path(folder) / str(os.getpid())).touch()
                while len(list(Path(folder).iterdir())) < int(count):
                    time.sleep(0.01)
            case ["jam"]:
                self.fails_to_close = True
            case ["win"]:
                return None, 1.0, True
        return f"you said {text}", 0.25, False

    def close(self):
        self._note("close")
        if self.fails_to_close:
            raise OSError("jammed")

    def _note(self, what):
        with self.log.open("a") as file:
            print(what, file=file)


class Awaiting:
    def __init__(self, prize):
        self.prize, self.ticks = prize, asyncio.get_running_loop().create_task(asyncio.sleep(600))

    async def reset(self, seed, log):
        self.log = Path(log)

    async def step(self, text):
        await asyncio.sleep(600 if text == "hang" else 0)
        return "", self.prize, True

    async def close(self):
        await asyncio.sleep(0)
        self.log.write_text("closed")


class Counter:
    """For TRL."""

    def reset(self, **row):
        self.total, self.target = 0, row["target"]
        return f" Reach {self.target}, says {row['prompt']!r}."

    def add(self, amount: int) -> int:
        """Add to the total.

        Args:
            amount: How much.
        """
        self.total += amount
        return self.total

    async def get_reward(self):
        return float(self.total == self.target)
