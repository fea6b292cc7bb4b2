"""Whole runs through the real command."""

import ipaddress
import json
import re
import shutil
import socket
from pathlib import Path
from statistics import fmean

import httpx
import psutil
import pytest
import torch
import transformers
from prometheus_client.parser import text_string_to_metric_families

from orchestrator.telemetry.loggers.prometheus import series
from tests.runs import RULES, Run, command, parley, survivors, tiny_settings
from tests.servers import JudgeServer, RewardServer
from tests.tiny import tiny_model

KEY = "sk-only-in-the-environment"
STEPS = 30
ROOT = Path(__file__).parents[2]
HOLDING = """
import pathlib, time

def held(prompt, response):
    here = pathlib.Path(__file__).parent
    while (here / "hold").exists() and any(
        metrics.read_text().count("\\n") == 3 for metrics in here.glob("*/metrics.jsonl")
    ):
        time.sleep(0.05)
    return letters(prompt, response)
"""


def endpoints(processes):
    """Every address that the processes listen on or talk to."""
    found = set()
    for process in processes:
        try:
            sockets = process.net_connections()
        except psutil.NoSuchProcess:
            continue
        found |= {end.ip for each in sockets for end in (each.laddr, each.raddr) if end}
    return {ipaddress.ip_address(address.removeprefix("::ffff:")) for address in found}


def scrape_in_a_long_step(port):
    """Parley's samples, once its step has lasted for longer than Ray remembers a gauge."""
    text = httpx.get(f"http://127.0.0.1:{port}/metrics", timeout=60, trust_env=False).text
    ours = "\n".join(line for line in text.splitlines() if line.startswith("ray_parley_"))
    samples = [each for family in text_string_to_metric_families(ours) for each in family.samples]
    values = {each.name: each.value for each in samples}
    waited = values.get("ray_parley_seconds_since_step", 0) > 3
    return samples if waited and values["ray_parley_step"] == 3 else None


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    """One run with three vocabularies, every kind of rewarder, and evaluation."""
    folder = tmp_path_factory.mktemp("learned")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with RewardServer(fault_rate=0.1, key=KEY) as server, JudgeServer(key=KEY) as judge:
        light = {"weight": 0.001}
        remote = light | {"api_key_env": "TEST_KEY"}
        settings = tiny_settings(
            folder,
            run={
                "steps": STEPS,
                "dir": f"{folder}/été",
                "loggers": ["prometheus"],
                "metrics_port": port,
            },
            data={
                "prompts_per_step": 8,
                "samples_per_prompt": 4,
                "eval": f"{folder}/prompts.jsonl",
            },
            policy={"lr": 1e-2},
            rollout={"engine": "auto", "ignore_eos": True},
            algorithm={"epochs": 2, "minibatches": 2, "kl_coef": 0.001, "critic_warmup_steps": 1},
            checkpoint={"every": 10, "keep": 1},
            rewards={
                "letters": {"function": f"{folder}/rules.py:held"},
                "model": light | {"kind": "model", "model": tiny_model("bert", "wordpiece", 1)},
                "http": remote | {"kind": "http", "url": f"{server.url}/score"},
                "judge": remote | {"kind": "judge", "base_url": judge.base_url, "model": "judge"},
            },
        )
        (folder / "rules.py").write_text(RULES + HOLDING)
        (folder / "hold").touch()
        run = Run(settings).start(TEST_KEY=KEY, RAY_metrics_report_interval_ms="1000")
        run.reach(3)
        run.scraped = run.until(lambda: scrape_in_a_long_step(port), pause=1)
        (folder / "hold").unlink()
        run.processes, run.live = run.descendants(), run.workers()
        run.addresses = endpoints([psutil.Process(run.process.pid), *run.processes])
        return run.wait()


def test_reward_rises(learned):
    rewards = learned.column("reward/mean")
    assert fmean(rewards[-5:]) > fmean(rewards[:5]) + 0.3


@pytest.mark.vllm(device="cpu")
def test_vllm_generates_where_it_is_installed(learned):
    assert "rollout generates with vllm" in learned.output


def test_the_sampler_agrees_with_the_trainer_on_every_step(learned):
    assert learned.column("step") == list(range(1, STEPS + 1))
    assert max(learned.column("rollout/logprob_gap")) < 1e-3


def test_only_the_critic_learns_while_it_warms_up(learned):
    first, second, third = learned.lines("metrics")[:3]
    assert "critic/loss" in first
    assert "policy/loss" not in first
    assert abs(second["kl"]) < 1e-4 < abs(third["kl"])


def test_the_reward_is_the_weighted_sum_of_the_logged_scores(learned):
    samples = learned.lines("samples")
    assert len(samples) == STEPS * 32
    for sample in samples:
        scores = sample["rewards"]
        assert scores["http"] == len(sample["response"])
        others = scores["model"] + scores["http"] + scores["judge"]
        assert sample["reward"] == pytest.approx(scores["letters"] + 0.001 * others)


def test_the_key_reaches_no_file(learned):
    for path in [learned.log, *learned.dir.rglob("*")]:
        assert path.is_dir() or KEY.encode() not in path.read_bytes(), path


