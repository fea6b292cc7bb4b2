"""Configs that are absurd, or damaged."""

import json
import sys
from contextlib import suppress

import pytest

from actors.errors import InputError
from orchestrator.config.loader import dump, load, plain
from orchestrator.config.schema import ScoreConfig, SftConfig, TrainConfig
from tests.config.absurd import CONFIGS, OVERRIDES
from tests.damage import mistyped, seeds, torn

CONFIG = """\
run: {dir: out, steps: 3}
data: {train: [{path: a.jsonl, weight: 2}], prompt_template: "Q: {{ q }}"}
policy: {model: some/model, lora: {rank: 4}}
critic:
  lr: ${policy.lora.rank}
rewards:
  short: {kind: rule, function: length, args: {words: true}}
  far: {kind: http, url: "http://127.0.0.1/a", protocol: openrlhf, tokenizer: {model: a/b}}
  judge: {kind: judge, base_url: "http://127.0.0.1/v1", model: m, scale: [1, 5]}
teachers: {big: {model: a/b, url: "http://127.0.0.1/v1"}}
environment: {kind: tools, functions: ["tools.py:search"]}
"""


@pytest.fixture
def path(tmp_path):
    (tmp_path / "config.yaml").write_text(CONFIG)
    return tmp_path / "config.yaml"


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_beyond_a_limit_is_refused_without_being_built(path, name):
    text, expected = CONFIGS[name]
    path.write_text(text)
    with pytest.raises(InputError, match=expected):
        load(TrainConfig, str(path))


@pytest.mark.parametrize("name", OVERRIDES)
def test_an_override_beyond_a_limit_is_refused(path, name):
    overrides, expected = OVERRIDES[name]
    with pytest.raises(InputError, match=expected):
        load(TrainConfig, str(path), overrides.split())


@pytest.mark.parametrize("forever", ["1e9", "999999999999", str(sys.maxsize)])
def test_a_run_may_be_given_steps_that_it_will_never_reach(path, forever):
    assert load(TrainConfig, str(path), [f"run.steps={forever}"]).run.steps >= 10**9


def test_a_damaged_config_loads_or_is_refused(path):
    whole = plain(load(TrainConfig, str(path)))
    written = {key: whole[key] for key in ("run", "data", "policy", "rewards")}
    for rng in seeds(40):
        settings = mistyped(written if rng.random() < 0.8 else whole, rng)
        path.write_bytes(rng.choice([torn(CONFIG.encode(), rng), json.dumps(settings).encode()]))
        with suppress(InputError):
            dump(load(rng.choice([TrainConfig] * 4 + [ScoreConfig, SftConfig]), str(path)))
