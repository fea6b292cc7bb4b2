"""Staleness and dynamic sampling: the real scheduler in simulated time, and whole tiny runs."""

import asyncio
import json
from collections import defaultdict
from dataclasses import replace
from itertools import islice

import pytest

from actors.environments import EnvironmentConfig
from actors.errors import RunError
from actors.types.episode import Ask, Ended
from actors.types.score import Score
from benchmarks.scheduling.simulation import PROMPTS_AN_ENGINE, run_ahead, started
from benchmarks.scheduling.stand_ins import LOG_NORMAL, StandIn, Workload
from orchestrator.rollout import episodes
from tests.runs import InProcess, assert_same, tiny_settings
from tests.stages.simulated_time import run
from tests.tiny import tiny_model


def test_engines_stay_busy_and_the_same_responses_train_as_on_policy(tmp_path):
    on_policy, ahead = (run(run_ahead(tmp_path, 8, staleness, steps=12)) for staleness in (0, 4))
    assert on_policy.share < 0.5 < 0.9 < ahead.share
    assert 1 < ahead.oldest <= 4
    assert ahead.lengths == on_policy.lengths


def simulated(folder, steps, meddle=lambda ppo, fleet: asyncio.sleep(0), engines=2, **settings):
    async def main():
        async with started(folder, engines, steps=steps, **settings) as (ppo, fleet, _):
            meddling = asyncio.create_task(meddle(ppo, fleet))
            results = [await ppo.step(step) for step in range(1, steps + 1)]
            await meddling
            return results

    return run(main())


def prompts(results):
    return [[each.row.prompt for each in result.trained] for result in results]


def oldest(results):
    return max(result.metrics["rollout/staleness"] for result in results)


@pytest.mark.parametrize("staleness", [1, 2, 5])
def test_a_response_that_outlasts_the_bound_is_waited_for(tmp_path, staleness):
    rare = Workload(lambda seed: 1000 if seed % 97 == 0 else 1)
    results = simulated(tmp_path, 8, workload=rare, max_staleness=staleness)
    assert prompts(results) == prompts(simulated(tmp_path, 8, workload=rare))
    assert any(each.counts["policy"]["took"] == 1000 for r in results for each in r.trained)
    assert oldest(results) == staleness
    interrupted = any(result.metrics["rollout/interrupted"] for result in results)
    assert interrupted == (staleness > 1)


@pytest.mark.parametrize(("engines", "staleness"), [(1, 1), (1, 4), (3, 4)])
def test_engines_that_die_at_any_moment_cost_no_step(tmp_path, engines, staleness):
    workload = Workload(lambda seed: 1 + seed % 5, slots=8)
    settings = {"engines": engines, "workload": workload, "max_staleness": staleness}
    calm, killed = simulated(tmp_path, 8, **settings), []

    async def kill(ppo, fleet):
        for number in range(40):
            await asyncio.sleep(7.3)
            killed.append(fleet.replicas["rollout"].workers[number % engines].lose("died"))

    results = simulated(tmp_path, 8, kill, **settings)
    assert len(set(killed)) > 10
    assert prompts(results) == prompts(calm)
    assert oldest(results) <= staleness


class Game:
    """Three turns, with a while after each."""

    async def play(self, key, row, seed, policy):
        for turn in range(3):
            await policy(Ask(turn, turn - 1 if turn else None, "go"))
            await asyncio.sleep(hash((key, turn)) % 20 / 10)
        return Ended({2: 1.0})

    def clear(self):
        pass


