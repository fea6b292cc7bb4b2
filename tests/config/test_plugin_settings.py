"""Types that a plug-in's config may have, and Parley's own do not."""

from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Literal

import pytest

from actors.config import LoraConfig
from actors.errors import InputError
from orchestrator.config.loader import dump, load
from parley import RewarderConfig


class Color(Enum):
    RED = "r"
    BLUE = "b"


class Tokenizer:
    """A class that pydantic cannot check."""


@dataclass(kw_only=True)
class PluginConfig(RewarderConfig):
    kind: str = "plugin"
    limit: "int | None" = None
    loud: bool = False
    token: str | int = ""
    version: Literal[1, 2] = 1
    color: Color = Color.RED
    folder: Path = Path()
    weights: dict[str, float] = field(default_factory=dict)
    adapters: list[LoraConfig] = field(default_factory=list)
    tokenizer: Tokenizer | None = None


@pytest.fixture
def loaded(tmp_path, monkeypatch):
    monkeypatch.setenv("TWO", "2")
    monkeypatch.setenv("HIDDEN", "hunter2")

    def from_text(text):
        (tmp_path / "config.yaml").write_text(text)
        return load(PluginConfig, str(tmp_path / "config.yaml"))

    return from_text


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("limit", "${oc.env:TWO}", 2),
        ("limit", "1e20", 10**20),
        ("loud", "${oc.env:TWO}", True),
        ("on_error", "0", 0),
        ("color", "BLUE", Color.BLUE),
        ("color", "Color.BLUE", Color.BLUE),
        ("color", "b", Color.BLUE),
        ("folder", "a/b", Path("a/b")),
        ("weights", "{a: 1}", {"a": 1.0}),
        ("weights", "null", {}),
        ("adapters", "[{rank: 2}]", [LoraConfig(rank=2)]),
    ],
)
def test_a_setting_gets_its_declared_type_and_survives_a_dump(loaded, key, text, expected):
    config = loaded(f"{key}: {text}")
    assert repr(getattr(config, key)) == repr(expected)
    assert loaded(dump(config)) == config


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("limit: true", "limit: needs a whole number or null, not True"),
        ("version: 3", "version: needs one of 1, 2, not 3"),
        ("color: green", "color: needs one of RED, BLUE, not 'green'"),
        ("folder: [a]", "folder: needs a Path, not ['a']"),
        ("weights: {a: x}", "weights.a: needs a number, not 'x'"),
        ("adapters: [{rank: 0}]", "adapters[0].rank: must be at least 1, not 0"),
        ("tokenizer: gpt2", "tokenizer: needs a Tokenizer or null, not 'gpt2'"),
    ],
)
def test_a_wrong_value_is_told_what_the_setting_takes(loaded, text, expected):
    with pytest.raises(InputError) as caught:
        loaded(text)
    assert str(caught.value) == expected


def test_text_from_the_environment_stays_hidden_in_a_union(loaded):
    config = loaded("token: ${oc.env:HIDDEN}")
    assert config.token == "hunter2"
    assert "hunter2" not in dump(config) + repr(config)
