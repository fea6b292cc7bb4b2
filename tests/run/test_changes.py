"""`parley set` on a run's folder. tests/jobs/test_cluster.py changes a submitted job."""

import json
import re
import shutil
import subprocess

import pytest
import yaml

from orchestrator.cluster.trainers import Rollback
from orchestrator.cluster.worker import WorkerLost
from orchestrator.jobs import change_run
from orchestrator.telemetry.report import write_report
from tests.jobs.cluster import until
from tests.operating import Operator, at_steps
from tests.runs import PARLEY, InProcess, assert_same, largest_difference, parley, tiny_settings
from tests.servers import RewardServer
from tests.tiny import tiny_model

GRPO = {"algorithm": {"advantage": "grpo", "kl_coef": 0}, "data": {"samples_per_prompt": 2}}


def lose_the_policy():
    raise Rollback(WorkerLost("policy", "policy worker 0 died"))


def changes(run):
    return [
        (each["step"], each["message"]) for each in run.lines("events") if each["kind"] == "change"
    ]


def test_a_live_change_trains_as_a_resume_with_those_settings_does(tmp_path):
    new = ["policy.lr=1e-3", "critic.lr=2e-3", "critic.head_lr=1e-2", "policy.schedule=linear"]
    new += ["rollout.temperature=0.7", "rollout.top_k=20", "algorithm.kl_coef=0.5", "run.steps=3"]
    new += ["rewards.letters.weight=-2", "checkpoint.every=2", "eval.every=2"]
    live, resumed = (
        InProcess(
            tiny_settings(
                tmp_path / name,
                run={"steps": 1},
                data={"eval": str(tmp_path / name / "prompts.jsonl")},
                algorithm={"kl_target": 0.1, "kl_horizon": 8},
                checkpoint={"keep": 3},
            )
        )
        for name in ("live", "resumed")
    )
    with Operator(live) as operator, at_steps(after_1=operator.sets(*new)):
        live.finish()
    assert_same(live, resumed.finish().finish(*new))
    assert live.column("critic/loss") == pytest.approx(resumed.column("critic/loss"), rel=1e-4)
    assert live.column("policy/lr") == pytest.approx([3e-3, 1e-3 * 2 / 3, 1e-3 / 3])
    assert live.column("kl/coef")[:2] == [0.02, 0.5]
    assert max(live.column("rollout/logprob_gap")) < 1e-4
    assert [line["step"] for line in live.lines("evals")] == [0, 1, 2, 3]
    assert {2, 3} <= set(live.saved())
    assert "step 3/3" in live.output

    [answer] = operator.answers
    assert (answer.step, len(answer.changed)) == (1, len(new))
    assert "policy.lr: 0.003 -> 0.001" in answer.changed
    assert changes(live) == changes(resumed) == [(1, "; ".join(answer.changed))]
    assert yaml.safe_load((live.dir / "config.yaml").read_text())["rollout"]["top_k"] == 20
    page = write_report([resumed.dir]).read_text()
    assert re.search(r'<line class="change[^>]*><title>From step 2: [^<]*policy\.lr', page)


