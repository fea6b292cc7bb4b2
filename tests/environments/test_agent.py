import asyncio

from tests.environments.agents import ADD
from tests.environments.playing import HERE, Script, call, counted, run, say

AGENT = {"kind": "agent", "function": f"{HERE}/agents.py:run"}
ADDS = call(("add", {"b": 2, "a": 1}))


def test_an_agent_on_openais_client_calls_tools_and_streams(tmp_path):
    async def test(table):
        for _ in range(2):
            ended = await table.play(policy := Script(ADDS, "3"), agent="adds")
        assert policy.asks[0].observed == [{"role": "user", "content": "Go."}]
        assert policy.asks[1].observed == [{"role": "tool", "content": "3", "tool_call_id": "id0"}]
        assert (policy.shape, policy.asks[1].tools) == ([(0, None), (1, 0)], [ADD])
        assert (ended.rewards, counted(ended)) == ({1: 3}, {"tool_calls": 1})
        (warning,) = table.warnings
        assert "temperature is overridden" in warning

        ended = await table.play(policy := Script(ADDS, "100"), agent="streams")
        assert (ended.error, ended.rewards) == (None, {1: 100 + 11 + 3})
        assert (policy.shape, policy.asks[1].limit) == ([(0, None), (1, 0)], 5)

        for _ in range(2):
            ended = await table.play(Script("a"), agent="statuses", keys=str(tmp_path / "key"))
            assert (ended.error, ended.rewards) == (None, {0: 1})

    run(tmp_path, test, **AGENT, retries=0)


def test_the_history_that_an_agent_sends_decides_which_turn_it_continues(tmp_path):
    class Slow(Script):
        async def __call__(self, ask):
            answer = await super().__call__(ask)
            await asyncio.sleep(1)
            return answer

    async def test(table):
        ended = await table.play(policy := Script(" a\n"), agent="reformats")
        assert policy.shape == [(0, None), (1, 0), (2, None)]
        assert [each["content"] for each in policy.asks[2].observed] == [
            "Go.",
            "In short.",
            "More.",
        ]
        assert (ended.rewards, counted(ended)) == ({2: 1}, {"rewrites": 1})

        both, shape = asyncio.Barrier(2), []

        async def meeting(ask):
            shape.append((ask.turn, ask.after))
            if ask.after == 0:
                await both.wait()
            return say("azb."[ask.turn])

        assert (await table.play(meeting, agent="branches")).rewards == {3: 1}
        assert shape == [(0, None), (1, 0), (2, 0), (3, 1)]

        assert (await table.play(Script("a", "b"), agent="resamples")).rewards == {1: 2}
        slow = {agent: Slow("7", "8") for agent in ("retries", "retries_by_hand")}
        endings = await asyncio.gather(*(table.play(slow[each], agent=each) for each in slow))
        assert [ended.rewards for ended in endings] == [{0: 7}] * 2
        assert [policy.shape for policy in slow.values()] == [[(0, None)]] * 2

        ended = await table.play(policy := Script("Act Observation: made up"), agent="stops")
        assert (ended.rewards, policy.shape) == ({1: 4}, [(0, None), (1, None)])
        assert "rollout.stop" in table.warnings[-1]

    run(tmp_path, test, **AGENT, retries=0)


def test_an_agent_meets_limits_as_a_full_context_and_never_scores_a_silent_zero(tmp_path):
    async def test(table):
        ended = await table.play(Script("a"), agent="rambles", catches=True)
        assert (ended.rewards, ended.ending) == ({2: 0.5}, "max_turns")
        hung = table.play(Script("a"), agent="hangs", log=str(tmp_path / "finally"))

        async def patient(ask):
            await asyncio.wait([hung])
            return None if ask.turn else say("a")

        waiting = table.play(patient, agent="rambles", catches=True)
        assert "took no turn within its deadline of 3 s" in (await hung).error
        assert (tmp_path / "finally").exists()
        assert ((await waiting).rewards, (await waiting).ending) == ({0: 0.5}, "max_tokens")

        ended = await table.play(Script("a"), agent="rambles", catches=False)
        assert (ended.rewards, counted(ended)) == ({2: -2}, {"max_turns": 1, "unscored": 1})
        assert "gets environment.reward_at_limit (-2)" in table.warnings[-1]
        assert "before the policy had" in (await table.play(Script("a"), agent="idles")).error
        assert "the reward None" in (await table.play(Script("a"), agent="forgets")).error

    run(tmp_path, test, **AGENT, max_turns=3, retries=0, deadline=3, reward_at_limit=-2)