def played(folder, monkeypatch, steps, between=lambda step, fleet: None, **settings):
    """Episodes in simulated time. Returns the engines, and those that each episode met."""
    met, generate = defaultdict(set), StandIn.generate

    def spy(engine, requests, version):
        for request in requests:
            met[request.key[:3]].add(engine)
        return generate(engine, requests, version)

    monkeypatch.setattr(StandIn, "generate", spy)
    monkeypatch.setattr(
        episodes, "_joined", lambda request, turns, _: replace(turns[0], key=request.key)
    )
    workload = Workload(lambda seed: 0.5 + seed % 7 / 4, slots=settings.pop("slots", 8))

    async def main():
        async with started(folder, workload=workload, **settings) as (ppo, fleet, _):
            rollout = ppo.pipeline.rollout
            playing = episodes.Episodes(Game(), rollout, EnvironmentConfig(), 1000)
            rollout.follow(playing)
            ppo.buffer.pipeline = replace(ppo.pipeline, episodes=playing)
            for step in range(1, steps + 1):
                await asyncio.wait_for(ppo.step(step), 5000)
                between(step, fleet)
            return [worker._host.role for worker in fleet.replicas["rollout"].workers]

    return run(main()), met


def test_an_episode_stays_with_one_engine(tmp_path, monkeypatch):
    engines, met = played(tmp_path, monkeypatch, 2, engines=3, max_staleness=2)
    assert {frozenset(each) for each in met.values()} == {frozenset([each]) for each in engines}


@pytest.mark.parametrize("wake", [0, 2, 4.6, 6])
def test_engines_that_get_a_shared_gpu_during_a_sync_do_not_wait_for_ever(
    tmp_path, monkeypatch, wake
):
    monkeypatch.setattr(StandIn, "wake", lambda self: setattr(self, "seconds", wake))
    settings = {"engines": 1, "slots": 64, "max_staleness": 2, "shared": ("rollout", "reference")}
    assert len(played(tmp_path, monkeypatch, 7, **settings)[1]) >= 7 * 32


@pytest.mark.parametrize("loading", [3, 9])
def test_a_new_engine_joins_others_that_never_pause(tmp_path, monkeypatch, loading):
    def kill(step, fleet):
        if step == 2:
            group = fleet.replicas["rollout"]
            monkeypatch.setattr(group, "_load", lambda *_: asyncio.sleep(loading, []))
            group.workers[0].lose("died")

    monkeypatch.setattr("benchmarks.scheduling.stand_ins.UPDATE", 3.5)
    (new, _), met = played(tmp_path, monkeypatch, 6, kill, engines=2, max_staleness=4)
    assert any(new in each for each in met.values())


@pytest.mark.parametrize("staleness", [0, 4])
def test_a_replacement_that_never_loads_ends_the_run_though_its_peers_work(tmp_path, staleness):
    loads = []

    async def load(worker, world):
        loads.append(await asyncio.sleep(10))
        raise worker.lose("died")

    async def kill(ppo, fleet):
        await asyncio.sleep(5)
        fleet.replicas["rollout"]._load = load
        fleet.replicas["rollout"].workers[0].lose("died")

    with pytest.raises(RunError, match=r"rollout worker 0 died \(attempts: 4"):
        simulated(tmp_path, 20, kill, max_staleness=staleness)
    assert len(loads) == 3


@pytest.mark.parametrize("staleness", [0, 1, 3])
@pytest.mark.parametrize("rounds", [2, 10])
def test_ties_are_replaced_in_data_order_and_the_bound_holds(
    tmp_path, monkeypatch, staleness, rounds
):
    def varies(prompt):
        return int(prompt) % 3 == 0

    def score(self, transcripts):
        self.seconds = 0.5
        return [Score(n * varies(each.row.prompt)) for n, each in enumerate(transcripts)]

    monkeypatch.setattr(StandIn, "score", score)
    settings = {"max_staleness": staleness, "drop_ties": True, "max_tie_rounds": rounds}
    results = simulated(tmp_path, 6, engines=1, workload=LOG_NORMAL, **settings)
    everything = simulated(tmp_path, 30, engines=1)
    line, expected = iter([p for step in prompts(everything) for p in step[::4]]), []
    for _ in results:
        seen = (next(line) for _ in range(rounds * PROMPTS_AN_ENGINE))
        expected.append(list(islice(filter(varies, seen), PROMPTS_AN_ENGINE)))
    assert [step[::4] for step in prompts(results)] == expected
    assert oldest(results) <= staleness


