import json

import pytest

from tests.recording import RECORDS, RUNS, results
from tests.runs import InProcess


def flat(line):
    nested = {f"{k}/{n}": x for k, v in line.items() if isinstance(v, dict) for n, x in v.items()}
    return nested | {k: v for k, v in line.items() if not isinstance(v, dict)}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_gives_the_recorded_samples_metrics_and_weights(tmp_path, monkeypatch, name):
    # They were recorded with a step's arithmetic in one piece. Here each group is a chunk.
    monkeypatch.setattr("orchestrator.clients.chunks.CHUNK_TOKENS", 1)
    settings, stage = RUNS[name]
    found = results(InProcess(settings(tmp_path), stage).finish())
    lines = [(kind, line) for kind in found for line in found[kind]]
    recorded = map(json.loads, (RECORDS / f"{name}.jsonl").read_text().splitlines())
    for (kind, line), (_, expected) in zip(lines, recorded, strict=True):
        tolerance = 1e-5 if kind == "weights" else 1e-4
        then = {key: flat(line).get(key) for key in flat(expected)}  # A new metric is no change.
        assert then == pytest.approx(flat(expected), abs=tolerance)
