"""An event loop whose clock moves only when everything waits."""

import asyncio
import selectors


class SimulatedTime(asyncio.SelectorEventLoop):
    def __init__(self):
        self.now = 0.0
        selector = selectors.SelectSelector()
        selector.select = self.skip
        super().__init__(selector)

    def skip(self, seconds):
        assert seconds is not None, "everything waits for something else"
        self.now += seconds
        return []

    def time(self):
        return self.now


def run(coroutine):
    with asyncio.Runner(loop_factory=SimulatedTime) as runner:
        return runner.run(coroutine)
