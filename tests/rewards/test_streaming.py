"""Several steps' samples at once. A response that names a gate waits until its file exists."""

import asyncio
import contextlib
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

from actors.types.sample import Sample
from actors.types.trajectory import Key, Trajectory
from orchestrator.clients.rewarder import RewarderClient
from tests.rewards.samples import config, keyed, rewarder, streamed, values
from tests.rewards.test_rule import ends
from tests.servers import JudgeServer, RewardServer

RULES = """
import asyncio, os, pathlib, subprocess, time
HERE = pathlib.Path(__file__).parent
running = 0

def begin(response):
    with (HERE / "calls").open("a") as calls:
        print(response, os.getpid(), file=calls)

def shut(response):
    return response.startswith("gate") and not (HERE / response).exists()

def plain(prompt, response):
    begin(response)
    while shut(response):
        time.sleep(0.01)
    return len(response)

async def overlapping(prompt, response):
    global running
    begin(response)
    running += 1
    peak = running
    if response == "spawn":
        (HERE / "spawned").write_text(str(subprocess.Popen(["sleep", "120"]).pid))
    while shut(response) or response in ("hang", "spawn"):
        await asyncio.sleep(0.01)
    if response in ("block", "exit"):
        time.sleep(3600) if response == "block" else os._exit(3)
    running -= 1
    return {"score": len(response), "peak": peak}

async def batched(completions):
    await asyncio.gather(*(overlapping("", each) for each in completions))
    return [len(completions)] * len(completions)
"""


class Rules:
    def __init__(self, folder):
        self.folder = folder
        (folder / "gated.py").write_text(RULES)
        (folder / "calls").touch()

    def __getattr__(self, name):
        return f"{self.folder}/gated.py:{name}"

    def open(self, gate):
        (self.folder / gate).touch()

    def calls(self, response):
        """The process of each call for that response."""
        lines = map(str.split, (self.folder / "calls").read_text().splitlines())
        return [pid for text, pid in lines if text == response]

    def await_call(self, opened, response):
        while not self.calls(response):
            assert not opened.exchange(0, {}).scores


@pytest.fixture
def rules(tmp_path):
    return Rules(tmp_path)


class ThreadWorker:
    ready = True

    def __init__(self, role):
        self.role = role

    async def call(self, method, concurrent=False):
        return await asyncio.to_thread(method, self.role)


def drive(play, kind, **settings):
    """Play with a client whose workers are real rewarders in this process."""
    made, workers = config(kind, **settings), []

    async def repair(losses):
        assert not losses

    def add_replicas(name, config, build, imports):
        workers.extend(ThreadWorker(build(config, None)) for _ in range(config.workers))
        turn = lambda activity: contextlib.nullcontext()  # noqa: E731
        return SimpleNamespace(
            name=name,
            config=config,
            workers=workers,
            repair=repair,
            turn=turn,
            offloads=False,
            whole=True,
        )

    async def main():
        client = RewarderClient(
            SimpleNamespace(add_replicas=add_replicas, run_dir=None), "it", made, False, print
        )
        try:
            await asyncio.wait_for(play(client), 30)
        finally:
            client.clear()

    try:
        asyncio.run(main())
    finally:
        for worker in workers:
            worker.role.close()


def group(*responses, step=1, number=0):
    one = np.zeros(1)
    found = keyed(*responses, step=step, group=number)
    return [Sample.of(Trajectory(key, each, one, one)) for key, each in found.items()]


async def called(rules, response, times=1):
    while len(rules.calls(response)) < times:
        await asyncio.sleep(0.01)


def test_five_steps_slow_calls_overlap_on_one_worker_and_fast_samples_pass_them(rules):
    async def play(client):
        slow = []
        for step in range(1, 6):
            slow.append(client.submit(group(*["gate"] * 8, step=step)))
            fast = [client.submit(group("a", "bb", step=step, number=n)) for n in range(1, 16)]
            assert [values(await each) for each in fast] == [[1, 2]] * 15
        await called(rules, "gate", 40)
        assert not any(each.done() for each in slow)
        rules.open("gate")
        assert [values(await each) for each in slow] == [[4] * 8] * 5

    drive(play, "rule", function=rules.overlapping)


@pytest.mark.parametrize("function", ["overlapping", "plain"])
def test_after_a_rollback_a_key_gets_the_score_of_its_new_text(rules, function):
    async def play(client):
        client.submit(group("gate-old", "gate-never"))
        await called(rules, "gate-old")
        client.clear()
        rules.open("gate-old")
        await asyncio.sleep(0.2)  # For the abandoned call to end.
        assert values(await client.submit(group("a", "bb"))) == [1, 2]

    drive(play, "rule", function=getattr(rules, function))


