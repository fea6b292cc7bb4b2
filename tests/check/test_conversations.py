"""`check`, `bridge`, `score`, checkpoints and exports all see the conversation of training."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import transformers
import yaml
from typer.testing import CliRunner

from actors.bridge import Row, Transcript
from actors.errors import InputError
from actors.models.export import export
from actors.models.loading import load_language_model
from orchestrator.check import check
from orchestrator.checkpoint.trajectories import decode, encode
from orchestrator.cli.local import app
from orchestrator.config.loader import load
from orchestrator.config.schema import RmConfig, TrainConfig
from tests.bridge.real_templates import tool
from tests.bridge.vocabularies import chat
from tests.tiny import tiny_model
from tests.trajectories import trajectory

TEMPLATE = (
    "{% if tools %}{{ tools[0].function.name }}{% endif %}{% for m in messages %}"
    "<{{ m.role }}>{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
WORDING = ["data.system=Be kind: always", "data.prompt_template=Q: {{ question }}"]


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rule.py").write_text(
        f"def asked(prompt, response): return prompt == {chat('Q: one', system='Be kind: always')}"
    )
    settings = {
        "run": {"dir": "run"},
        "data": {"train": write({"question": "one"}, {"question": "two"})},
        "policy": {"model": tiny_model(), "template": TEMPLATE},
        "rollout": {"engine": "transformers", "max_new_tokens": 8},
        "rewards": {"asked": {"kind": "rule", "function": "rule.py:asked"}},
    }
    Path("c.yaml").write_text(yaml.safe_dump(settings))


def write(*records):
    Path("rows.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return "rows.jsonl"


def parley(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def test_overrides_word_the_training_and_the_held_out_prompts():
    preflight = check(load(TrainConfig, "c.yaml", [*WORDING, "data.eval=rows.jsonl"]))
    expected = [chat(f"Q: {text}", system="Be kind: always") for text in ("one", "two")]
    assert not preflight.problems
    assert [row.prompt for row in preflight.train] == expected
    assert [row.prompt for row in preflight.held_out] == expected
    shown = "<system>Be kind: always#<user>Q: one#<assistant>"  # One token for each character.
    assert preflight.roles["policy"].longest_prompt == len(shown)


def test_check_warns_of_prefills_unused_arguments_and_tools_that_are_no_schemas():
    write({"prompt": chat("Hi", "Sure,"), "tools": [{"description": "Nameless"}]})
    preflight = check(load(TrainConfig, "c.yaml", ["policy.template_args.enable_thinkin=false"]))
    assert not preflight.problems
    for cause in ("policy will continue", "not use 'enable_thinkin'", "no function's name"):
        assert cause in "\n".join(preflight.warnings)


@pytest.mark.parametrize(("value", "warns"), [('"false"', True), ("false", False)])
def test_check_warns_of_a_template_argument_that_is_false_in_quotes(value, warns):
    preflight = check(load(TrainConfig, "c.yaml", [*WORDING, f"policy.template_args.m={value}"]))
    assert any("Remove the quotes" in each for each in preflight.warnings) == warns


@pytest.mark.parametrize(("key", "warns"), [("prompt", True), ("question", False)])
def test_check_warns_of_pairs_that_would_train_without_their_question(key, warns):
    rows = write({"question": "Where?", "chosen": "It is Paris", "rejected": "It is Rome"})
    settings = [f"model={tiny_model()}", f"data.train={rows}", "data.eval=null"]
    preflight = check(load(RmConfig, "rm", [*settings, f"data.prompt_key={key}"]))
    assert any("data.prompt_key=question" in each for each in preflight.warnings) == warns


@pytest.mark.parametrize(
    ("options", "question"), [([], "one"), (["--row", "2"], "two"), (["--prompt", "mine"], "mine")]
)
def test_bridge_shows_the_prompt_as_training_words_it(options, question):
    shown = parley("bridge", "c.yaml", *WORDING, "--text", "Yo", *options)
    assert f"<system>Be kind: always</s><user>Q: {question}</s><assistant>Yo</s>" in shown


def test_bridge_refuses_a_row_past_the_end():
    with pytest.raises(InputError, match=r"--row: 3 is past the end of data.train, which has 2"):
        parley("bridge", "c.yaml", *WORDING, "--text", "Yo", "--row", "3")


@pytest.mark.parametrize(
    "row",
    [
        {"question": "one"},
        {"prompt": chat("Q: one", system="Be kind: always")},  # As samples.jsonl has it.
        {"prompt": "<user>Q: one</s><assistant>"},
    ],
)
def test_score_gives_rewarders_the_prompt_of_training(row):
    printed = parley("score", "c.yaml", write(row | {"response": "Yo"}), *WORDING)
    assert json.loads(printed)["reward"] == 1


def test_the_wording_of_training_stays_out_of_the_exported_model():
    arguments = ["policy.template={{ style }}" + TEMPLATE, "policy.template_args.style=Terse"]
    preflight = check(load(TrainConfig, "c.yaml", [*WORDING, *arguments]))
    vocabulary = preflight.roles["policy"].vocabulary
    model = load_language_model("policy", preflight.config.policy, vocab_size=vocabulary.size)
    export(model, vocabulary.tokenizer, Path("exported"))
    tokenizer = transformers.AutoTokenizer.from_pretrained("exported")
    assert tokenizer.apply_chat_template(chat("Hi"), tokenize=False) == "<user>Hi</s>"
    written = b"".join(path.read_bytes() for path in Path("exported").iterdir())
    written += json.dumps(preflight.provenance()).encode()  # `parley export` starts from this.
    assert not any(text in written for text in (b"Be kind", b"{{ question }}", b"Terse"))


def test_a_sample_in_flight_keeps_its_tools_and_reasoning_in_a_checkpoint():
    row = Row(chat("Hi", "Sure,"), tools=[tool("weather")], given_text="Hi")
    turn = {"role": "assistant", "content": "Yo", "reasoning_content": "Hm"}
    transcript = replace(Transcript.of(row, turn), action_ids=np.array([7], np.int32))
    sampled = trajectory(transcript, counts={"policy": {}})
    revived = decode(encode([sampled]))[0].transcript
    assert (revived.row, revived.message) == (row, turn)