def test_the_embedded_cluster_keeps_to_loopback_and_leaves_nothing(learned):
    assert learned.addresses
    assert all(address.is_loopback for address in learned.addresses), learned.addresses
    assert {worker["pid"] for worker in learned.live} < {p.pid for p in learned.processes}
    assert len(learned.live) == 8
    assert not survivors(learned.processes, seconds=0)
    assert learned.workers() == []


def test_a_scrape_gives_the_last_step_and_the_last_evaluation(learned):
    def scraped(name, **labels):
        wanted = {"run": str(learned.dir).replace("é", "\\xe9"), **labels}.items()
        found = (s for s in learned.scraped if s.name == name and wanted <= s.labels.items())
        return next(found).value

    third = learned.lines("metrics")[2]
    assert scraped("ray_parley_reward_mean") == third["reward/mean"]
    assert scraped("ray_parley_rewarder_score", rewarder="judge") == third["reward/judge"]
    assert scraped("ray_parley_role_idle", role="rewards.model") == third["idle/rewards.model"]
    assert scraped("ray_parley_eval", figure="reward") == learned.lines("evals")[0]["eval/reward"]


def test_each_query_of_the_dashboard_names_a_metric_and_labels_that_are_exported(learned):
    exported = {each.name: set(each.labels) for each in learned.scraped}
    _, of_rm = json.loads((ROOT / "tests/recorded/rm.jsonl").read_text().partition("\n")[0])
    exported |= {f"ray_{series(key)[0]}": {"run"} for key in of_rm}
    dashboard = json.loads((ROOT / "docker/grafana.json").read_text())
    for target in (each for panel in dashboard["panels"] for each in panel["targets"]):
        by, name, chosen = re.fullmatch(r"max by \((.*)\) \((\w+){(.*)}\)", target["expr"]).groups()
        shown = re.findall(r"{{(\w+)}}", target["legendFormat"])
        assert {*by.split(", "), *re.findall(r"(\w+)=~", chosen), *shown} <= exported[name]
    name, label = re.findall(r"\w+", dashboard["templating"]["list"][1]["query"])[1:]
    assert label in exported[name]


def test_library_noise_stays_off_the_terminal(learned):
    ours = ("step ", "held out", "rollout ", "critic ", "warning: ", "Step ", "The trained model")
    ours += ("rewards.model pads sequences",)
    assert [line for line in learned.output.splitlines() if not line.startswith(ours)] == []


def test_evaluation_runs_before_the_first_step_and_its_best_checkpoint_is_kept(
    learned, tmp_path, capsys
):
    evaluations = learned.lines("evals")
    assert [each["step"] for each in evaluations] == [0, 10, 20, 30]
    assert learned.output.index("step 10/") < learned.output.index("held out, after step 10")
    best = max(evaluations[1:], key=lambda each: each["eval/reward"])
    assert best["eval/reward"] > evaluations[0]["eval/reward"] + 0.3
    command("export", learned.dir, "--best", "--to", tmp_path / "best")
    assert f"step {best['step']} " in capsys.readouterr().out


def test_plain_transformers_loads_a_policy_that_has_learned(learned):
    model = transformers.AutoModelForCausalLM.from_pretrained(learned.dir / "policy")
    tokenizer = transformers.AutoTokenizer.from_pretrained(learned.dir / "policy")
    chances = model(**tokenizer("the cat", return_tensors="pt")).logits[0, -1].softmax(-1)
    wanted = [i for i in range(len(tokenizer)) if any("a" <= c <= "z" for c in tokenizer.decode(i))]
    assert chances[wanted].sum() > 0.4  # It starts near 0.13.


def test_the_trace_has_a_track_for_each_role_and_the_report_builds(learned):
    events = json.loads((learned.dir / "trace.json").read_text())
    tracks = {event["args"]["name"] for event in events if event["ph"] == "M"}
    assert tracks == {"step", *(worker["role"] for worker in learned.live)}
    parley("report", learned.dir)
    assert "letters" in (learned.dir / "report.html").read_text()


def grown_policy(folder):
    """Two tokens more than its family has, and rigged to write little else."""
    shutil.copytree(tiny_model("llama", "pieces"), folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer.add_tokens(["<yes>", "<no>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    with torch.no_grad():
        model.lm_head.weight[-2], model.lm_head.weight[-1] = (
            50 * torch.eye(32)[0],
            -50 * torch.eye(32)[0],
        )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.slow
@pytest.mark.vllm(device="cpu")
def test_a_grown_policy_trains_with_smaller_and_foreign_vocabularies(tmp_path):
    settings = tiny_settings(
        tmp_path,
        policy={"model": grown_policy(tmp_path / "grown"), "workers": 2, "zero_stage": 3},
        rollout={"engine": "vllm", "workers": 2},
        reference={"model": tiny_model("llama", "pieces")},
        critic={"model": tiny_model("opt", "bytes", 1)},
        rewards={"letters": None, "opt": {"kind": "model", "model": tiny_model("opt", "bytes", 1)}},
    )
    run = Run(settings).finish()
    text = "".join(response for _, _, response in run.responses())
    assert "<yes>" in text
    assert "<no>" in text
    assert run.column("policy/grad_norm")[0] > 0
    assert max(run.column("rollout/logprob_gap")) < 1e-3
    assert len(run.weights()["lm_head.weight"]) == 319
