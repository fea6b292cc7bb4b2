"""What each kind of rewarder gets of tools, reasoning and a prefill."""

import re

from actors.bridge import Row, Transcript
from actors.rewards.queries import QueryReader
from orchestrator.rewarding.protocols import routes
from tests.bridge.real_templates import call, tool
from tests.bridge.vocabularies import chat
from tests.rewards.samples import Episode, score, values
from tests.servers import JudgeServer, RewardServer

PROMPT = [
    *chat("Rain?"),
    {"role": "assistant", "content": "", "tool_calls": [call("weather", "Oslo")]},
    {"role": "tool", "content": "wet", "tool_call_id": "abc123xyz"},
]
TURN = {"role": "assistant", "content": "Yes", "reasoning_content": "It is wet"}
SAMPLE = Transcript.of(Row(PROMPT, tools=[tool("weather")]), TURN)
RULES = """
def own(prompt, response, reasoning_content=""):
    return 100 * len(reasoning_content) + len(response)

def trl(completions):
    return [own("", turn["content"], turn["reasoning_content"]) for (turn,) in completions]
"""


def test_a_rule_gets_the_answer_and_the_reasoning_apart(tmp_path):
    (rules := tmp_path / "rules.py").write_text(RULES)
    assert values(score("rule", [SAMPLE], function=f"{rules}:own")) == [903]
    assert values(score("rule", [SAMPLE], function=f"{rules}:trl", signature="trl")) == [903]


def test_a_server_gets_the_whole_conversation_and_serve_reads_it_back():
    with RewardServer() as server:
        assert values(score("http", [SAMPLE], url=f"{server.url}/score")) == [3]
    (sent,) = server.requests[0].body["samples"]
    assert (sent["response"], sent["reasoning_content"]) == ("Yes", "It is wet")
    (read,) = routes(QueryReader())["/score"].read({"samples": [sent]})
    assert (read.row.prompt, read.row.tools, read.message) == (PROMPT, [tool("weather")], TURN)


def judged(sample, rubric=None):
    """The text inside each of the fences that the judge is sent."""
    with JudgeServer(lambda question: 1) as judge:
        values(score("judge", [sample], base_url=judge.base_url, model="m", rubric=rubric))
    question = judge.requests[0].body["messages"][1]["content"]
    return dict(re.findall(r"(?s)<(\w+)-\w{12}>\n(.*?)\n</\1-", question))


def test_a_judge_sees_tools_and_calls_and_the_reasoning_only_if_its_rubric_asks():
    usual = judged(SAMPLE)
    assert (list(usual), usual["response"]) == (["prompt", "response"], "Yes")
    assert all(part in usual["prompt"] for part in ("Looks it up", "Oslo", "tool: wet"))
    assert judged(SAMPLE, "Sound? {{ reasoning_content }}")["reasoning_content"] == "It is wet"


def test_a_judge_grades_a_prefill_and_its_continuation_as_one_response():
    sample = Transcript.of(Row(chat("Rain?", "I think")), " so")
    assert judged(sample) == {"prompt": "user: Rain?", "response": "I think so"}


EPISODE = Episode.messages
EPISODE_RULES = """
def own(prompt, response, messages):
    return {"score": 1, "reason": repr((prompt, response, messages))}

def unnamed(prompt, response, **columns):
    return len(columns)

def trl(completions, messages):
    return [own("", *each) for each in zip(completions, messages)]
"""


def test_a_rule_that_names_messages_gets_the_whole_conversation(tmp_path):
    (rules := tmp_path / "rules.py").write_text(EPISODE_RULES)
    (single,) = score("rule", [Transcript(Row("Guess."), b"3")], function=f"{rules}:own")
    assert single.reason == repr(("Guess.", "3", EPISODE[:2]))
    episode = Episode(Row(EPISODE[:1]), b"7")
    assert values(score("rule", [episode], function=f"{rules}:unnamed")) == [0]
    (own,) = score("rule", [episode], function=f"{rules}:own")
    assert own.reason == repr((EPISODE[:1], "7", EPISODE))
    (trl,) = score("rule", [episode], function=f"{rules}:trl", signature="trl")
    assert trl.reason == repr(("", EPISODE[1:], EPISODE))


def test_servers_and_judges_see_every_turn_of_an_episode():
    episode, before = Episode(Row("Guess."), b"7"), "user: Guess.\nassistant: 3\nuser: Higher."
    with RewardServer() as server:
        score("http", [episode], url=f"{server.url}/score")
        score("http", [episode], url=f"{server.url}/get_reward", protocol="openrlhf")
    ours, theirs = (request.body for request in server.requests)
    assert (ours["samples"][0]["prompt"], ours["samples"][0]["response"]) == (EPISODE[:3], "7")
    assert theirs["query"] == [f"{before}\nassistant: 7"]
    assert judged(episode) == {"prompt": before, "response": "7"}
