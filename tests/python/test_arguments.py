"""What a call makes of its arguments, up to where the driver starts."""

import os
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from datasets import Dataset, DatasetDict

import parley
from actors.rewards.rules import source
from orchestrator.config.loader import dump, load
from orchestrator.config.schema import TrainConfig
from orchestrator.data import load_prompts
from orchestrator.python import driver

ROWS = {"prompt": ["a", "b", "c"], "label": ["007", "1", "2"]}


@pytest.fixture
def config_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    configs = []
    monkeypatch.setattr(driver, "run", configs.append)

    def call(config="sentiment", function=parley.train, **overrides):
        function(config, **overrides)
        return configs.pop()

    return call


def test_overrides_are_merged_into_their_sections_and_text_stays_text(config_of):
    config = config_of(
        run={"steps": np.int64(3), "dir": Path("here")},
        rollout={"stop": ("no", "007"), "ignore_eos": False},
        **{"policy.lr": np.float32(0.5)},
    )
    assert (config.run.steps, config.run.dir, config.policy.lr) == (3, "here", 0.5)
    assert (config.rollout.stop, config.rollout.max_new_tokens) == (["no", "007"], 16)
    assert Path(config.data.train).name == "openings.txt"
    assert config_of("sft", parley.sft, lr=0.25).lr == 0.25


def test_a_function_replaces_a_rewarder_or_joins_them_and_the_stored_config_finds_it(config_of):
    def scaled(by, prompt, response):
        return by * len(response)

    unit = 10
    rewards = {
        "sentiment": lambda prompt, response: len(response) / unit,
        "long": {"function": partial(scaled, 3), "weight": 0.5},
    }
    Path("stored.yaml").write_text(dump(config_of(rewards=rewards)))
    stored = load(TrainConfig, "stored.yaml").rewards
    assert [(each.kind, each.weight) for each in stored.values()] == [("rule", 1), ("rule", 0.5)]
    assert [source.problem(each.function) for each in stored.values()] == [None, None]
    assert [source.load(each.function)("", "12345") for each in stored.values()] == [0.5, 15]


def in_a_cell(name, text):
    namespace = {"__name__": "__main__"}
    exec(compile(text, name, "exec"), namespace)
    return namespace


def test_a_new_kernel_gives_the_same_config_and_a_changed_function_overwrites_nothing(config_of):
    def stored(kernel, unit):
        text = f"{'#' * kernel}\n" * kernel + f"unit = {unit}\ndef rule(p, r): return len(r) / unit"
        rule = in_a_cell(f"/tmp/ipykernel_{kernel}/{kernel}.py", text)["rule"]
        rows = Dataset.from_dict(ROWS).filter(lambda row: row["prompt"] != "b" * (2 * kernel))
        return config_of(rewards={"mine": rule}, data={"train": rows})

    first, again, changed = stored(1, 10), stored(2, 10), stored(3, 5)
    assert dump(first) == dump(again)
    scores = [source.load(each.rewards["mine"].function)("", "12345") for each in (first, changed)]
    assert scores == [0.5, 1.0]
    assert len(list(Path("runs/sentiment/inputs").glob("dataset_*"))) == 1


def test_tools_keep_their_names_and_go_on_sharing_their_globals(config_of):
    cell = in_a_cell("<cell>", "n = 0\ndef add():\n global n\n n += 1\ndef total(): return n")
    tools = {"kind": "tools", "functions": [cell["add"], "math:sqrt", cell["total"]]}
    add, other, total = config_of(environment=tools).environment.functions
    place = add.removesuffix(":add")
    assert (other, total) == ("math:sqrt", f"{place}:total")
    module = source.load(f"{place}:__dict__")
    module["add"]()
    assert module["total"]() == 1


def test_a_dataset_gives_the_rows_that_it_shows_wherever_a_source_may_stand(config_of):
    rows = Dataset.from_dict(ROWS)
    splits = DatasetDict(train=rows.select([1]), test=rows.select([2]))
    sources = [rows.select([2, 0]).with_format("numpy"), {"path": splits, "split": "test"}]
    config = config_of(data={"train": sources, "eval": rows})
    found = [(row.prompt, row.columns["label"]) for row in load_prompts(config.data.train)]
    assert found == [("c", "2"), ("a", "007"), ("c", "2")]
    assert len(load_prompts(config.data.eval)) == 3


def holding(value):
    return {"rewards": {"mine": lambda prompt, response: bool(value)}}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: {"config": 3}, "a config is a file, a recipe's name or a mapping"),
        (lambda: {"config": {"run": {"dir": "r"}}}, "policy.model"),
        (lambda: {"run": {"stepz": 1}, **holding(1)}, "run.stepz"),
        (lambda: {"data": {"train": [{"prompt": "a"}]}}, "data.train.0: .*Dataset.from_list"),
        (lambda: {"rewards": [len]}, "Give each rewarder a name"),
        (lambda: {"policy": {"model": object()}}, "policy.model: .* save_pretrained"),
        (lambda: {"data": {"prompt_template": len}}, "data.prompt_template: cannot be"),
        (
            lambda: {"data": {"train": Dataset.from_dict(ROWS).to_iterable_dataset()}},
            "data.train: cannot be of type IterableDataset",
        ),
        (
            lambda: {"data": {"train": Dataset.from_dict(ROWS).with_transform(lambda rows: rows)}},
            "data.train: .* apply that with `map`",
        ),
        (lambda: holding(threading.Lock()), "rewards.mine.function: .*_thread.lock"),
        (lambda: holding(bytes(33 * 2**20)), "33 MiB, and the limit is 32"),
        (lambda: holding(os.environ["JUDGE_API_KEY"]), "holds the value of JUDGE_API_KEY"),
    ],
)
def test_a_wrong_argument_is_refused_by_its_key_and_nothing_is_stored(
    config_of, monkeypatch, arguments, message
):
    monkeypatch.setenv("JUDGE_API_KEY", "sk-0123456789abcdef")
    with pytest.raises(parley.InputError, match=f"(?s){message}"):
        config_of(**arguments())
    assert not list(Path().glob("runs/sentiment/inputs/*"))


def test_importing_parley_loads_none_of_the_heavy_libraries():
    code = "import parley, sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"datasets", "deepspeed", "ray", "torch", "transformers"} & set(loaded)
