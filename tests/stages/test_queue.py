"""The queue in front of a role, over replicas that only take simulated time."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from actors.errors import RunError
from actors.types.trajectory import Key, Request
from orchestrator.clients.queue import RoleQueue, by_key
from orchestrator.cluster.worker import WorkerLost
from tests.stages.simulated_time import run


class Replica:
    ready = True


class Echo(RoleQueue):
    """A call takes a second for each item, and gives the items' seeds. Some calls fail."""

    def __init__(self, replicas, failures=None):
        workers = [Replica() for _ in range(replicas)]
        group = SimpleNamespace(
            workers=workers, config=None, offloads=False, whole=True, turn=self.turn
        )
        super().__init__(group, "echo", lambda losses: asyncio.sleep(0))
        self.calls, self.turns, self.failures = [], 0, failures or {}

    def turn(self, activity):
        self.turns += 1
        return contextlib.nullcontext()

    async def _call(self, replica, items):
        failure = self.failures.get(len(self.calls))
        self.calls.append([item.key.group for item in items])
        await asyncio.sleep(len(items))
        if failure:
            raise failure
        return by_key(items, [item.seed for item in items])

    async def ask(self, group, size, after=0):
        await asyncio.sleep(after)
        return await self.submit(
            [Request(Key(1, group, n), None, 100 * group + n) for n in range(size)]
        )


def asked(queue, *jobs):
    """Each job is (size, the second at which it comes). Returns the answers and the seconds."""

    async def main():
        asking = (queue.ask(group, *job) for group, job in enumerate(jobs))
        answers = await asyncio.gather(*asking, return_exceptions=True)
        return answers, asyncio.get_running_loop().time()

    return run(main())


@given(
    st.lists(st.tuples(st.integers(0, 6), st.integers(0, 12)), max_size=12),
    st.integers(1, 5),
    st.sets(st.integers(0, 10), max_size=3),
)
def test_every_item_is_answered_in_order_whatever_is_lost(jobs, replicas, losses):
    answers, _ = asked(Echo(replicas, dict.fromkeys(losses, WorkerLost("echo", "died"))), *jobs)
    assert answers == [[100 * g + n for n in range(size)] for g, (size, _) in enumerate(jobs)]


def test_what_comes_while_a_replica_works_shares_its_next_call_and_its_turn():
    queue = Echo(1)
    asked(queue, (4, 0), (1, 3), (1, 1), (1, 2))
    assert (queue.calls, queue.turns) == ([[0] * 4, [1, 2, 3]], 1)


def test_a_free_replica_does_not_wait_for_a_busy_one():
    queue = Echo(2)
    _, seconds = asked(queue, (1, 0), (1, 0.5))
    assert seconds == pytest.approx(1.5)


@pytest.mark.parametrize(("third_comes", "expected"), [(1.5, 3), (2.5, 3.5)])
def test_the_others_go_on_while_a_lost_replica_is_replaced(third_comes, expected):
    queue = Echo(2, {0: WorkerLost("echo", "died")})

    async def load(losses):
        await asyncio.sleep(100 * bool(queue.calls))

    queue._prepare = load
    answers, seconds = asked(queue, (1, 0), (1, 0), (1, third_comes))
    assert (answers, seconds) == ([[0], [100], [200]], expected)


def test_work_for_one_replica_waits_for_it_unless_it_is_lost():
    async def main(failures):
        queue = Echo(2, failures)
        requests = ([Request(Key(1, group, 0), None, group)] for group in range(2))
        first = queue.submit(next(requests), queue._group.workers[1])
        await asyncio.sleep(0.5)
        assert await asyncio.gather(
            first, queue.submit(next(requests), queue._group.workers[1])
        ) == [[0], [1]]
        return asyncio.get_running_loop().time()

    assert (run(main({})), run(main({0: WorkerLost("echo", "died")}))) == (2, 3)


def test_a_group_is_split_only_where_a_replica_would_idle():
    together, split = Echo(2), Echo(2)
    asked(together, (5, 0), (4, 0))
    asked(split, (4, 0))
    assert (together.calls, split.calls) == ([[0] * 5, [1] * 4], [[0, 0], [0, 0]])


def test_an_error_fails_all_that_waits_and_the_queue_goes_on():
    error = RunError("no")
    answers, _ = asked(Echo(1, {0: error}), (2, 0), (1, 1), (1, 5))
    assert answers == [error, error, [200]]


@pytest.mark.parametrize("ticks", range(5))
def test_a_result_that_comes_as_the_queue_is_cleared_is_forgotten(ticks):
    async def main():
        queue = Echo(1)
        queue.submit([Request(Key(1, 0, 0), None, 0)])
        await asyncio.sleep(1)
        for _ in range(ticks):
            await asyncio.sleep(0)
        queue.clear()
        await asyncio.sleep(5)
        assert queue._unfinished == 0
        return await queue.ask(1, 1)

    assert run(main()) == [100]
