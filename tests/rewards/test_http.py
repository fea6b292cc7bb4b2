import logging
import time
import traceback
from email.utils import formatdate

import pytest
import tenacity

from actors.errors import InputError, RunError
from actors.rewards import endpoint
from tests.rewards.samples import config, problems, sample, samples, score, values
from tests.servers import RewardServer

KEY = "sk-very/secret-0123456789"
PATHS = {"parley": "/score", "openrlhf": "/get_reward"}
FOUR = samples("a", "bb", "ccc", "dddd")
both_protocols = pytest.mark.parametrize("protocol", PATHS)


@pytest.fixture(autouse=True)
def _no_backoff(monkeypatch):
    monkeypatch.setattr(endpoint, "BACKOFF", tenacity.wait_none())


def ask(server, batch=FOUR, protocol="parley", **settings):
    return score("http", batch, url=server.url + PATHS[protocol], protocol=protocol, **settings)


@both_protocols
def test_a_server_that_fails_30_percent_of_calls_gives_the_fault_free_scores(protocol):
    with RewardServer(fault_rate=0.3) as server:
        scores = ask(server, samples(*("x" * n for n in range(100))), protocol, batch_size=3)
    assert values(scores) == list(range(100))
    assert sum(each.counts["retries"] for each in scores) == server.failed > 5


def test_requests_have_the_documented_shapes():
    batch = [sample("é", finish="length", label="007")]
    with RewardServer() as server:
        ask(server, batch, "parley")
        ask(server, batch, "openrlhf")
    sent = {"prompt": "Q: ", "response": "é", "finish": "length", "columns": {"label": "007"}}
    assert [request.body for request in server.requests] == [
        {"samples": [{"id": 0, **sent}]},
        {"query": ["Q: é"], "prompts": ["Q: "], "labels": ["007"]},
    ]


@pytest.mark.parametrize("fault", [503, 429, 500, "stall", "trickle", "hangup"])
def test_a_passing_fault_is_retried(fault):
    with RewardServer(faults=[fault]) as server:
        assert values(ask(server, request_timeout=2)) == [1, 2, 3, 4]
    assert server.failed == 1


def test_retries_are_bounded_and_leave_no_silent_zero():
    with RewardServer(fault_rate=1) as server:
        scores = ask(server, retries=2, on_error="drop")
        assert len(server.requests) == 3
        assert all(each.value is None and "after try 3" in each.error for each in scores)
        with pytest.raises(RunError, match=r"rewards\.it could not score row 0: gave up"):
            ask(server, retries=2)


def test_a_healthy_call_goes_on_past_the_workers_timeout():
    with RewardServer(latency=0.1) as server:
        assert values(ask(server, timeout=0.1, batch_size=1, concurrency=1)) == [1, 2, 3, 4]


@pytest.mark.parametrize("status", [401, 403, 404, (307, {"Location": "/score"})])
def test_a_refusal_is_an_error_at_once_whatever_on_error_says(status):
    with RewardServer(faults=[status]) as server, pytest.raises(RunError, match=r"40\d|307"):
        ask(server, on_error=0)
    assert len(server.requests) == 1


@both_protocols
def test_three_scores_for_four_samples_is_an_error_at_once(protocol):
    server = RewardServer(edit=lambda reply: {key: found[:3] for key, found in reply.items()})
    with server, pytest.raises(RunError, match="3 scores for 4 samples"):
        ask(server, protocol=protocol, on_error=0)
    assert len(server.requests) == 1


def test_scores_with_repeated_ids_are_refused():
    server = RewardServer(edit=lambda reply: {"scores": [{"id": 0, "reward": 1}] * 4})
    with server, pytest.raises(RunError, match="ids 0 to 3"):
        ask(server)


def test_replies_out_of_order_keep_the_samples_order():
    with RewardServer(latency=lambda body: 0.4 / len(body["query"][0]) ** 0.5) as server:
        assert values(ask(server, protocol="openrlhf", batch_size=1)) == [1, 2, 3, 4]


@both_protocols
def test_what_is_not_a_number_is_a_failure_of_that_sample(protocol):
    answers = {"a": float("nan"), "bb": "2", "ccc": 3, "dddd": 10**400}
    with RewardServer(lambda prompt, response: answers[response]) as server:
        scores = ask(server, protocol=protocol)
    assert [each.value for each in scores] == [None, None, 3, None]
    assert [bool(each.error) for each in scores] == [True, True, False, True]


