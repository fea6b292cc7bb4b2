"""A rewarder that works or waits on purpose shows that it is not hung."""

import os
from pathlib import Path

import pytest

from actors import progress
from tests.rewards.samples import keyed, rewarder, samples, score, streamed, values
from tests.servers import RewardServer
from tests.tiny import tiny_model


@pytest.fixture
def watched(monkeypatch):
    monkeypatch.setattr(progress, "_file", None)
    return progress.watch_progress()


def test_each_call_of_a_rule_is_progress_even_one_that_crashes(watched, tmp_path):
    # Each call waits for the report of the one before it, which the deadline would cut short.
    (tmp_path / "mine.py").write_text(
        "import os, time\n"
        "def f(prompt, response, path):\n"
        "    while not os.stat(path).st_mtime: time.sleep(0.01)\n"
        "    os.utime(path, (0, 0))\n"
        "    return os._exit(1) if response == 'b' else 1\n"
    )
    settings = {"args": {"path": watched}, "on_error": "drop", "deadline": 20}
    scores = score("rule", samples(*"abcd"), function=f"{tmp_path}/mine.py:f", **settings)
    assert [each.value for each in scores] == [1, None, 1, 1]


def test_each_micro_batch_of_a_model_is_progress(watched):
    reported = []

    def look(*_):
        reported.append(Path(watched).stat().st_mtime > 0)
        os.utime(watched, (0, 0))

    with rewarder("model", model=tiny_model("llama", labels=1), micro_batch_tokens=1) as it:
        it.model.register_forward_hook(look)
        it.score(samples("a", "b", "c"))
    assert reported == [True] * 3


@pytest.mark.parametrize(
    ("faults", "settings"),
    [([(429, {"Retry-After": "0.5"})], {}), ([], {"requests_per_second": 2})],
)
def test_a_deliberate_wait_is_no_hang(faults, settings):
    settings = {"batch_size": 1, "concurrency": 1, "timeout": 0.04, **settings}
    server = RewardServer(faults=faults)
    with server, rewarder("http", url=f"{server.url}/score", **settings) as it:
        assert values(streamed(it, 2, keyed("a", "bb")).values()) == [1, 2]


@pytest.mark.parametrize(
    "code", ["def f(p, r): time.sleep(3600)", "async def f(p, r): await asyncio.sleep(3600)"]
)
def test_exchanges_that_return_do_not_hide_a_rule_that_is_stuck(code, tmp_path):
    (tmp_path / "mine.py").write_text(f"import asyncio, time\n{code}")
    opened = rewarder("rule", function=f"{tmp_path}/mine.py:f", deadline=3600, timeout=0.3)
    with opened as it, pytest.raises(TimeoutError, match=r"no call ended in 0\.3 s"):
        streamed(it, 1, keyed("a"))
