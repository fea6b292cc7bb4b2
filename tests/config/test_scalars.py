"""Text stays as it was typed, and numbers stay numbers."""

from pathlib import Path

import pytest

from orchestrator.config.loader import dump, load
from orchestrator.config.schema import ScoreConfig, SftConfig, TrainConfig
from orchestrator.config.sources import parse_sources

TEXTS = ["007", "2024_01_05", "12:30", "1e3", "no", "on", "1.10", "1234567", "0e12345", "0x1F", "="]
FILE = """\
run: {dir: out}
data: {train: prompts.jsonl}
policy: {model: some/model}
rewards:
  judge: {kind: judge, base_url: "http://127.0.0.1:1", model: big}
  short: {kind: rule, function: length}
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def loaded(*overrides, text=FILE, schema=TrainConfig):
    """The config, which must also come back from the file that a run or a job is given."""
    Path("config.yaml").write_text(text)
    config = load(schema, "config.yaml", overrides)
    Path("dumped.yaml").write_text(dump(config))
    assert load(schema, "dumped.yaml") == config
    return config


@pytest.mark.parametrize("typed", TEXTS)
@pytest.mark.parametrize("as_overrides", [False, True], ids=["file", "overrides"])
def test_a_text_setting_is_the_text_as_typed(typed, as_overrides):
    source = "{path: X, split: X, subset: X, revision: X, data_files: [X], rename: {X: X}}"
    if as_overrides:
        overrides = ["run.dir=X", "policy.revision=X", "policy.labels={X: X}", "rollout.stop=[X]"]
        overrides += [f"data.train=[{source}]", "data.eval=X", "rewards.judge.model=X"]
        config = loaded(*(override.replace("X", typed) for override in overrides))
    else:
        text = f"""
            run: {{dir: X}}
            data: {{train: [{source}], eval: X}}
            policy: {{model: some/model, revision: X, labels: {{X: X}}}}
            rollout: {{stop: [X]}}
            rewards: {{judge: {{kind: judge, base_url: "http://127.0.0.1:1", model: X}}}}
        """
        config = loaded(text=text.replace("X", typed))
    assert config.run.dir == config.policy.revision == config.rewards["judge"].model == typed
    assert (config.rollout.stop, config.policy.labels) == ([typed], {typed: typed})
    (train,) = parse_sources(config.data.train, "train")
    assert train.path == train.split == train.subset == train.revision == config.data.eval == typed
    assert (train.data_files, train.rename) == ([typed], {typed: typed})


def test_a_reference_to_a_text_setting_gives_the_text():
    config = loaded(
        "policy.revision=007", "run.dir=out/${policy.revision}-${run.seed}", "run.seed=1"
    )
    assert config.run.dir == "out/007-1"


def test_an_override_reaches_one_source_of_a_list():
    split = "train[:10%]+test"
    config = loaded(
        "data.train=[{path: a}]", f"data.train[0].split={split}", "data.train.0.weight=2"
    )
    assert config.data.train == [{"path": "a", "split": split, "weight": 2}]


def test_the_other_stages_keep_text_too():
    text = "{model: 007, add_tokens: [1.10, on], run: {dir: out}, data: {train: 1e3}}"
    config = loaded(text=text, schema=SftConfig)
    assert (config.model, config.add_tokens, config.data.train) == ("007", ["1.10", "on"], "1e3")
    scoring = loaded("policy.terminator=a: {{ b }}", "rewards.judge.model=no", schema=ScoreConfig)
    assert scoring.rewards["judge"].model == "no"


@pytest.mark.parametrize(
    ("typed", "number"), [("1e3", 1000), ("10_000", 10000), ("010", 10), ("08", 8), ("+5", 5)]
)
def test_a_number_setting_is_the_number_as_typed(typed, number):
    in_file = loaded(text=FILE.replace("dir: out", f"dir: out, steps: {typed}"))
    assert in_file.run.steps == loaded(f"run.steps={typed}").run.steps == number


@pytest.mark.parametrize(
    ("typed", "text"),
    [
        ("Q: {{ question }}", "Q: {{ question }}"),
        ("{{ question }}\nA: ", "{{ question }}\nA: "),
        ("[INST]", "[INST]"),
        ("### End # here", "### End # here"),
        ('"Hi," she said', '"Hi," she said'),
        ('"Q: {{ question }}\\n"', "Q: {{ question }}\n"),
        ("'null'", "null"),
        ("null", None),
        ("", None),
    ],
)
def test_text_in_an_override_needs_no_quotes_but_the_shells(typed, text):
    assert loaded(f"policy.terminator={typed}").policy.terminator == text


def test_a_free_form_mapping_keeps_the_types_that_its_values_look_like():
    written = "{think: false, n: 500_000, lr: 1e-5, p: .5, bias: {13: -1.5}, id: 007, at: 12:30}"
    expected = {"think": False, "n": 500000, "lr": 0.00001, "p": 0.5, "bias": {13: -1.5}}
    expected |= {"id": "007", "at": "12:30"}
    in_file = loaded(text=FILE.replace("some/model", f"some/model, template_args: {written}"))
    assert repr(in_file.policy.template_args) == repr(expected)
    assert loaded(f"policy.template_args={written}") == in_file
    one_key = loaded("policy.template_args.enable_thinking=false")
    assert one_key.policy.template_args["enable_thinking"] is False
