"""`parley check --cluster`, with models of which there is only a config and a tokenizer."""

import json
import re
from pathlib import Path

import pytest
import yaml

from tests.plan.published import HUGE, LARGE, LARGEST, SCORER, published, run_check
from tests.runs import merged


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")


def written(settings, **row):
    Path("rows.jsonl").write_text(json.dumps({"prompt": "p" * 200} | row))
    base = {"run": {"dir": "out"}, "data": {"train": "rows.jsonl"}}
    Path("config.yaml").write_text(yaml.safe_dump(merged(base, settings)))
    return "config.yaml"


def grpo(model=LARGE, **changes):
    settings = {
        "data": {"samples_per_prompt": 2, "max_prompt_tokens": 512},
        "policy": {"model": published(model)},
        "rewards": {"short": {"kind": "rule", "function": "length"}},
        "algorithm": {"advantage": "grpo", "kl_coef": 0},
    }
    return written(merged(settings, changes))


def ways(output):
    found = [line.split() for line in re.findall(r"with: (.*)", output)]
    assert found, output
    return found


def test_it_shows_each_gpu_and_host_by_phase_in_80_columns(capsys):
    scorer = {"kind": "model", "model": published(SCORER), "gpus": 0.5}
    changes = {"policy": {"workers": 12}, "rollout": {"workers": 2}, "rewards": {"rm": scorer}}
    output = run_check(capsys, grpo(**changes), "--cluster", "2x8xH100")
    lines = [" ".join(line.split()) for line in output.splitlines()]
    placement = lines[lines.index("Placement:") + 1 :][:4]
    assert placement == [
        "node 1, GPUs 0-1: rollout",
        "node 1, GPUs 2-7: policy",
        "node 2, GPUs 0-5: policy",
        "node 2, 0.5 of GPU 6: rewards.rm",
    ]
    assert "Peak GiB load sync generate score train save has" in lines
    assert sum(bool(re.fullmatch(r"node \d, host( [\d.]+){6}", line)) for line in lines) == 2
    assert re.search(r"rollout, to generate: weights 15.3, .*cache \d\d", output)
    assert max(len(line) for line in output.splitlines() if "warning" not in line) <= 80


def test_every_way_to_fit_that_it_gives_passes_the_check(capsys):
    command = grpo(policy={"micro_batch_tokens": 2048}), "--cluster", "8xH100"
    output = run_check(capsys, *command, status=2)
    assert re.search(r"policy: the train phase needs about 1\d\d.\d GiB, .* has 79.6", output)
    assert ["policy.workers=4"] in ways(output)
    for overrides in ways(output):
        run_check(capsys, *command, *overrides)


def test_advice_mends_all_the_roles_that_do_not_fit(capsys):
    command = grpo(HUGE, algorithm={"kl_coef": 0.1}), "--cluster", "2x8xA100-40GB"
    output = run_check(capsys, *command, status=2)
    assert all(f"\n{role}: the " in output for role in ("policy", "rollout", "reference"))
    run_check(capsys, *command, *ways(output)[0])


def test_where_no_setting_helps_it_names_a_cluster_that_does(capsys):
    config = grpo(policy={"group": "all"}, rollout={"group": "all"})
    output = run_check(capsys, config, "--cluster", "1x1x16GB", status=2)
    nodes = re.search(r"No usual setting makes it fit here. It fits on (\d) such nodes", output)
    kind = re.search(r"It fits on (\S+) GPUs", output)
    larger = f"{nodes[1]}x1x16GB" if nodes else kind[1]
    run_check(capsys, config, "--cluster", larger, *ways(output)[0])