def test_a_rejected_batch_is_split_until_the_offending_sample_fails_alone():
    with RewardServer(edit=lambda reply: 400 if 3 in reply["rewards"] else reply) as server:
        scores = ask(server, protocol="openrlhf")
    assert [each.value for each in scores] == [1, 2, None, 4]
    assert "status 400" in scores[2].error


@pytest.mark.parametrize(
    "header", [lambda: "0.5", lambda: formatdate(time.time() + 4, usegmt=True)]
)
def test_retry_after_is_honoured(header):
    with RewardServer(faults=[(429, {"Retry-After": header()})]) as server:
        ask(server)
    first, second = server.requests
    assert second.time - first.time >= 0.5


def test_a_retry_after_beyond_the_longest_wait_is_not_waited_for():
    with RewardServer(faults=[(429, {"Retry-After": "86400"})]) as server:
        assert "after try 1: status 429" in ask(server, on_error="drop")[0].error


def test_concurrency_is_bounded():
    with RewardServer(latency=0.1) as server:
        ask(server, FOUR * 3, batch_size=1, concurrency=3)
    assert 2 <= server.peak <= 3


def test_workers_share_the_rate_limit():
    start = time.monotonic()
    with RewardServer() as server:
        ask(server, batch_size=1, requests_per_second=20, workers=4)
    assert server.requests[-1].time - start >= 3 * 4 / 20


@pytest.mark.parametrize(
    "fault",
    [
        401,
        400,
        404,
        503,
        f"oops {KEY}".encode(),
        f'{{"echo": "{KEY}"}}'.encode(),
        f'{{"scores": [{{"id": 0, "error": "bad {KEY}"}}]}}'.encode(),
        f'{{"scores": [{{"id": 0, "reward": "{KEY}"}}]}}'.encode(),
    ],
)
def test_the_key_reaches_the_server_and_no_log_or_error(fault, monkeypatch, caplog, capfd):
    monkeypatch.setenv("REWARD_KEY", f"{KEY}\n")
    caplog.set_level(logging.DEBUG)
    with RewardServer(key=KEY, faults=[fault]) as server:
        try:
            said = ask(server, FOUR[:1], api_key_env="REWARD_KEY", retries=0)[0].error
        except RunError as error:
            said = "".join(traceback.format_exception(error))
    assert server.requests[0].headers["Authorization"] == f"Bearer {KEY}"
    assert "secret" not in said + caplog.text + str(capfd.readouterr())


def test_a_placeholder_key_does_not_garble_the_reply(monkeypatch):
    monkeypatch.setenv("REWARD_KEY", "s")
    with RewardServer(key="s") as server:
        assert values(ask(server, api_key_env="REWARD_KEY")) == [1, 2, 3, 4]


def test_a_key_that_no_header_can_carry_is_refused_unquoted(monkeypatch):
    monkeypatch.setenv("REWARD_KEY", "secret\nsecret")
    with RewardServer() as server, pytest.raises(InputError, match="REWARD_KEY") as caught:
        ask(server, api_key_env="REWARD_KEY")
    assert "secret" not in str(caught.value)


def test_the_check_finds_bad_addresses_and_keys_without_quoting_secrets(monkeypatch):
    monkeypatch.delenv("REWARD_KEY", raising=False)
    url = "http://127.0.0.1/score"
    assert problems("http", url=url) == ""
    assert "needs an address" in problems("http", url="127.0.0.1:5000")
    assert "REWARD_KEY is not set" in problems("http", url=url, api_key_env="REWARD_KEY")
    assert config("http", url=url, api_key_env="REWARD_KEY").secret_variables() == ["REWARD_KEY"]
    pasted = problems("http", url="http://me:0123456789@127.0.0.1/", api_key_env=KEY)
    assert len(pasted.splitlines()) == 2
    assert "0123456789" not in pasted


def test_a_key_that_could_be_a_variables_name_is_not_quoted():
    settings = {"url": "http://127.0.0.1/score", "api_key_env": "hf_madeUp123"}
    with pytest.raises(InputError, match="is not set") as caught:
        score("http", [], **settings)
    found = problems("http", **settings)
    assert "is not set" in found
    assert "madeUp" not in found + str(caught.value)
