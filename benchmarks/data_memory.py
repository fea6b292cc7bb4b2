"""How much more memory a million-row prompt file costs the driver than a small one.

    python -m benchmarks.data_memory [--rows N] [--formats jsonl csv json parquet]

Each file is read in a process of its own, as a run reads it: load, one pass, then batches. The
figure is that process's peak resident memory, mapped pages included.
"""

import argparse
import csv
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

from orchestrator.data import load_prompts

LIMIT_MB = 500
SMALL_ROWS = 1000
STEPS = 100
FORMATS = ["jsonl", "csv", "json", "parquet"]


def rows(count: int) -> Iterator[dict[str, str]]:
    """About 800 characters each, so that the file alone is larger than the limit."""
    story = "A shop sells boxes of pens, and each day it counts what is left on its shelves. " * 10
    for number in range(count):
        yield {"prompt": f"{story}What is {number} + 7?", "answer": str(number + 7)}


def write(path: Path, count: int) -> None:
    source = rows(count)
    if path.suffix == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        schema = pa.schema({"prompt": pa.string(), "answer": pa.string()})
        with pq.ParquetWriter(path, schema) as parquet:
            while batch := list(islice(source, 100_000)):
                parquet.write_table(pa.Table.from_pylist(batch, schema))
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            table = csv.DictWriter(file, ["prompt", "answer"])
            table.writeheader()
            table.writerows(source)
        elif path.suffix == ".jsonl":
            file.writelines(json.dumps(row) + "\n" for row in source)
        else:
            file.writelines(("," if n else "[") + json.dumps(row) for n, row in enumerate(source))
            file.write("]")


def measure(path: Path) -> tuple[float, float]:
    """(peak MB, seconds to load)"""
    start = time.perf_counter()
    prompts = load_prompts(path)
    seconds = time.perf_counter() - start
    prompts = prompts.without(n for n, row in enumerate(prompts) if row.columns["answer"] == "7")
    for step in range(1, STEPS + 1):
        prompts.batch(step, 256, seed=0, shuffle=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024), seconds


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    options = parser.parse_args()

    print(f"| Format | File | Peak, {SMALL_ROWS:,} rows | Peak, {options.rows:,} | Extra | Load |")
    print("|---|---|---|---|---|---|")
    worst = 0.0
    for suffix in options.formats:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"prompts.{suffix}")
            in_new_process(write, path, SMALL_ROWS)
            small, _ = in_new_process(measure, path)
            in_new_process(write, path, options.rows)
            large, seconds = in_new_process(measure, path)
            figures = [path.stat().st_size / 1e6, small, large, large - small]
        print(f"| {suffix} | {' | '.join(f'{mb:.0f} MB' for mb in figures)} | {seconds:.1f} s |")
        worst = max(worst, large - small)
    return int(worst >= LIMIT_MB)


if __name__ == "__main__":
    sys.exit(main())
