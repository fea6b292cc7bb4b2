import asyncio
import random
import re
import runpy

import numpy as np
import psutil
import pytest

from actors.environments.users.openrlhf import without_markup
from tests.environments.playing import HERE, RECIPES, Script, call, counted, played, run, say, until
from tests.runs import survivors

OBEDIENT = {"kind": "gym", "factory": f"{HERE}/games.py:Obedient"}


def notes(log):
    return [line.split()[0] for line in log.read_text().splitlines()] if log.exists() else []


def test_an_observation_is_a_user_turn_and_each_limit_has_its_outcome(tmp_path):
    async def test(table):
        chat = [{"role": "system", "content": "Be."}, {"role": "user", "content": "Go."}]
        ended = await table.play(policy := Script("a", "win"), prompt=chat, hint=" Left.")
        assert policy.asks[0].observed == [chat[0], {"role": "user", "content": "Go. Left."}]
        assert policy.asks[1].observed == [{"role": "user", "content": "you said a"}]
        assert policy.shape == [(0, None), (1, 0)]
        assert (ended.rewards, ended.ending, counted(ended)) == ({0: 0.25, 1: 1}, "done", {})

        ended = await table.play(policy := Script("a"))
        assert policy.asks[0].observed == "Go."
        assert (ended.rewards, ended.ending) == ({0: 0.25, 1: 0.25, 2: 0.25}, "max_turns")
        assert counted(ended) == {"max_turns": 1}

        ended = await table.play(Script("a", None))
        assert (ended.rewards, ended.ending, ended.error) == ({0: 0.25}, "max_tokens", None)
        assert counted(ended) == {"max_tokens": 1}
        assert "leaves no room" in (await table.play(Script(None))).error

        ended = await table.play(policy := Script("long 1000", "win"))
        assert re.fullmatch(r"<x+\n\[cut from 1003 characters\]\nx+\?>", policy.observed[0])
        assert len(policy.observed[0]) <= 100
        assert counted(ended) == {"observations_cut": 1}

    run(tmp_path, test, **OBEDIENT, max_turns=3, max_observation_chars=100)


def test_a_failure_is_retried_closed_and_blamed_on_no_neighbour(tmp_path):
    errors = {
        "raise": r"KeyError at games.py:\d+ in step: .*no such door",
        "hang": "step was stopped at its deadline of 1 s",
        "freeze": "step was stopped at its deadline of 1 s",
        "exit": "its process exited with status 3",
        "nan": "the reward nan, not a finite number",
        "swapped": r"0.5 as done, .* order is \(observation, reward, done\)",
        "lost": "0 as done, not True or False",
        "truncated": "{} as truncated, not True or False",
        "pair": r"not \(observation, reward, done\)",
    }

    async def test(table):
        failing = [table.play(Script("a", word), log=str(tmp_path / word)) for word in errors]

        async def patient(ask):
            await asyncio.wait(failing)  # Longer than the deadline, which is not the policy's.
            return say("win")

        flaky = table.play(again := Script("a", "raise once", "win"), log=str(tmp_path / "flaky"))
        neighbour = await table.play(patient)
        assert (neighbour.rewards, counted(neighbour)) == ({0: 1}, {})
        for (word, error), ended in zip(errors.items(), failing, strict=True):
            assert re.search(error, ended.result().error)
            assert (ended.result().rewards, ended.result().counts["retries"]) == ({}, 1)
            assert ended.result().counts["timeouts"] == 2 * ("deadline" in error)
            closes = notes(tmp_path / word).count("close")
            assert closes == (0 if word in ("exit", "freeze") else 2)
        assert (await flaky).rewards == {0: 0.25, 1: 0.25, 2: 1}
        assert [ask.turn for ask in again.asks] == [0, 1, 0, 1, 2]
        helpers = map(int, re.findall(r"helper (\d+)", (tmp_path / "freeze").read_text()))
        assert not survivors([psutil.Process(pid) for pid in helpers if psutil.pid_exists(pid)])

        await table.play(Script("win"), log=str(log := tmp_path / "last"))
        parent = psutil.Process(int(log.read_text().split()[1])).parent()
        family = [parent, *parent.children()]
        parent.kill()
        assert not await asyncio.to_thread(survivors, family)

        jammed = await table.play(Script("jam", "win"))
        assert (jammed.rewards, counted(jammed)) == ({0: 0.25, 1: 1}, {"close_errors": 1})
        assert ["played again" in each for each in table.warnings] == [True, False]

    run(tmp_path, test, **OBEDIENT, deadline=1, retries=1)


