"""`parley score`: try the rewarders on a file of prompts and responses."""

import asyncio
import json
from collections.abc import Mapping
from itertools import islice
from typing import TextIO

from actors.bridge import Reply, Row, Transcript, Vocabulary
from actors.bridge.markup import Markup, may_open_markup
from actors.config import TextConfig
from actors.errors import InputError, RunError
from actors.rewards import RewarderConfig
from orchestrator.config.data import PromptConfig
from orchestrator.data import Examples, Prompting, read_responses
from orchestrator.data.records import fold
from orchestrator.rewarding.local import open_panel
from orchestrator.telemetry.terminal import console, warn

CHUNK_ROWS = 256


def score_file(
    configs: Mapping[str, RewarderConfig],
    path: str,
    out: TextIO,
    data: PromptConfig | None = None,
    policy: TextConfig | None = None,
) -> None:
    """Write one JSON line for each row, in order, holding only a chunk of rows at a time."""
    rows = _rows(path, data or PromptConfig(), policy)
    transcripts = (Transcript.of(row, response) for row, response in rows)
    with open_panel(configs, rows.columns) as panel, asyncio.Runner() as runner:
        while chunk := list(islice(transcripts, CHUNK_ROWS)):
            for outcome in runner.run(panel.score(chunk)):
                if outcome.fatal:
                    raise RunError(outcome.error)
                out.write(json.dumps(outcome.as_json()) + "\n")
            out.flush()


def _rows(path: str, data: PromptConfig, policy: TextConfig | None) -> Examples[tuple[Row, Reply]]:
    """The policy's tokenizer is loaded only if a prompt may be written in its markup."""
    prompting, aside = Prompting.of(data), console(stderr=True)
    rows = read_responses(path, data.prompt_key, prompting)
    if lacking := {*map(fold, prompting.columns)} - {"prompt", *map(fold, rows.columns)}:
        cause = f"the file has no column {min(lacking)!r}"
        warn(aside, f"data.prompt_template applies to no row: {cause}")
    if policy is None or not any(may_open_markup(row.prompt) for row, _ in rows):
        return rows
    try:
        markup = Markup(Vocabulary.load("policy", policy), policy)
    except InputError as problem:  # The rewarders do not need it.
        warn(aside, f"prompts in chat markup stay text: {problem}")
        return rows
    return read_responses(path, data.prompt_key, Prompting.of(data, markup))