def test_a_tight_fit_idle_gpus_and_the_hosts_memory_are_pointed_out(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    config = grpo(policy={"workers": 4})
    roomy = run_check(capsys, config, "--cluster", "8xH100")
    assert "3 of the 8 GPUs would be idle" in roomy
    assert "A node needs more than 92 GiB of host memory" in roomy  # 12 bytes a parameter.
    assert "may not fit" not in roomy
    peak = max(map(float, re.search(r"GPUs 1-4 ([ \d.]+)", roomy)[1].split()[:-1]))
    budget = "policy.micro_batch_tokens=" + re.findall(r"micro_batch_tokens=(\d+)", roomy)[-1]
    tight = run_check(capsys, config, "--cluster", f"5x{peak + 1:.0f}GiB", budget)
    assert "policy: the peak is over 95% of the GPU" in tight
    assert "idle" not in tight


def test_a_host_that_is_too_small_for_in_memory_checkpoints_is_told_what_to_give_up(capsys):
    command = grpo(policy={"workers": 4}), "--cluster", "8xH100", "--host-memory", "256GiB"
    usual = " ".join(run_check(capsys, *command, "run.warm_spares=true").split())
    assert "warm spares 2.5" in usual
    assert "In-memory checkpoints take 183.1 more, and are off on nodes of less than 732" in usual
    output = run_check(capsys, *command, "checkpoint.in_memory=always", status=2)
    assert re.search(r"host memory: .* has 256.0 .*in-memory checkpoints 183.1", output)
    assert ways(output)[0] == ["checkpoint.in_memory=never"]


def test_long_responses_that_do_not_fit_are_split_over_workers(capsys):
    policy = {"workers": 32, "zero_stage": 3, "gradient_checkpointing": True, "group": "all"}
    engines = {"max_new_tokens": 32_000, "tensor_parallel": 8, "workers": 4, "group": "all"}
    command = grpo(LARGEST, policy=policy, rollout=engines), "--cluster", "4x8xH100"
    assert ways(run_check(capsys, *command, status=2))[0] == ["policy.sequence_parallel=2"]
    assert "different nodes" not in run_check(capsys, *command, "policy.sequence_parallel=2")
    assert "different nodes" in run_check(capsys, *command, "policy.sequence_parallel=16")


def test_engines_that_cannot_divide_the_heads_are_refused(capsys):
    config = grpo(policy={"workers": 4}, rollout={"tensor_parallel": 3})
    output = " ".join(run_check(capsys, config, "--cluster", "8xH100", status=2).split())
    assert "3 does not divide the policy's 32 attention heads. Use one of 1, 2, 4, 8, 16" in output


def test_too_few_gpus_or_another_kind_is_refused(capsys):
    output = run_check(capsys, grpo(policy={"workers": 8}), "--cluster", "8xH100", status=2)
    assert "Needed: 9 GPU" in output
    picky = grpo(policy={"workers": 4, "accelerator": "H100", "labels": {"zone": "a"}})
    assert "accelerator-type=H100" in run_check(capsys, picky, "--cluster", "8xH200", status=2)
    run_check(capsys, picky, "--cluster", "8x80GB")


@pytest.mark.parametrize(
    ("stage", "row"), [("sft", {"response": "yes"}), ("rm", {"chosen": "yes", "rejected": "no"})]
)
def test_the_other_stages_get_advice_in_their_own_keys(stage, row, capsys):
    command = written({"model": published(LARGE)}, **row), "--stage", stage, "--cluster", "4xH100"
    output = run_check(capsys, *command, status=2)
    assert ["lora.rank=16"] in ways(output)
    assert "generate" not in run_check(capsys, *command, *ways(output)[0])


def test_weights_and_data_that_are_not_here_matter_only_without_a_cluster(capsys):
    config = grpo(policy={"workers": 4}, data={"train": "/cluster/rows.jsonl"})
    for cluster, status in (((), 2), (("--cluster", "8xH100"), 0)):
        output = run_check(capsys, config, *cluster, status=status)
        assert "has no model.safetensors" in output
        assert "/cluster/rows.jsonl" in output


def test_bad_rows_that_are_here_are_still_refused(capsys):
    config = grpo(policy={"workers": 4}, data={"prompt_key": "question"})
    assert "Peak GiB" in run_check(capsys, config, "--cluster", "8xH100", status=2)


def test_a_tiny_model_is_not_said_to_need_more_than_0_gib(capsys):
    shown = run_check(capsys, "guess", "--cluster", "8xH100")
    assert "A node needs less than 1 GiB of host memory" in shown
    assert "In-memory checkpoints" not in shown