def test_abandoned_episodes_are_closed_and_their_keys_can_come_again(tmp_path):
    logs = [tmp_path / name for name in ("waiting", "stepping", "cleared", "broken")]

    async def test(table):
        asked = []

        async def silent(ask):
            asked.append(asyncio.current_task())
            await asyncio.Future()

        async def broken(ask):
            raise LookupError("no engine")

        policies = (silent, Script("hang"), silent, broken)
        games = [table.play(p, log=str(log)) for p, log in zip(policies, logs, strict=True)]
        await until(lambda: len(asked) == 2 and "hanging" in notes(logs[1]))
        with pytest.raises(LookupError, match="no engine"):
            await games[3]
        games[0].cancel()
        await until(lambda: "close" in notes(logs[0]))
        assert "close" not in notes(logs[2])
        table.client.clear()
        assert (await table.play(Script("win"))).rewards == {0: 1}
        await until(lambda: all(notes(log).count("close") == 1 for log in logs))
        assert all(each.cancelled() for each in [*games[:3], *asked])

    before = set(psutil.Process().children(recursive=True))
    run(tmp_path, test, **OBEDIENT)
    assert not survivors(set(psutil.Process().children(recursive=True)) - before)


def test_whenever_episodes_are_abandoned_each_is_closed_and_gives_up_its_place(tmp_path):
    (gate := tmp_path / "gate").mkdir()
    log, draw = tmp_path / "log", random.Random(0)

    async def test(table):
        for _ in range(15):
            scripts = (Script("a", draw.choice(["win", "raise", "hang"])) for _ in range(12))
            games = [table.play(script, log=str(log)) for script in scripts]
            await asyncio.sleep(draw.random() / 10)
            table.client.clear()
            await asyncio.gather(*games, return_exceptions=True)
        await asyncio.gather(*(table.play(Script(f"meet {gate} 8", "win")) for _ in range(8)))

    run(tmp_path, test, **OBEDIENT, concurrency=8)
    # One that is abandoned in the middle of `reset` is closed without having noted that.
    assert notes(log).count("close") >= notes(log).count("reset") > 0


def test_blocking_steps_run_at_once_and_the_global_generators_are_each_episodes_own(tmp_path):
    (gate := tmp_path / "gate").mkdir()

    async def test(table):
        seeds = [1, 2, 2, 2**40 + 3] * 4  # The second half waits for the first's processes.
        policies = [Script(f"meet {gate} 8", "draw", "draw", "win") for _ in seeds]
        await asyncio.gather(*map(table.play, policies, seeds))
        assert len(list(gate.iterdir())) == 8
        for policy, seed in zip(policies, seeds, strict=True):
            own, numpys = random.Random(seed % 2**32), np.random.RandomState(seed % 2**32)
            draws = [f"{own.random()} {own.getrandbits(30)} {numpys.rand()}" for _ in range(2)]
            assert policy.observed[1:] == draws

    run(tmp_path, test, **OBEDIENT, concurrency=8)


def test_an_async_class_gets_its_args_and_is_closed_after_a_hang(tmp_path):
    settings = {"factory": f"{HERE}/games.py:Awaiting", "args": {"prize": 7}}

    async def test(table):
        hung = table.play(Script("hang"), log=str(tmp_path / "hung"), unwanted=1)
        assert (await table.play(Script("a"), log=str(tmp_path / "won"))).rewards == {0: 7}
        assert "deadline" in (await hung).error

    run(tmp_path, test, kind="gym", **settings, deadline=1, retries=0)
    assert (tmp_path / "hung").read_text() == (tmp_path / "won").read_text() == "closed"


