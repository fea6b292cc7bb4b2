"""Teachers in whole runs."""

import asyncio
import json
import pickle

import pytest
import yaml

from actors.errors import InputError
from actors.types.transcript import Row
from benchmarks.teachers.toy import Toy
from orchestrator.check import check
from orchestrator.clients.silence import Silence
from orchestrator.config.loader import load, plain
from orchestrator.config.schema import TrainConfig
from orchestrator.config.typed import build
from orchestrator.data.briefing import Briefing
from orchestrator.telemetry.report import contents
from orchestrator.telemetry.report.runs import read_runs
from tests.runs import InProcess, largest_difference, merged, tiny_settings
from tests.teachers.completions import CompletionsServer
from tests.tiny import tiny_model

LEAST = {"run": {"dir": "run"}, "data": {"train": "rows.txt"}, "policy": {"model": "small"}}
LEAST |= {"teachers": {"big": {"model": "big"}}}
RULE = {"rewards": {"r": {"kind": "rule", "function": "length"}}}


@pytest.mark.parametrize(
    ("changes", "others"),
    [
        ({}, set()),
        ({"environment": {"kind": "tools", "functions": ["a.py:b"]}}, {"environment"}),
        ({"algorithm": {"kl_coef": 0.1}}, {"reference"}),
        ({"reference": {"model": "other"}}, {"reference"}),
        (RULE, {"reference", "critic", "rewards.r"}),
    ],
)
def test_teachers_alone_start_no_critic_and_no_reference_unless_asked(changes, others):
    config = build(TrainConfig, LEAST | changes)
    assert config.roles().keys() == {"policy", "rollout", "teachers.big", *others}
    assert build(TrainConfig, plain(config)) == config


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"teachers": {"big": None}}, "rewards: there is none"),
        ({"algorithm": {"drop_ties": True}}, "algorithm.drop_ties: a group that ties"),
        ({"algorithm": {"advantage": "gae"}}, "algorithm.advantage: .* Remove `advantage: gae`"),
        ({"critic": {"lr": 0.1}}, "no reward, a critic has nothing to predict.* `critic` section"),
        ({"algorithm": {"advantage": "a.py:b", "use_critic": True}}, "use_critic: .* Remove it"),
        ({"teachers": {"big": {"base_url": "http://127.0.0.1"}}}, "big.base_url: .* needs `url`"),
        ({"teachers": {"big": {"api_key_env": "KEY"}}}, "big.api_key_env: .* needs `url`"),
        ({"teachers": {"big": {"on_error": "drop"}}}, "big.on_error: .* needs `url`"),
        ({"teachers": {"big": {"weight": 0}}}, "teachers.big.weight: must be above 0"),
        ({"teachers": {"big": {"url": "localhost"}}}, "teachers.big.url: needs an address"),
        ({"teachers": {"big": {"url": "http://127.0.0.1", "on_error": 0}}}, "Use fail or drop"),
        ({"teachers": {"big": {"url": "http://127.0.0.1", "quantize": "8bit"}}}, "no such setting"),
    ],
)
def test_settings_that_cannot_work_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        build(TrainConfig, merged(LEAST, changes))


def test_one_override_makes_a_served_teacher_local(tmp_path):
    served = {"teachers": {"big": {"url": "http://127.0.0.1/v1", "api_key_env": "KEY"}}}
    (path := tmp_path / "run.yaml").write_text(yaml.safe_dump(merged(LEAST, served)))
    local = load(TrainConfig, str(path), ["teachers.big.url=null"])
    assert local.teachers == build(TrainConfig, LEAST).teachers


