import re
from dataclasses import fields
from pathlib import Path

import parley
from actors.rewards import rewarder_class
from orchestrator.config.loader import load, plain
from orchestrator.config.manual import page
from orchestrator.config.schema import STAGES, TrainConfig

DOCS = Path(__file__).parents[2] / "docs"
EVERY_SECTION = ["policy.lora.rank=1", "teachers.big.model=any"]
EVERY_SECTION += ["environment.kind=gym", "environment.factory=any:Game"]


def keys(settings, prefix=""):
    for key, value in settings.items():
        if isinstance(value, dict) and value:
            yield from keys(value, f"{prefix}{key}.")
        else:
            yield prefix + key


def rewarder_settings():
    kinds = ("model", "rule", "http", "judge")
    return {f"rewards.NAME.{f.name}" for kind in kinds for f in fields(rewarder_class(kind).Config)}


def settings_of_every_stage():
    configs = [load(STAGES[name], name, ["lora.rank=1"]) for name in ("sft", "rm")]
    configs.append(load(TrainConfig, "sentiment", EVERY_SECTION))
    return rewarder_settings().union(*(keys(plain(config)) for config in configs))


def test_the_reference_equals_the_config_classes():
    stale = "Run: python -m orchestrator.config.manual > docs/config.md"
    assert (DOCS / "config.md").read_text(encoding="utf-8") == page(), stale


def test_the_reference_has_a_row_for_every_setting():
    rows = set(re.findall(r"(?m)^\| `(\w+)`", page()))
    assert {key.rpartition(".")[2] for key in settings_of_every_stage()} <= rows


def test_the_migration_table_names_only_settings_that_exist():
    known = settings_of_every_stage()
    known |= {key.rpartition(".")[0] for key in known}
    known |= {f"parley.{name}" for name in parley.__all__}
    ours = re.findall(r"(?m)\|([^|]*)\|$", (DOCS / "migrating.md").read_text(encoding="utf-8"))
    named = set(re.findall(r"`(\w+\.[\w.]+)`", " ".join(ours)))
    assert len(named) > 40
    assert named <= known
