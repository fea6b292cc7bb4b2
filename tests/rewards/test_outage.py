"""A server that is down is waited for. A request that a healthy server fails is not."""

import itertools
import socket
from types import SimpleNamespace

import pytest
import tenacity

from actors.errors import RunError
from actors.rewards import endpoint, outage, rewarder_class
from tests.rewards.samples import config, rewarder, samples, score, values
from tests.servers import JudgeServer, RewardServer

FOUR = samples("a", "bb", "ccc", "dddd")


@pytest.fixture(autouse=True)
def _ten_seconds_a_failure(monkeypatch):
    monkeypatch.setattr(endpoint, "BACKOFF", tenacity.wait_none())
    monkeypatch.setattr(outage, "time", SimpleNamespace(monotonic=itertools.count(0, 10).__next__))


def opened(server, **settings):
    return rewarder("http", url=f"{server.url}/score", **settings)


@pytest.mark.parametrize("fault", [429, 502, 503, 504, "hangup"])
def test_a_server_that_is_down_for_the_first_two_minutes_is_waited_for(fault, caplog):
    with RewardServer(faults=[fault] * 13) as server, opened(server) as it:
        assert values(it.score(FOUR)) == [1, 2, 3, 4]
    waiting, back = caplog.messages
    assert "Waiting up to 180 s, by rewards.it.wait_for_server" in waiting
    assert "answers again" in back


def test_a_judge_that_goes_away_for_minutes_is_waited_for():
    with JudgeServer(lambda question: 7, faults=[None, *[503] * 50]) as judge:
        scores = score("judge", FOUR, base_url=judge.base_url, model="any", concurrency=1)
    assert values(scores) == [7] * 4


def test_a_wait_that_is_set_holds_with_no_retries_and_for_each_outage_anew():
    with RewardServer() as server, opened(server, retries=0, wait_for_server=100) as it:
        for _ in range(3):
            server.faults.extend([429] * 8)
            assert values(it.score(FOUR)) == [1, 2, 3, 4]


def test_a_server_that_stays_away_ends_the_run_naming_the_setting():
    with RewardServer() as server, opened(server) as it:
        it.score(FOUR)
        server.down = "hangup"
        with pytest.raises(RunError, match=r"down for over 600 s.*rewards\.it\.wait_for_server"):
            it.score(FOUR)


def test_an_address_that_never_answers_is_given_up_sooner():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(RunError, match=r"ConnectError.*never answered in 180 s\. Check the"):
            score("http", FOUR, url=f"http://127.0.0.1:{deaf.getsockname()[1]}/score")


def test_once_the_wait_has_run_out_a_call_tries_once_until_the_server_is_back():
    settings = {"on_error": "drop", "wait_for_server": 50, "batch_size": 1, "concurrency": 1}
    with RewardServer() as server, opened(server, **settings) as it:
        server.down = 503
        it.score(FOUR)
        server.requests.clear()
        assert all("wait_for_server" in each.error for each in it.score(FOUR))
        assert len(server.requests) == 1
        server.down = None
        server.faults.extend([None, 503, 503])
        assert values(it.score(FOUR)) == [1, 2, 3, 4]


@pytest.mark.parametrize(("fault", "tries"), [(500, 3), (503, 4), ("hangup", 4)])
def test_a_request_that_a_healthy_server_always_fails_uses_up_its_retries(fault, tries):
    server = RewardServer(edit=lambda reply: fault if reply["scores"][0]["reward"] == 4 else reply)
    settings = {"on_error": "drop", "retries": 2, "wait_for_server": 600}
    with server, opened(server, batch_size=1, concurrency=1, **settings) as it:
        scores = it.score(FOUR)
    assert [each.value for each in scores] == [1, 2, 3, None]
    assert "wait_for_server" not in scores[3].error
    assert [each.body["samples"][0]["response"] for each in server.requests].count("dddd") == tries


@pytest.mark.parametrize(("settings", "tries"), [({"retries": 1}, 2), ({"wait_for_server": 0}, 11)])
def test_fewer_retries_or_a_wait_of_0_mean_no_waiting(settings, tries):
    with RewardServer(fault_rate=1) as server, opened(server, **settings) as it:
        with pytest.raises(RunError, match=r"set rewards\.it\.wait_for_server"):
            it.score(FOUR)
        assert len(server.requests) == tries


@pytest.mark.parametrize(("wait", "failed"), [(None, True), (600, False)])
def test_outside_training_a_server_is_waited_for_only_if_the_config_says_so(wait, failed):
    with RewardServer(faults=[503] * 13) as server:
        made = config("http", url=f"{server.url}/score", on_error="drop", wait_for_server=wait)
        scores = rewarder_class("http")("it", made.standalone()).score(FOUR)
    assert bool(scores[0].error) == failed