@pytest.mark.parametrize(
    "ahead", [{"max_staleness": 1}, {"max_staleness": 2, "drop_ties": True}], ids=str
)
def test_no_sample_after_a_swap_has_an_old_score_and_every_prompt_trains_once(tmp_path, ahead):
    settings = tiny_settings(tmp_path, **GRPO, run={"steps": 3})
    settings["algorithm"] = settings["algorithm"] | ahead
    settings["data"] = settings["data"] | {"prompts_per_step": 2, "shuffle": False}
    run = InProcess(settings)
    with RewardServer(lambda _, response: 100 + sum(map(ord, response))) as server:
        swap = f"rewards.letters={{kind: http, url: '{server.url}/score'}}"
        with Operator(run) as operator, at_steps(after_1=operator.sets(swap)):
            run.finish()
    samples = run.lines("samples")
    assert {(line["step"], line["reward"] >= 100) for line in samples} == {
        (1, False),
        (2, True),
        (3, True),
    }
    rows = [json.loads(line)["prompt"] for line in (tmp_path / "prompts.jsonl").open()]
    assert [line["prompt"] for line in samples[::2]] == (rows * 9)[: len(samples) // 2]


def test_sent_rules_outlast_a_rollback_and_a_resume_until_the_config_says_otherwise(
    tmp_path, monkeypatch
):
    rewards = {"letters": {"normalize": True}, "short": {"kind": "rule", "function": "length"}}
    run = InProcess(tiny_settings(tmp_path, **GRPO, rewards=rewards, checkpoint={"every": 1}))
    (desk := tmp_path / "desk").mkdir()
    (desk / "rules.py").write_text("import far\ndef letters(prompt, response): return far.AWAY")
    (desk / "far.py").write_text("AWAY = 1000")
    (desk / "flat.py").write_text("def flat(prompt, response): return 3")
    monkeypatch.chdir(desk)
    with Operator(run) as operator:
        change = operator.sets(
            "rewards.letters.function=rules.py:letters",
            "rewards.short=null",
            "rewards.flat={kind: rule, function: 'flat:flat', weight: 2}",
            "policy.lr=1e-3",
        )

        def fail():
            shutil.rmtree(desk)
            monkeypatch.chdir(tmp_path)
            lose_the_policy()

        with at_steps(after_1=change, before_2=fail):
            run.finish("policy.lr=2e-3")
    assert "recovery" in [event["kind"] for event in run.lines("events")]
    assert "idle/rewards.short" not in run.lines("metrics")[-1]

    shutil.rmtree(run.dir / "files")  # As when only the records came back from a bucket.
    (tmp_path / "rules.py").unlink()
    run.finish("policy.lr=2e-3", "run.steps=4")
    assert "From `parley set`: policy.lr: 0.002 -> 0.001" in run.output
    run.finish("policy.lr=5e-4", "run.steps=5")
    assert run.column("policy/lr") == [2e-3, 1e-3, 1e-3, 1e-3, 5e-4]
    # Against the old rule's mean and deviation, 1000 would not come to 0.
    assert run.column("reward/mean")[1:] == [6, 6, 6, 6]
    assert run.column("reward/letters")[1:] == [1000] * 4
    assert changes(run)[1:] == [
        (3, "run.steps: 3 -> 4"),
        (4, "run.steps: 4 -> 5; policy.lr: 0.001 -> 0.0005"),
    ]


def test_changes_that_are_removed_from_checkpoint_uri_do_not_come_back(tmp_path):
    checkpoint = {"uri": str(store := tmp_path / "store")}
    run = InProcess(tiny_settings(tmp_path, **GRPO, run={"steps": 1}, checkpoint=checkpoint))
    with Operator(run) as operator, at_steps(after_1=operator.sets("policy.lr=1e-3")):
        run.finish()
    (store / "changes.json").unlink()
    run.finish("run.steps=2")
    assert run.column("policy/lr") == [3e-3, 3e-3]
    assert not (store / "changes.json").exists()


def test_a_refused_change_names_its_cause_and_leaves_no_trace(tmp_path, monkeypatch):
    run, undisturbed = (InProcess(tiny_settings(tmp_path / name, **GRPO)) for name in "ab")
    (bad := tmp_path / "bad.py").write_text(
        "def raises(prompt, response): return 1 / 0\ndef words(prompt, response): return 'many'"
    )
    (tmp_path / "torn.py").write_text("def f(:")
    (tmp_path / "lacking.py").write_text("import no_such_module\ndef f(prompt, response): return 1")
    monkeypatch.setenv("REWARD_PATH", "hunter2")

    def try_all():
        operator, function = Operator(run), "rewards.letters.function"
        with RewardServer() as server:
            hidden = f"rewards.new={{kind: http, url: '{server.url}/${{oc.env:REWARD_PATH}}'}}"
            assert "404" in (refusal := operator.refusal(hidden))
        assert "hunter2" not in refusal
        for cause, *overrides in [
            ("ZeroDivisionError", f"{function}={bad}:raises"),
            ("could score none", f"{function}={bad}:words", "rewards.letters.on_error=0"),
            ("does not define 'f'", f"{function}={bad}:f"),
            ("line 1 is not valid Python", f"{function}={tmp_path}/torn.py:f"),
            ("no_such_module", f"{function}={tmp_path}/lacking.py:f"),
            ("there is no file", f"{function}=nowhere.py:f"),
            ("wait_for_server", f"rewards.new={{kind: http, url: '{server.url}/score'}}"),
            ("rewards.leters: there is none", "rewards.leters=null"),
            ("rewards: there is none", "rewards.letters=null"),
            ("policy.zero_stage: this cannot change", "policy.zero_stage=3"),
            ("takes a new run", "policy.model=another"),
            ("takes a new run", "policy.lora.rank=2"),
            ("rollout.workers: this cannot change", "rollout.workers=2"),
            ("critic.lr: this run has no critic", "critic.lr=1"),
            ("algorithm.kl_coef: going to or from 0", "algorithm.kl_coef=0.1"),
            ("run.steps: step 1 is done already", "run.steps=1"),
            ("rollout.top_p: must be at most 1", "rollout.top_p=2"),
            ("no such setting", "rewards.letters.api_key=hunter2"),
        ]:
            assert cause in operator.refusal("policy.lr=1", *overrides)
        assert change_run(run.dir, ["policy.lr=0.003"]).changed == []

    with at_steps(after_1=try_all):
        run.finish()
    assert largest_difference(run.weights(), undisturbed.finish().weights()) == 0
    assert run.lines("metrics")[-1].keys() == undisturbed.lines("metrics")[-1].keys()
    assert not run.lines("events")
    kept = [path for path in (run.log, *run.dir.rglob("*")) if path.is_file()]
    assert not [path for path in kept if b"hunter2" in path.read_bytes() or path.suffix == ".py"]
    assert not list(run.dir.glob(".change-*"))


def test_a_change_whose_sender_has_gone_is_dropped_and_holds_up_no_other(tmp_path):
    run = InProcess(tiny_settings(tmp_path, **GRPO, run={"steps": 2}))

    def withdraw(override, is_open):
        with subprocess.Popen([*PARLEY, "set", run.dir, override]) as sender:
            until(is_open, sender.poll)
            sender.kill()

    def change_ones_mind():
        with RewardServer(faults=["stall"] * 99) as server:
            silent = f"rewards.new={{kind: http, url: '{server.url}/score', request_timeout: 900}}"
            withdraw(silent, lambda: server.requests)
            withdraw("policy.lr=1", lambda: "After this step" in run.output)
        operator.sets("checkpoint.every=7")()

    with Operator(run) as operator, at_steps(after_1=change_ones_mind):
        run.finish()
    assert run.output.count("A change was withdrawn") == 2
    assert changes(run) == [(1, "checkpoint.every: 10 -> 7")]

    (run.dir / "changes.json").write_text('{"count": 1, "settings": [')
    assert "changes.json: what `parley set` changed" in run.finish(status=2).output


def test_a_reward_model_is_replaced_by_another_and_the_run_still_resumes(tmp_path):
    first, second = (tiny_model(family, labels=1) for family in ("llama", "gpt_neox"))
    rewards = {"model": {"kind": "model", "model": first}}
    run = InProcess(tiny_settings(tmp_path, **GRPO, rewards=rewards, run={"steps": 2}))
    with (
        Operator(run) as operator,
        at_steps(after_1=operator.sets(f"rewards.model.model={second}")),
    ):
        run.finish()
    run.finish("run.steps=3")
    assert f"rewards.model.model: {first} -> {second}" in run.output


def test_supervised_training_takes_a_rate_and_more_steps(tmp_path):
    (rows := tmp_path / "rows.jsonl").write_text('{"prompt": "a", "response": "b c"}\n' * 2)
    data = {"train": str(rows), "batch_size": 2}
    live, resumed = (
        InProcess(
            {"model": tiny_model(), "data": data, "run": {"dir": str(tmp_path / name), "steps": 1}},
            "sft",
        )
        for name in ("live", "resumed")
    )

    def change():
        assert "data.batch_size: this cannot" in operator.refusal("data.batch_size=1")
        operator.sets("lr=0.01", "run.steps=2")()

    with Operator(live) as operator, at_steps(after_1=change):
        live.finish()
    resumed.finish().finish("lr=0.01", "run.steps=2")
    assert live.column("lr") == [1e-5, 0.01]
    assert largest_difference(live.weights("model"), resumed.weights("model")) < 1e-6
    assert "no run is alive in" in parley("set", live.dir, "lr=1", status=2).stderr
