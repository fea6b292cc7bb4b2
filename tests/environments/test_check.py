import io
import re

import pytest
from rich.console import Console

from actors.environments import EnvironmentConfig
from actors.errors import InputError
from actors.types.transcript import Row
from orchestrator.check.environment import REPLY, try_episode
from orchestrator.check.summary import show
from orchestrator.config.files import rewrite_files
from orchestrator.config.typed import build
from orchestrator.plan.placement import Need
from tests.check.test_preflight import ppo, rows
from tests.environments.playing import HERE, RECIPES
from tests.tiny import tiny_model


def tried(**settings):
    return try_episode(build(EnvironmentConfig, settings), Row("Go.", {"level": 1}, name="row 1"))


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"kind": "gym"}, "factory: the kind gym needs this setting"),
        ({"kind": "tools"}, "functions: the kind tools needs this setting or mcp_command or"),
        ({"kind": "agent", "factory": "a.py:b"}, "factory: the kind agent has no such setting"),
        ({"kind": "tool"}, "Did you mean tools"),
        ({"kind": "tools", "mcp_url": "server.py"}, "mcp_url: needs an address"),
        ({"kind": "tools", "mcp_command": ["a"], "mcp_env": ["sk-1"]}, "not the secret itself$"),
        ({"kind": "gym", "factory": "a.py:b", "on_error": float("nan")}, "a finite number"),
    ],
)
def test_wrong_settings_are_refused_by_their_key(settings, problem):
    with pytest.raises(InputError, match=problem):
        build(EnvironmentConfig, settings)


def test_an_environment_takes_no_gpu_and_its_files_travel():
    settings = {"kind": "tools", "functions": ["a.py:f"], "mcp_command": ["python", "b.py"]}
    config = build(EnvironmentConfig, settings)
    assert Need.of(config, cluster_has_gpus=True) == Need(0, None, computes=False)
    rewrite_files(config, lambda name: f"files/{name}" if name.endswith(".py") else name)
    assert (config.functions, config.mcp_command) == (["files/a.py:f"], ["python", "files/b.py"])


def test_a_trial_gives_the_first_ask_and_an_observation():
    trial = tried(kind="gym", factory=f"{HERE}/games.py:Obedient")
    assert (trial.problems, trial.warnings, trial.first.observed) == ([], [], "Go.")
    assert trial.observation == [{"role": "user", "content": f"you said {REPLY}"}]

    trial = tried(kind="tools", functions=[f"{RECIPES}/tools.py:calculator"])
    assert (trial.problems, trial.first.tools[0]["function"]["name"]) == ([], "calculator")
    assert [message["role"] for message in trial.observation] == ["tool"]


def test_a_trial_reports_what_breaks(tmp_path):
    def problem(code):
        (tmp_path / "game.py").write_text(code)
        (found,) = tried(kind="gym", factory=f"{tmp_path}/game.py:Game", retries=0).problems
        return found

    assert "does not define 'Game'" in problem("class Gym: ...")
    assert "ModuleNotFoundError at game.py:1" in problem("import absent\nclass Game: ...")
    assert "exited with status 4" in problem("import os; os._exit(4)\nclass Game: ...")
    naive = "class Game:\n def reset(self): ...\n def step(self, text): int(text)"
    assert f"row 1 failed with the reply {REPLY!r}: ValueError at game.py:3" in problem(naive)
    asking = "class Game:\n def reset(self, seed, answer): ...\n def step(self, text): ..."
    assert problem(asking).endswith(
        "failed before the policy's first turn: reset needs 'answer', and got no such value. "
        "The arguments and columns on offer are seed, prompt, level"
    )
    misspelt = problem("class Game:\n def reset(self): ...\n def stpe(self, text): ...")
    assert "because it has no method named step. stpe cannot be a tool" in misspelt
    (unset,) = tried(kind="tools", mcp_command=["a"], mcp_env=["NO_SUCH_KEY"]).problems
    assert "environment.mcp_env: the environment variable NO_SUCH_KEY is not set" in unset
    (absent,) = tried(kind="tools", mcp_command=[str(tmp_path / "absent")]).problems
    assert "environment.mcp_command: cannot connect" in absent


def test_check_says_what_it_played_and_which_limit_leaves_no_room(tmp_path, monkeypatch):
    def checked(hint, **environment):
        game = {"kind": "gym", "factory": f"{HERE}/games.py:Obedient", "max_turns": 3}
        return ppo(
            data={"train": rows({"prompt": "Go.", "hint": hint})},
            policy={"model": tiny_model(), "max_length": 64},  # A token is a byte.
            algorithm={"advantage": "reinforce++", "kl_coef": 0},
            critic=None,
            environment=game | environment,
        )

    monkeypatch.chdir(tmp_path)
    found = checked("", max_tokens=20)
    assert found.problems == []
    (warning,) = found.warnings
    assert re.match(r"environment.max_tokens: .* no room for its second turn.* 20. Raise", warning)
    show(Console(file=(screen := io.StringIO()), width=200), found)
    assert re.search(r"played an episode of 3 turns on .* No tools\n", screen.getvalue())

    (problem,) = checked("x" * 70, max_tokens=20).problems
    assert "the policy's context is 64. Shorten" in problem
    assert "max_tokens" not in problem
