import asyncio
import io
import json

import pytest

from actors.config import TextConfig
from actors.errors import InputError, RunError
from actors.rewards import Rewarder, RewarderConfig, Score
from orchestrator.config.data import PromptConfig
from orchestrator.rewarding.local import Lane
from orchestrator.rewarding.score import score_file
from tests.rewards.samples import config, samples
from tests.servers import JudgeServer, RewardServer


@pytest.fixture
def run(tmp_path):
    def score_rows(rows, **configs):
        lines = [json.dumps({"prompt": "Q: ", **row}) for row in rows]
        (tmp_path / "rows.jsonl").write_text("\n".join(lines))
        score_file(configs, f"{tmp_path}/rows.jsonl", out := io.StringIO())
        return [json.loads(line) for line in out.getvalue().splitlines()]

    return score_rows


def test_each_row_gets_the_weighted_sum_and_every_score(run):
    with RewardServer() as server, JudgeServer(lambda text: 7) as judge:
        lines = run(
            [{"response": "42", "label": "42", "task": "sum"}, {"response": "", "task": "chat"}],
            exact=config("rule", function="exact_match", where={"task": "sum"}, weight=100),
            remote=config("http", url=f"{server.url}/score", normalize=True),
            judge=config("judge", base_url=judge.base_url, model="m", weight=0.5),
        )
    assert lines == [
        {"reward": 105.5, "rewards": {"exact": 1, "remote": 2, "judge": 7}},
        {"reward": 3.5, "rewards": {"exact": None, "remote": 0, "judge": 7}},
    ]


def test_a_file_of_several_chunks_keeps_its_order(run):
    lines = run([{"response": "x" * n} for n in range(600)], n=config("rule", function="length"))
    assert [line["reward"] for line in lines] == list(range(600))


def test_a_prompt_that_looks_like_markup_is_scored_without_the_policys_files(tmp_path, capsys):
    (rows := tmp_path / "rows.jsonl").write_text('{"prompt": "[Algebra] 1+1?", "response": "2"}')
    rewards, policy = {"n": config("rule", function="length")}, TextConfig(model=str(tmp_path))
    score_file(rewards, str(rows), out := io.StringIO(), policy=policy)
    assert json.loads(out.getvalue())["reward"] == 1
    assert "prompts in chat markup stay text" in capsys.readouterr().err


def test_a_prompt_template_that_fits_no_row_gets_a_warning(tmp_path, capsys):
    (rows := tmp_path / "rows.jsonl").write_text('{"prompt": "1+1?", "response": "2"}')
    for template, warns in (("Q: {{ prompt }}", False), ("Q: {{ promt }}", True)):
        data = PromptConfig(prompt_template=template)
        score_file({"n": config("rule", function="length")}, str(rows), io.StringIO(), data)
        assert ("applies to no row" in capsys.readouterr().err) == warns


def test_a_row_that_fails_stops_the_command_or_says_why_it_is_dropped(run):
    rows = [{"response": "a", "label": "a"}, {"response": "b"}]
    with pytest.raises(RunError, match=r"rewards\.exact could not score .*rows\.jsonl \w+ 2"):
        run(rows, exact=config("rule", function="exact_match"))
    _, dropped = run(rows, exact=config("rule", function="exact_match", on_error="drop"))
    assert dropped["reward"] is None
    assert "no label" in dropped["error"]


def test_a_filter_on_a_column_that_the_file_lacks_is_refused_and_not_scored_as_zero(run):
    with pytest.raises(InputError, match="no column 'tsk'"):
        run(
            [{"response": "a", "task": "x"}],
            n=config("rule", function="length", where={"tsk": "x"}),
        )


def test_every_rewarder_is_checked_before_any_loads(run):
    with pytest.raises(InputError, match=r"(?s)rewards\.a\.args.*rewards\.b\.function"):
        run([{"response": "a"}], a=config("rule", function="regex"), b=config("rule", function="x"))


@pytest.mark.parametrize(
    ("independent", "last", "calls"),
    [(True, "3", ["123"]), (False, "3", ["1", "23"]), (True, "!", ["12!", "1", "2!"])],
)
def test_waiting_requests_share_a_call_where_that_is_safe(independent, last, calls):
    class Digits(Rewarder):
        def score(self, transcripts):
            seen.append("".join(each.text for each in transcripts))
            return [Score(int(each.text)) for each in transcripts]

    async def two_clients():
        asked = lane.score(samples("1")), lane.score(samples("2", last))
        return await asyncio.gather(*asked, return_exceptions=True)

    seen, Digits.independent = [], independent
    lane = Lane(Digits("digits", RewarderConfig()))
    first, second = asyncio.run(two_clients())
    lane.close()
    assert (seen, first) == (calls, [Score(1)])
    assert isinstance(second, ValueError) if last == "!" else second == [Score(2), Score(3)]
