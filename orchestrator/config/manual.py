"""Writes the config reference: `python -m orchestrator.config.manual > docs/config.md`."""

import ast
import inspect
import itertools
import json
import pkgutil
import re
from collections.abc import Iterator
from dataclasses import MISSING, Field, fields
from typing import Any, Literal, get_args, get_origin, get_type_hints

from actors.config import LoraConfig, ModelConfig, RopeScalingConfig, TrainerConfig, WorkersConfig
from actors.rewards import RewarderConfig, kinds, rewarder_class
from actors.rewards.endpoint import EndpointConfig
from actors.settings import REQUIRED, Section
from actors.teachers.config import LocalTeacherConfig, ServedTeacherConfig
from orchestrator.config.algorithm import OverlongPenalty
from orchestrator.config.data import SourcesConfig
from orchestrator.config.schema import STAGES, JobConfig, TrainConfig
from orchestrator.config.typed import section_class

_INTRODUCTION = """\
# Config reference

A command takes a YAML file or a [recipe](pipeline.md#recipes)'s name, then overrides:

```
parley train sentiment run.steps=10 policy.lora.rank=8 'rollout.stop=["."]'
```

- An override's value is YAML. `rewards.NAME=null` takes a rewarder out, and likewise a teacher.
- A text setting is the text as typed, also `007`, `12:30` or `no`. In an override it needs only the
  shell's quotes: `'data.prompt_template=Q: {{ question }}'`. Double quotes inside those give `\\n`.
- In a free-form mapping such as `template_args`, quote text that looks like a number or `false`.
- A data file, Python file, template or rubric is looked for in the current folder, then beside
  the config. So is a model whose name starts with `./`.
- `${run.seed}` stands for another setting, and `\\${` is a plain `${`.
- `${oc.env:NAME}` reads the environment. Text from there stays an expression in the run's
  `config.yaml`.
- A reference or critic without a `model` has the policy's, and reads text as the policy does.
- `parley check CONFIG` finds problems without loading weights. Add `--stage sft` or `--stage rm`
  for those stages, and `--cluster 2x8xH100` for [the memory plan](memory.md).
- `score` and `serve` need only `rewards`.

`python -m orchestrator.config.manual > docs/config.md` writes this page from the config classes.
"""
_SHARED: dict[type[Section], str] = {
    WorkersConfig: "Worker settings",
    ModelConfig: "Model settings",
    TrainerConfig: "Trainer settings",
    LoraConfig: "LoRA settings",
    RopeScalingConfig: "RoPE scaling settings",
    OverlongPenalty: "Overlong penalty settings",
    SourcesConfig: "Source settings",
    RewarderConfig: "Rewarder settings",
    EndpointConfig: "Server settings",
}
_TYPES = {int: "integer", float: "number", bool: "boolean", str: "text", type(None): "null"}
_BOUNDS = {"ge": "≥", "gt": ">", "le": "≤"}


def page() -> str:
    return "\n".join(_lines())


def _lines() -> Iterator[str]:
    yield _INTRODUCTION
    common = _sections(JobConfig)
    yield "## Every stage\n"
    for name, schema in common.items():
        yield from _table(f"`{name}`", schema)
    yield "## PPO\n"
    for name, schema in _sections(TrainConfig).items():
        if name not in common:
            yield from _table(f"`{name}`", schema)
    yield f"## Rewarders\n\n`rewards`: {_docstrings(TrainConfig)['rewards']}\n"
    for kind in sorted(module.name for module in pkgutil.iter_modules(kinds.__path__)):
        yield from _table(f"`kind: {kind}`", rewarder_class(kind).Config)
    yield f"## Teachers\n\n`teachers`: {_docstrings(TrainConfig)['teachers']}\n"
    yield from _table("A teacher", LocalTeacherConfig)
    yield from _table("A teacher with a `url`", ServedTeacherConfig)
    yield "## SFT and reward training\n\nThe model's settings stand at the top level.\n"
    supervised = {name: schema for name, schema in STAGES.items() if schema is not TrainConfig}
    for name, schema in supervised.items():
        yield from _table(f"`parley {name}`", schema)
    for schema in dict.fromkeys(_sections(stage)["data"] for stage in supervised.values()):
        yield from _table("Their `data`", schema)
    yield "## Shared settings\n"
    for schema, title in _SHARED.items():
        yield from _table(title, schema)


def _sections(schema: type[Section]) -> dict[str, type[Section]]:
    hints = get_type_hints(schema).items()
    return {name: nested for name, hint in hints if (nested := section_class(hint))}


def _table(title: str, schema: type[Section]) -> Iterator[str]:
    """The settings that no shared table has, or has with another default or meaning."""
    bases = [base for base in _SHARED if issubclass(schema, base) and base is not schema]
    also = f" Also takes: {', '.join(map(_link, bases))}." if bases else ""
    yield f"### {title}\n\n{inspect.getdoc(schema)}{also}\n"
    shared = {row for base in bases for row in _rows(base)}
    if rows := [row for row in _rows(schema) if row not in shared]:
        yield "| Setting | Takes | Default | Meaning |\n|---|---|---|---|"
        yield from rows
        yield ""


def _rows(schema: type[Section]) -> Iterator[str]:
    hints, meanings = get_type_hints(schema), _docstrings(schema)
    for setting in fields(schema):
        name, hint = setting.name, hints[setting.name]
        if section_class(hint) is hint or (name == "kind" and setting.default != REQUIRED):
            continue
        bounds = (
            (sign, setting.metadata.get("bounds", {}).get(key)) for key, sign in _BOUNDS.items()
        )
        limits = "".join(f", {sign} {limit}" for sign, limit in bounds if limit is not None)
        cells = (f"`{name}`", _takes(hint) + limits, _default(setting), meanings[name])
        yield "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _takes(hint: Any) -> str:
    origin = get_origin(hint)
    if origin is Literal:
        return ", ".join(f"`{choice}`" for choice in get_args(hint))
    if origin in (list, dict):
        return "list" if origin is list else "mapping"
    if origin is not None:
        return " or ".join(map(_takes, get_args(hint)))
    return _link(hint) if hint in _SHARED else _TYPES.get(hint, "see meaning")


def _default(setting: Field[Any]) -> str:
    value = setting.default if setting.default_factory is MISSING else setting.default_factory()
    if value == REQUIRED:
        return "needed"
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _link(schema: type[Section]) -> str:
    title = _SHARED[schema]
    return f"[{title}](#{title.lower().replace(' ', '-')})"


def _docstrings(schema: type[Section]) -> dict[str, str]:
    """Python keeps no docstring of a field, so they are read from the source."""
    found = {}
    for base in reversed(schema.__mro__[:-1]):
        (definition,) = ast.parse(inspect.getsource(base)).body
        assert isinstance(definition, ast.ClassDef)
        for statements in itertools.pairwise(definition.body):
            match statements:
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    found[name] = re.sub(r"\s+", " ", text).strip()
    return found


if __name__ == "__main__":
    print(page(), end="")
