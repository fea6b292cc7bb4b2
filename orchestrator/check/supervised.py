"""The preflight of supervised fine-tuning and of reward training."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from actors.bridge import ContextOverflow, Row, ScorerCodec, SupervisedCodec
from actors.bridge.markup import Markup
from actors.errors import InputError
from actors.rewards.columns import prompt_text
from orchestrator.check.preflight import Preflight
from orchestrator.check.prompts import check_template_args, check_tools
from orchestrator.check.rows import some
from orchestrator.config.schema import RmConfig, SupervisedConfig
from orchestrator.data import (
    Demonstration,
    Examples,
    Pair,
    Prompting,
    load_demonstrations,
    load_pairs,
)
from orchestrator.data.records import fold

Flaw = Callable[[Any], tuple[str | None, int]]
"""From an example to what is wrong with it, and its tokens."""
_CUT = "cut"
"""The one flaw with which a row is still used."""


def check_supervised(preflight: Preflight, config: SupervisedConfig) -> None:
    data, pairs = config.data, isinstance(config, RmConfig)
    flaw: Flaw | None = None
    markup = None
    with preflight.collecting():
        vocabulary = preflight.add_model("model", config)
        if pairs:
            flaw = partial(_pair_flaw, ScorerCodec(vocabulary, config))
        else:
            flaw = partial(_demonstration_flaw, SupervisedCodec(vocabulary, config))
        markup = Markup(vocabulary, config)
        check_template_args(preflight, vocabulary, config)
    load = load_pairs if pairs else load_demonstrations

    def usable(source: Any, key: str) -> Examples[Any] | None:
        with preflight.collecting(), preflight.reading(source, key):
            examples: Examples[Any] = load(source, data.prompt_key, key, Prompting.of(data, markup))
            if "tools" in examples.columns:
                check_tools(preflight, key, (example.row for example in examples))
            _check_question(preflight, key, next(iter(examples)).row)
            return _without_flawed(preflight, key, examples, flaw) if flaw else None
        return None

    preflight.train = usable(data.train, "data.train")
    if data.eval is not None:
        preflight.held_out = usable(data.eval, "data.eval")
    elif data.holdout and preflight.train:
        preflight.train, preflight.held_out = preflight.train.split(data.holdout, config.run.seed)


def _check_question(preflight: Preflight, key: str, row: Row) -> None:
    """Two answers that start alike pass for a prompt and its responses, without their question."""
    for name, text in row.columns.items():
        asks = fold(name) in ("question", "problem", "query") and isinstance(text, str)
        if asks and text.strip() not in prompt_text(row.prompt):
            preflight.warnings.append(
                f"{key}: the model does not see the column {name!r} of {row.name}. If that is the "
                f"prompt, set data.prompt_key={name}."
            )


def _without_flawed(
    preflight: Preflight, key: str, examples: Examples[Any], flaw: Flaw
) -> Examples[Any]:
    skipped: defaultdict[str, dict[int, str]] = defaultdict(dict)
    found = preflight.roles["model"]
    for position, example in enumerate(examples):
        try:
            reason, tokens = flaw(example)
            found.longest_example = max(found.longest_example, tokens)
        except ContextOverflow:
            reason = "a response does not fit the model's context"
        except InputError as error:
            raise InputError(f"{error} (first in {example.row.name})") from None
        if reason:
            skipped[reason][position] = example.row.name
    if cut := skipped.pop(_CUT, None):
        preflight.warnings.append(
            f"{key}: {len(cut)} of {len(examples)} rows do not fit the model's context, and lose "
            f"their oldest turns or text: {some(list(cut.values()))}"
        )
    for reason, rows in skipped.items():
        preflight.warnings.append(
            f"{key}: {len(rows)} of {len(examples)} rows are skipped, because {reason}: "
            f"{some(list(rows.values()))}"
        )
    if not (kept := examples.without(p for rows in skipped.values() for p in rows)):
        raise InputError(f"{key}: no row is left to use, because {' or '.join(skipped)}")
    return kept


def _pair_flaw(codec: ScorerCodec, pair: Pair) -> tuple[str | None, int]:
    chosen, rejected = (codec.encode(side) for side in pair.transcripts)
    if np.array_equal(chosen.ids, rejected.ids):
        return "the model sees the two sides as equal", 0
    cut = chosen.counts["cut"] or rejected.counts["cut"]
    return _CUT if cut else None, len(chosen.ids) + len(rejected.ids)


def _demonstration_flaw(codec: SupervisedCodec, example: Demonstration) -> tuple[str | None, int]:
    tokens = codec.encode(example.row.prompt, example.response, example.row.tools)
    if not len(tokens.reads):
        return "the response has no tokens", 0
    return _CUT if tokens.counts["cut"] else None, len(tokens.ids)
