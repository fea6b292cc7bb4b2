"""Roles that start at once, for testing what the cluster does with any role."""

import itertools
import os
import time
from pathlib import Path

from actors.progress import report_progress


class Doubler:
    def __init__(self, config, loads=True):
        if not loads:
            raise ValueError("no such layer")
        self.config = config
        time.sleep(float(getattr(config, "revision", None) or 0))  # It is slow to load.
        self.loaded = time.monotonic()

    def double(self, numbers):
        return [(2 * number, os.getpid()) for number in numbers]

    def die_once(self, paths):
        for path in map(Path, paths):
            if not path.exists():
                path.touch()
                os._exit(1)
        return paths

    def fail(self, items):
        raise KeyError("always")

    def allocate(self, items):
        """More memory than any machine has, until the budget is small."""
        bytearray(2**62 if self.config.micro_batch_tokens > 1024 else 1)
        return [self.config.micro_batch_tokens for _ in items]

    def take(self, naps):
        """Each is a list of the seconds between one sign of progress and the next."""
        for seconds in itertools.chain(*naps):
            time.sleep(seconds)
            report_progress()
        return [os.getpid()] * len(naps)

    def devices(self, items):
        return [os.environ["CUDA_VISIBLE_DEVICES"].split(",") for _ in items]

    def work(self, paths):
        self._log(paths[0], "begin")
        time.sleep(0.05)
        self._log(paths[0], "end")
        return paths

    def sleep(self):
        self._log(self.config.template, "sleep")

    def wake(self):
        if self.config.terminator:
            self.die_once([self.config.terminator])
        self._log(self.config.template, "wake")

    def _log(self, path, what):
        if path:
            with Path(path).open("a") as file:
                file.write(f"{self.config.model} {what}\n")
