"""Configs that are absurd, or damaged."""

import json
from contextlib import suppress

import pytest

from actors.errors import InputError
from orchestrator.config.loader import dump, load, plain
from orchestrator.config.schema import ScoreConfig, SftConfig, TrainConfig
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


def multiplying(level, first="x"):
    lines = (f"a{n + 1}: &a{n + 1} {level.replace('N', str(n))}" for n in range(12))
    return "\n".join([f"a0: &a0 {first}", *lines])


ABSURD = {
    "flow": ("a: " + "[" * 100_000, "limit of 32 levels|nesting depth"),
    "block": ("- " * 100_000, "limit of 32 levels"),
    "file": ("a: " + "b" * 2**20, "limit of 1 MiB"),
    "aliases": (multiplying("[" + "*aN, " * 9 + "]"), "limit of 10000$"),
    "merges": (multiplying("{<<: [" + "*aN, " * 9 + "]}", "{a: b}"), "limit of 10000$"),
    "long alias": (f"a: &a {'b' * 100_000}\nc: [{'*a, ' * 50}]", "over 1 MiB of text"),
    "texts": (multiplying("${aN}" * 9), "over 10,000 values"),
    "lists": (multiplying("[" + "'${..aN}', " * 9 + "]"), "over 10,000 values"),
    "selected": (multiplying("${oc.select:aN}" * 9), "over 10,000 values"),
    "through": (multiplying("{b: '" + "${aN.b}" * 9 + "'}", "{b: c}"), "over 10,000 values"),
    "chain": ("".join(f"a{n}: ${{a{n + 1}}}\n" for n in range(999)), "limit of 32 levels"),
    "braces": ("a: " + "${" * 2000 + "b" + "}" * 2000, "limit of 32 levels"),
    "circle": ("a: ${b}\nb: ${a}", "Recursive interpolation"),
    "nul": ('run: {dir: "a\\0"}', "run.dir: holds a NUL"),
}


@pytest.fixture
def path(tmp_path):
    (tmp_path / "config.yaml").write_text(CONFIG)
    return tmp_path / "config.yaml"


@pytest.mark.parametrize("name", ABSURD)
def test_a_config_beyond_a_limit_is_refused_without_being_built(path, name):
    text, expected = ABSURD[name]
    path.write_text(text)
    with pytest.raises(InputError, match=expected):
        load(TrainConfig, str(path))


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("rollout.workers=1e9", "rollout.workers: must be at most 1024,"),
        ("run.steps=1e12", "run.steps: must be at most 10000000,"),
        ("data.samples_per_prompt=1e6", "at most 4096,"),
        ("data.prompts_per_step=4096 data.samples_per_prompt=4096", "limit is 262,144"),
        ("a." * 2000 + "a=1", "limit of 32 levels"),
        ("run.dir=~nobody-here/run", "start it with ~/"),
    ],
    ids=lambda text: text[:24],
)
def test_an_override_beyond_a_limit_is_refused(path, overrides, expected):
    with pytest.raises(InputError, match=expected):
        load(TrainConfig, str(path), overrides.split())


def test_a_damaged_config_loads_or_is_refused(path):
    whole = plain(load(TrainConfig, str(path)))
    written = {key: whole[key] for key in ("run", "data", "policy", "rewards")}
    for rng in seeds(40):
        settings = mistyped(written if rng.random() < 0.8 else whole, rng)
        path.write_bytes(rng.choice([torn(CONFIG.encode(), rng), json.dumps(settings).encode()]))
        with suppress(InputError):
            dump(load(rng.choice([TrainConfig] * 4 + [ScoreConfig, SftConfig]), str(path)))