def test_an_idle_worker_takes_what_waits_behind_a_slow_plain_call(rules):
    async def play(client):
        slow = client.submit(group("gate"))
        for step in (1, 2):
            fast = [client.submit(group("a", "bb", step=step, number=n)) for n in range(1, 9)]
            assert [values(await each) for each in fast] == [[1, 2]] * 8
        rules.open("gate")
        assert values(await slow) == [4]
        assert len(rules.calls("a")) == 16

    drive(play, "rule", function=rules.plain, workers=2)


def test_an_async_batched_rule_gets_each_group_whole_and_on_its_own(rules):
    async def play(client):
        assert values(await client.submit(group(*"abcd"))) == [4] * 4, "though a worker idles"
        slow = client.submit(group("gate", "a", "b", step=2))
        fast = [client.submit(group("a", "b", step=2, number=n)) for n in range(1, 5)]
        assert [values(await each) for each in fast] == [[2, 2]] * 4
        rules.open("gate")
        assert values(await slow) == [3] * 3

    drive(play, "rule", function=rules.batched, signature="trl", workers=2)


def test_a_rules_concurrency_holds_across_steps(rules):
    with rewarder("rule", function=rules.overlapping, concurrency=3) as it:
        full = [it.exchange(0, keyed("gate", "gate", step=step)).full for step in (1, 2, 3)]
        rules.open("gate")
        peaks = [each.counts["logs/peak"] for each in streamed(it, 6).values()]
    assert (full, max(peaks)) == ([False, True, True], 3)


@pytest.mark.parametrize(("response", "restarts"), [("hang", 0), ("spawn", 1)])
def test_an_async_call_that_overruns_costs_its_neighbours_nothing(rules, response, restarts):
    with rewarder("rule", function=rules.overlapping, deadline=2, on_error="drop") as it:
        it.exchange(0, keyed(response))
        rules.await_call(it, response)
        time.sleep(1.2)  # The neighbour begins in the second half of the deadline.
        (late,) = streamed(it, 1, keyed("gate", step=2)).values()
        rules.open("gate")
        rest = list(streamed(it, 2, keyed("a", step=3)).values())
        if restarts:
            assert ends(int((rules.folder / "spawned").read_text()))
    assert "deadline of 2 s" in late.error
    assert late.counts.get("restarts", 0) == restarts
    assert values(rest) == [4, 1]
    assert rules.calls("gate") == rules.calls(response)
    assert (rules.calls("a") != rules.calls("gate")) == restarts


@pytest.mark.parametrize(
    ("response", "others", "reason"), [("block", 2, "deadline"), ("exit", 20, "status 3")]
)
def test_a_call_that_stops_the_process_is_found_among_an_earlier_steps(
    rules, response, others, reason
):
    with rewarder("rule", function=rules.overlapping, deadline=1, on_error="drop") as it:
        it.exchange(0, keyed(*["gate"] * others))
        it.exchange(0, keyed(response, step=2))
        rules.await_call(it, response)
        rules.open("gate")
        *innocent, guilty = streamed(it, others + 1).values()
    assert values(innocent) == [4] * others
    assert reason in guilty.error


@pytest.mark.parametrize("kind", ["http", "judge"])
def test_a_slow_request_holds_one_slot_and_later_steps_use_the_rest(kind):
    gate = threading.Event()

    def latency(body):
        return 0.02 if "gate" not in str(body) else 0 * gate.wait(30)

    server = (RewardServer if kind == "http" else JudgeServer)(lambda *_: 1, latency=latency)
    with server:
        settings = {
            "http": {"url": f"{server.url}/score", "batch_size": 1},
            "judge": {"base_url": f"{server.url}/v1", "model": "m"},
        }
        with rewarder(kind, concurrency=3, **settings[kind]) as it:
            it.exchange(0, keyed("gate"))
            early = it.exchange(0, keyed(*"abcdefgh", step=2)).scores
            later = streamed(it, 16 - len(early), keyed(*"abcdefgh", step=3))
            assert {key.step for key in [*early, *later]} == {2, 3}
            gate.set()
            assert list(streamed(it, 1)) == [Key(1, 0, 0)]
    assert 2 <= server.peak <= 3


def test_the_rate_limit_holds_across_steps():
    settings = {"batch_size": 1, "requests_per_second": 0.001}
    with RewardServer() as server, rewarder("http", url=f"{server.url}/score", **settings) as it:
        streamed(it, 1, keyed("a"))
        assert not any(it.exchange(0, keyed("a", step=step)).scores for step in range(2, 8))
    assert len(server.requests) == 1


def test_a_full_pipe_does_not_hold_up_the_deadline_of_a_call_that_hangs(rules):
    with rewarder("rule", function=rules.plain, deadline=1, on_error="drop") as it:
        hung, *rest = streamed(it, 9, keyed("gate", *["x" * 200_000, "a"] * 4)).values()
    assert "deadline" in hung.error
    assert values(rest) == [200_000, 1] * 4