def taught(folder, teachers, alone=True, **changes):
    settings = tiny_settings(folder, teachers=teachers, **changes)
    rows = ({"prompt": f"row {n}", "task": "ab"[n % 2], "hint": "the"} for n in range(4))
    (folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    if alone:
        del settings["rewards"], settings["critic"]
    return settings


@pytest.mark.parametrize(
    ("teacher", "problem"),
    [
        ({"prompt_template": "{{ solution }}"}, "teachers.t.prompt_template: 'solution' is undef"),
        ({"where": {"topic": "a"}}, "teachers.t.where: the data has no column 'topic'"),
        ({"where": {"task": "c"}}, "data.train: 4 of 4 rows pass no teacher's `where`"),
        ({"url": "http://127.0.0.1", "api_key_env": "UNSET_KEY"}, "teachers.t.api_key_env: the"),
    ],
)
def test_the_check_finds_what_a_teacher_would_fail_on(teacher, problem, tmp_path):
    settings = taught(tmp_path, {"t": {"model": tiny_model(), **teacher}})
    assert check(build(TrainConfig, settings)).problems[0].startswith(problem)


@pytest.mark.slow
def test_a_student_that_can_split_a_text_in_several_ways_converges_on_its_teacher(tmp_path):
    toy = Toy(tmp_path, "short")
    assert toy.kl(tmp_path / "student") > 0.2
    run = InProcess(toy.settings(steps=160)).finish("policy.lr=0.01")
    assert toy.kl(run.dir / "policy") < 0.02


def test_a_served_teacher_trains_as_a_local_one_and_the_nearest_step_is_the_best(tmp_path):
    teacher = {"model": tiny_model("gpt_neox", "pieces"), "prompt_template": "{{hint}} {{prompt}}"}

    def run(name, teacher):
        data = {"eval": str(tmp_path / name / "prompts.jsonl")}
        by_task = {"every": 1, "group_by": "task"}
        return InProcess(taught(tmp_path / name, {"t": teacher}, data=data, eval=by_task))

    local = run("local", teacher).finish()
    with CompletionsServer(teacher["model"]) as server:
        served = run("served", teacher | {"url": f"{server.url}/v1"}).finish()
    assert server.tokenizer.decode(server.requests[0].body["prompt"]).startswith("<s> the row")
    assert largest_difference(local.weights(), served.weights()) < 1e-4
    assert "reward/mean" not in local.lines("metrics")[0]
    assert "warning" not in local.output.replace("warning: even the best", "")

    evals = local.lines("evals")
    manifest = json.loads((local.dir / "checkpoints/step-000003/manifest.json").read_text())
    nearest = min(evals[1:], key=lambda line: line["eval/teacher_kl"])
    assert manifest["best"]["step"] == nearest["step"]
    local.stage = "eval"
    local.finish("--to", str(tmp_path / "again"))
    (again,) = map(json.loads, (tmp_path / "again/evals.jsonl").read_text().splitlines())
    assert again["eval/teacher/t/logprob"] == pytest.approx(evals[-1]["eval/teacher/t/logprob"])
    charts = contents.chart_sections(read_runs([local.dir]))
    assert "KL to t" in [chart.title for chart in charts["Learning"]]
    assert sorted(chart.title for chart in charts["Held out, by value"]) == ["a", "b"]
    low, high = sorted(again[f"eval/by/{task}/teacher_kl"] for task in "ab")
    assert low < again["eval/teacher_kl"] < high
    assert again["eval/stderr/teacher/t/kl"] == again["eval/stderr/teacher_kl"] > 0


def test_a_servers_failures_and_waits_are_shown_and_a_resume_may_change_the_teacher(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("orchestrator.clients.silence.SLOW_CALL", 0)
    folder, data = tiny_model("gpt_neox", "pieces"), {"eval": str(tmp_path / "prompts.jsonl")}
    with CompletionsServer(folder, faults=[None] * 4 + [400]) as server:
        teacher = {"model": folder, "url": f"{server.url}/v1", "on_error": "drop"}
        run = InProcess(taught(tmp_path, {"t": teacher}, data=data, eval={"every": 1}))
        assert "teachers.t has waited" in run.finish("run.steps=1").output
        run.finish("run.steps=2", "teachers.t.served_model=other")
    assert run.column("teacher/t/failures") == [1, 0]
    assert "bridge/teachers.t/overflows" not in run.lines("metrics")[0]
    manifest = json.loads((run.dir / "checkpoints/step-000002/manifest.json").read_text())
    assert (manifest["best"]["earlier"], manifest["best"]["step"]) == ([1], 2)

    def problems(**changes):
        settings = taught(tmp_path, {"t": {"model": tiny_model()}}) | changes
        preflight = check(build(TrainConfig, settings))
        preflight.compare(manifest)
        return preflight.problems

    assert problems() == []
    (refusal,) = problems(**RULE)
    assert refusal.startswith("algorithm.advantage: the run began without a critic")
    assert "reinforce++" in refusal


def test_a_briefing_reaches_the_teachers_workers():
    briefing = pickle.loads(pickle.dumps(Briefing("teachers.t", "{{hint}} {{prompt}}")))
    assert briefing.prompt("Why?", Row("Why?", {"hint": "Think."})) == "Think. Why?"


def test_a_wait_is_shown_though_another_worker_has_answered(monkeypatch):
    monkeypatch.setattr("orchestrator.clients.silence.SLOW_CALL", 0)

    async def wait():
        warned = asyncio.Future()
        silence = Silence("teachers.t", warned.set_result)
        silence.sent(["first", "second"])
        silence.answered(["first"])
        return await asyncio.wait_for(warned, 30)

    assert "teachers.t.wait_for_server" in asyncio.run(wait())


def test_rows_go_to_their_teachers_beside_rewards_a_critic_and_staleness(tmp_path):
    teachers = {
        "a": {"model": tiny_model("llama", "bpe", seed=1), "where": {"task": "a"}, "weight": 2},
        "all": {"model": tiny_model("gpt_neox", "pieces")},
    }
    settings = taught(tmp_path, teachers, alone=False, algorithm={"max_staleness": 1})
    run = InProcess(settings).finish()
    assert run.column("rollout/staleness") == [0, 1, 1]
    assert (run.column("teacher/a/samples"), run.column("teacher/all/samples")) == (
        [2] * 3,
        [4] * 3,
    )
    samples = run.lines("inspect")[-1]["samples"]
    columns = [sample["turns"][0]["actions"]["numbers"] for sample in samples]
    assert sorted("teachers.a" in each for each in columns) == [False, False, True, True]


def test_each_turn_of_an_episode_earns_its_log_ratio_to_the_weights_that_train(tmp_path):
    (tmp_path / "game.py").write_text(
        "class Game:\n    def reset(self, seed): pass\n"
        "    def step(self, text): return 'again', 0.0, False\n"
    )
    settings = taught(
        tmp_path,
        {"t": {"model": tiny_model("llama", "bpe", seed=1), "weight": 2}},
        environment={"kind": "gym", "factory": f"{tmp_path}/game.py:Game", "max_turns": 2},
        algorithm={"advantage": "reinforce++", "kl_coef": 0, "max_staleness": 1},
    )
    turns = InProcess(settings).finish().lines("inspect")[-1]["samples"][0]["turns"]
    assert len(turns) == 2
    for found in (turn["actions"]["numbers"] for turn in turns):
        assert found["sampler"] != pytest.approx(found["trainer"], abs=1e-3)
        pairs = zip(found["teachers.t"], found["trainer"], strict=True)
        assert found["advantage"] == pytest.approx([2 * (q - p) for q, p in pairs], abs=1e-3)
