import json
import re
import subprocess
import sys

import pytest

from tests.runs import PARLEY, Run, command, parley, tiny_settings
from tests.tiny import tiny_model


@pytest.fixture
def narrow(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


def test_help_imports_neither_torch_nor_ray():
    argv = [sys.executable, "-X", "importtime", *PARLEY[1:], "--help"]
    done = subprocess.run(argv, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "ray", "transformers"}
    assert all(name in done.stdout for name in ("train", "check", "bridge", "score", "export"))


def test_a_bad_config_exits_with_2_and_one_message(tmp_path):
    done = parley("train", "sentiment", "run.step=3", status=2, cwd=tmp_path)
    assert done.stderr == "error: run.step: no such setting. Did you mean run.steps?\n"
    assert not list(tmp_path.iterdir())


def test_train_runs_the_preflight_before_it_makes_anything(tmp_path, capsys):
    run = Run(tiny_settings(tmp_path, critic={"model": tiny_model("bert", "wordpiece", labels=1)}))
    capsys.readouterr()
    command("train", run.config, "data.prompt_key=question", status=2)
    refusal = capsys.readouterr().err
    assert refusal.startswith("error: 2 problems:\n- critic:")
    assert "Traceback" not in refusal
    assert not run.dir.exists()


def test_check_gives_each_role_one_line_of_figures_in_80_columns(narrow, tmp_path):
    lines = parley("check", "sentiment", cwd=tmp_path).stdout.splitlines()
    starts = [" ".join(line.split()[:5]) for line in lines]
    assert "reference shares ids 50,257 1,024" in starts
    assert "rewards.sentiment by text 30,522 512" in starts
    assert lines[-1] == "No problems found."
    assert max(map(len, lines)) <= 80


def test_bridge_shows_each_roles_own_tokens(narrow, tmp_path, capsys):
    scorer = {"kind": "model", "model": tiny_model("bert", "wordpiece", labels=1)}
    run = Run(tiny_settings(tmp_path, rewards={"rm": scorer}))
    command("bridge", run.config, "--text", "unhappy [red]")
    shown = capsys.readouterr().out
    assert all(role in shown for role in ("policy", "reference", "critic", "rewards.rm"))
    assert re.search(r"h\|a\|p\|p\|y .* happy ", shown)  # Five of the policy's tokens, and one.
    assert "[red]" in shown


def test_score_needs_only_rewards_and_prints_a_line_for_each_row(tmp_path):
    (tmp_path / "c.yaml").write_text("rewards: {size: {kind: rule, function: length, weight: 2}}")
    (tmp_path / "rows.csv").write_text("prompt,response\nq,abc\nq,a\n")
    lines = parley("score", "c.yaml", "rows.csv", cwd=tmp_path).stdout.splitlines()
    assert list(map(json.loads, lines)) == [
        {"reward": 6, "rewards": {"size": 3}},
        {"reward": 2, "rewards": {"size": 1}},
    ]
