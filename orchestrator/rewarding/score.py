"""`parley score`: try the rewarders on a file of prompts and responses."""

import asyncio
import json
from collections.abc import Mapping
from itertools import islice
from typing import TextIO

from actors.bridge.transcript import Transcript
from actors.errors import RunError
from actors.rewards import RewarderConfig
from orchestrator.data import read_responses
from orchestrator.rewarding.local import open_panel

CHUNK_ROWS = 256


def score_file(configs: Mapping[str, RewarderConfig], path: str, out: TextIO) -> None:
    """Write one JSON line for each row, in order, holding only a chunk of rows at a time."""
    rows = read_responses(path)
    transcripts = (Transcript.of(row, response) for row, response in rows)
    with open_panel(configs, rows.columns) as panel, asyncio.Runner() as runner:
        while chunk := list(islice(transcripts, CHUNK_ROWS)):
            for outcome in runner.run(panel.score(chunk)):
                if outcome.fatal:
                    raise RunError(outcome.error)
                out.write(json.dumps(outcome.as_json()) + "\n")
            out.flush()
