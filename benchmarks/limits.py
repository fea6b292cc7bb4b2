"""What it costs to refuse input beyond each limit: `python -m benchmarks.limits`.

Each case is the real `parley train`, with its address space capped at 2 GB.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.config.absurd import CONFIGS, OVERRIDES

CAP_BYTES, MOST_SECONDS = 2 * 10**9, 5.0
ROWS = {
    "prompt of 20 MB": (json.dumps({"prompt": "word " * 4_000_000}), "limit is 16 MiB"),
    "row of 900 levels": (f'{{"prompt": "a", "b": {"[" * 900}{"]" * 900}}}', "256 levels"),
}


def refuse(name: str, expected: str, *arguments: str) -> bool:
    began = time.monotonic()
    with subprocess.Popen(
        [sys.executable, "-m", "parley", "train", *arguments],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (CAP_BYTES, CAP_BYTES)),
    ) as process:
        said = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    cpu, wall = usage.ru_utime + usage.ru_stime, time.monotonic() - began
    right = os.waitstatus_to_exitcode(status) == 2 and expected in said and cpu < MOST_SECONDS
    outcome = "refused" if right else f"WRONG: {said[-300:]}"
    print(f"{name:22} {cpu:4.1f} s CPU {wall:4.1f} s {usage.ru_maxrss >> 10:5} MiB  {outcome}")
    return right


def main() -> None:
    results = []
    with tempfile.TemporaryDirectory() as folder:
        config, rows = Path(folder, "config.yaml"), Path(folder, "rows.jsonl")
        recipe = ("guess", f"run.dir={folder}/run")
        for name, (text, expected) in CONFIGS.items():
            config.write_text(text)
            results.append(refuse(name, expected, str(config)))
        for name, (overrides, expected) in OVERRIDES.items():
            results.append(refuse(name, expected, *recipe, *overrides.split()))
        for name, (text, expected) in ROWS.items():
            rows.write_text(f"{text}\n")
            results.append(refuse(name, expected, *recipe, f"data.train={rows}"))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
