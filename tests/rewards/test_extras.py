"""What comes beside a score: its reason, and further numbers."""

import pytest

from actors.types.score import Score
from orchestrator.algorithm.rewards import RewardMix
from tests.rewards.samples import config, samples, score
from tests.servers import JudgeServer, RewardServer

RULES = """
def parley(prompt, response):
    n = int(response)
    return {"score": 1, **({"odd": n, "reason": f"{n} is odd"} if n % 2 else {"even": n})}

def verl(solution_str, **_):
    return parley("", solution_str)

def trl(completions):
    return [parley("", each) for each in completions]

def openrlhf(queries, prompts, labels):
    results = [parley("", query[-1]) for query in queries]
    logs = {key: [each.get(key) for each in results] for key in ("odd", "even", "reason")}
    return {"rewards": [1] * len(queries), "extra_logs": logs}

def named(prompt, response):
    return {"score": 0, "pred": response, "reason": "wrong"}
"""


@pytest.fixture
def rules(tmp_path):
    (tmp_path / "rules.py").write_text(RULES)
    return tmp_path / "rules.py"


@pytest.mark.parametrize("signature", ["parley", "verl", "trl", "openrlhf"])
def test_each_extra_key_is_averaged_over_the_rows_that_have_it(rules, signature):
    batch, settings = samples(*"1389"), {"function": f"{rules}:{signature}", "signature": signature}
    scores = score("rule", batch, **settings)
    metrics = RewardMix({"it": config("rule", **settings)}).combine(batch, {"it": scores}).metrics
    assert metrics["reward/it/logs/odd"] == pytest.approx(13 / 3)
    assert metrics["reward/it/logs/even"] == 8
    assert [each.reason for each in scores] == ["1 is odd", "3 is odd", None, "9 is odd"]


def test_a_rules_other_texts_join_the_reason_under_their_keys(rules):
    assert score("rule", samples("41"), function=f"{rules}:named")[0].reason == "pred: 41\nwrong"


def test_a_servers_reason_is_kept_without_the_key(monkeypatch):
    monkeypatch.setenv("REWARD_KEY", "k-123")
    reply = {"scores": [{"id": 0, "reward": 1, "reason": "good, k-123"}]}
    with RewardServer(edit=lambda _: reply) as server:
        (found,) = score("http", samples("a"), url=f"{server.url}/score", api_key_env="REWARD_KEY")
    assert found.reason == "good, [key]"


@pytest.mark.parametrize("reply", ["Clear, k-123.\nVERDICT: 7", "Clear, k-123.\nI cannot say."])
def test_a_judges_reply_is_the_reason_with_or_without_a_verdict(reply, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "k-123")
    with JudgeServer(lambda question: reply) as judge:
        settings = {"base_url": judge.base_url, "model": "m", "api_key_env": "JUDGE_KEY"}
        assert score("judge", samples("a"), **settings)[0].reason.startswith("Clear, [key].\n")


def test_a_long_reason_keeps_both_ends_and_can_be_written():
    reason = Score(1, reason="first" + "x" * 10**6 + "\ud800last").reason
    assert len(reason.encode()) <= 2000
    assert (reason[:5], reason[-5:]) == ("first", "?last")