RULES = """
def letters(prompt, response, **columns):
    return sum("a" <= letter <= "z" for letter in response) / 8

def odd_rows(prompt, response, **columns):
    return sum(response.encode()) / 1000 if int(prompt) % 2 else 0.5

def wrong(prompt, response, **columns):
    return 0
"""


def numbered(folder, rule="letters", **changes):
    settings = tiny_settings(folder, **changes)
    (folder / "prompts.jsonl").write_text(
        "".join(json.dumps({"prompt": str(n)}) + "\n" for n in range(64))
    )
    (folder / "rules.py").write_text(RULES)
    settings["rewards"]["letters"]["function"] = f"{folder / 'rules.py'}:{rule}"
    settings["data"] |= {"shuffle": False, "prompts_per_step": 2}
    return InProcess(settings)


def test_after_a_resume_each_admitted_prompt_trains_once_within_the_bound(tmp_path):
    run = numbered(tmp_path, run={"steps": 7}, algorithm={"max_staleness": 3})
    stranger = tiny_model("llama", "bpe", seed=1)
    run.finish("algorithm.kl_budget=1e-9", f"reference.model={stranger}")
    assert len(run.column("step")) < 4, "it ends early, with later steps admitted"
    run.finish(f"reference.model={stranger}")
    assert [prompt for _, prompt, _ in run.responses()] == list(map(str, range(14)))
    assert max(run.column("rollout/staleness")) == 3
    assert run.lines("metrics")[-1]["rollout/staleness/3"] == 1
    assert 0 < run.lines("metrics")[-1]["idle/policy"] < 1


def test_an_evaluation_uses_the_weights_of_its_step_while_sampling_runs_ahead(tmp_path):
    def evaluated(name, steps):
        (held_out := tmp_path / "held-out.txt").write_text("one\ntwo\nthree\n")
        settings = {"run": {"steps": steps}, "data": {"eval": str(held_out)}, "eval": {"every": 2}}
        run = numbered(tmp_path / name, algorithm={"max_staleness": 4}, **settings).finish()
        return [line["eval/kl"] for line in run.lines("evals")]

    before, second, fourth = evaluated("long", 4)
    assert second == pytest.approx(evaluated("short", 2)[1], abs=1e-4)
    assert min(abs(second - before), abs(second - fourth)) > 1e-3


def test_dynamic_sampling_is_reproducible_over_a_resume_and_reports_what_it_dropped(tmp_path):
    def filtered(name):
        algorithm = {"drop_ties": True, "unfinished_penalty": 1}
        return numbered(
            tmp_path / name, "odd_rows", data={"samples_per_prompt": 3}, algorithm=algorithm
        )

    run = filtered("whole").finish()
    assert run.column("rollout/dropped_ties") == [2, 2, 2]
    assert [prompt for _, prompt, _ in run.responses()][::3] == list(map(str, range(12)))
    assert_same(filtered("paused").finish("run.steps=1").finish(), run)


def test_a_run_in_which_all_are_wrong_at_different_lengths_ends_with_the_cause(tmp_path):
    algorithm = {"drop_ties": True, "max_tie_rounds": 2, "unfinished_penalty": 1}
    settings = {"data": {"samples_per_prompt": 8}, "rollout": {"stop": ["e", "a", "t", " "]}}
    run = numbered(tmp_path, "wrong", algorithm=algorithm, **settings).finish(status=1)
    assert "for 3 steps, the samples of every prompt have had equal rewards" in run.output
    assert "step 1 has only 0 of 2 groups" in run.output
    assert run.column("rollout/dropped_ties") == [4, 4]
    assert min(run.column("reward/std")) > 0, "the penalty told them apart"