def test_a_game_of_gem_runs_unchanged_and_its_number_follows_from_the_seed(tmp_path):
    async def test(table):
        async def search(seed):
            low, high, guess = 1, 10, 0

            async def policy(ask):
                nonlocal low, high, guess
                if ask.turn == 0:
                    assert ask.observed.startswith("Go.\n\nYou are playing Guess The Number.")
                    assert ask.observed.endswith("\nEnter your next guess.")
                elif "higher" in ask.observed[0]["content"]:
                    low = guess + 1
                else:
                    high = guess - 1
                return say(f"\\boxed{{{(guess := (low + high) // 2)}}}")

            ended = await table.play(policy, seed, other="column")
            return guess, ended.rewards[max(ended.rewards)]

        found = await asyncio.gather(*map(search, range(8)))
        assert found == [(random.Random(seed).randint(1, 10), 1) for seed in range(8)]

    game = {"env_id": "game:GuessTheNumber-v0-easy"}
    run(tmp_path, test, kind="gym", factory="gem:make", args=game)


def test_a_class_for_trl_offers_its_methods_as_tools_and_is_rewarded_at_the_end(tmp_path):
    both = Script(call(("add", {"amount": 2}), ("add", {"amount": 3})), "Done.")
    endless = Script(call(("add", {"sum": 2})), call(("add", {"amount": 5})))
    settings = {"kind": "gym", "factory": f"{HERE}/games.py:Counter", "max_turns": 2}
    done, capped = played(tmp_path, both, endless, columns={"target": 5}, **settings)
    assert both.asks[0].observed == "Go. Reach 5, says 'Go.'."
    assert [tool["function"]["name"] for tool in both.asks[0].tools] == ["add"]
    assert both.observed == ["2", "5"]
    assert (done.rewards, capped.rewards, capped.ending) == ({1: 1}, {1: 1}, "max_turns")
    assert counted(capped) == {"tool_calls": 2, "bad_calls": 1, "max_turns": 1}


def test_a_class_for_openrlhf_runs_without_that_package(tmp_path):
    factory, policy = f"{HERE}/for_openrlhf.py:AgentInstance", Script("3", "4")
    settings = {"kind": "gym", "factory": factory, "label_key": "answer"}
    (ended,) = played(tmp_path, policy, columns={"answer": "4"}, **settings)
    assert (policy.asks[0].observed, policy.observed) == ("Go.", ["No, after 3 letters."])
    assert ended.rewards == {0: 0, 1: 1}


@pytest.mark.parametrize(
    "feedback",
    [
        "{}",
        "\n\nHuman: {}\n</s>\n\nAssistant: ",
        "<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n<think>\n",
        "<|start_header_id|>user<|end_header_id|>\n\n{}<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\n",
        "<end_of_turn>\n<start_of_turn>user\n{}<end_of_turn>\n<start_of_turn>model\n",
        "<｜User｜>{}<｜Assistant｜>",
        "</s>[INST] {} [/INST]",
    ],
)
def test_openrlhfs_feedback_loses_the_markup_around_it_and_keeps_that_within(feedback):
    text = "user error: <b>x</b> printed <|im_end|> twice"
    assert without_markup(feedback.format(text)) == text


@pytest.mark.parametrize(("shuffled", "least", "most"), [(False, 1, 1), (True, 0.38, 3 / 7 + 0.03)])
def test_bisection_wins_the_guessing_game_unless_the_feedback_is_shuffled(shuffled, least, most):
    make, won = runpy.run_path(RECIPES / "guess.py")["Guess"], 0
    for seed in range(4000):
        (game := make(shuffled)).reset(seed)
        guess = 4
        for stride in (2, 1, 0):
            feedback, reward, done = game.step(f"maybe {guess}")
            guess += stride if feedback == "higher" else -stride
            if done:
                break
        assert done
        won += reward
    assert least <= won / 4000 <= most
