"""Settings of the `data` section."""

import os.path
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from actors.errors import InputError
from actors.settings import REQUIRED, Section, bounded, local_file
from orchestrator.config.prompt_template import compile_template
from orchestrator.config.sources import source_problems

MAX_STEP_SAMPLES = 2**18
_LATEX_AS_ESCAPE = re.compile(r"[\a\x08\f\r\v][a-z]+|\t(?:imes|ext)\b")


@dataclass(kw_only=True)
class PromptConfig(Section):
    """How a row becomes a prompt."""

    prompt_key: str = "prompt"
    """The column that holds the prompt."""
    prompt_template: str | None = None
    """Jinja over the row's columns that gives the prompt, such as `"Q: {{ question }}"`."""
    system: str | None = None
    """System message for every row that has none of its own."""

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        for key, text in (("system", self.system), ("prompt_template", self.prompt_template)):
            if text and os.path.isfile(text):  # noqa: PTH113 - Path raises on a long text
                yield f"{key}: {text!r} is a file, and this setting takes the text itself"
            elif escape := _LATEX_AS_ESCAPE.search(text or ""):
                yield (
                    f"{key}: it holds a control character, in {escape[0]!r}. In double quotes, "
                    "YAML reads a backslash as an escape: write it twice, or use single quotes"
                )
        try:
            if self.prompt_template is not None:
                compile_template(self.prompt_template)
        except InputError as error:
            yield str(error).removeprefix("data.")


@dataclass(kw_only=True)
class SourcesConfig(PromptConfig):
    """Where the rows come from."""

    train: Any = local_file(REQUIRED)  # noqa: RUF009 - it returns a field
    """A file, a saved data set or a hub name; or a list of them, or of `{path, weight, ...}`."""
    eval: Any = local_file(None)  # noqa: RUF009 - it returns a field
    """Held-out rows, given like `train`."""
    shuffle: bool = True
    """Go through the rows in a new seeded order each epoch."""

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        given = {"train": self.train} | ({} if self.eval is None else {"eval": self.eval})
        for key, source in given.items():
            yield from source_problems(source, key)


@dataclass(kw_only=True)
class DataConfig(SourcesConfig):
    """The prompts of a PPO run."""

    prompts_per_step: int = bounded(16, at_least=1, at_most=MAX_STEP_SAMPLES)
    """Prompts in one step."""
    samples_per_prompt: int = bounded(1, at_least=1, at_most=4096)
    """Responses sampled for each prompt."""
    max_prompt_tokens: int | None = bounded(None, at_least=1)
    """Longest prompt, once templated. Null: what the policy has room for, up to 8,192."""
    overlong: Literal["fail", "drop", "cut"] = "fail"
    """What happens to a longer prompt."""

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if (samples := self.prompts_per_step * self.samples_per_prompt) > MAX_STEP_SAMPLES:
            yield (
                f"prompts_per_step: times samples_per_prompt it makes {samples:,} samples a step, "
                f"and the limit is {MAX_STEP_SAMPLES:,}"
            )


@dataclass(kw_only=True)
class ExampleConfig(SourcesConfig):
    """The demonstrations of `sft`, or the pairs of `rm`."""

    batch_size: int = bounded(16, at_least=1, at_most=MAX_STEP_SAMPLES)
    """Examples in one step, over all workers."""
    holdout: float = bounded(0.0, at_least=0, at_most=0.5)
    """Share of `train` that is kept back for evaluation when `eval` is null."""
