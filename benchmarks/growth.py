"""How time and memory grow: with the batch, and with the length of a run."""

import argparse
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.watch import resident
from tests.runs import Run, tiny_settings


def batch(folder: Path) -> None:
    """The sentiment recipe, with micro-batches that its usual batch already fills."""
    found = []
    for prompts in (16, 160):
        run = Run({"run": {"dir": str(folder / str(prompts))}})
        run.config = "sentiment"
        budgets = [f"{role}.micro_batch_tokens=320" for role in ("policy", "critic")]
        size = f"data.prompts_per_step={prompts}"
        run.start(f"run.dir={run.dir}", "run.steps=4", "data.eval=null", size, *budgets)
        run.reach(3)
        status = Path(f"/proc/{run.workers('policy')[0]['pid']}/status").read_text()
        peak = int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 2**20
        found.append((median(run.column("time/step")[1:3]), peak))
        run.interrupt()
        run.until(lambda: "Signal again" in run.output)  # noqa: B023
        run.interrupt()
        run.wait(130)
        print(f"{prompts} prompts: {found[-1][0]:.1f} s a step, policy's peak {peak:.2f} GiB")
    seconds, memory = np.divide(found[1], found[0])
    print(f"ten times the batch: {seconds:.1f} times the time, {memory:.2f} times the memory")


def object_store(raylet: int) -> float:
    """GiB. The store is a file that the raylet holds open, and it takes pages as they are used."""
    for descriptor in Path(f"/proc/{raylet}/fd").iterdir():
        with suppress(FileNotFoundError):
            if "plasma" in descriptor.readlink().name:
                return descriptor.stat().st_blocks * 512 / 2**30
    raise SystemExit("The raylet has no object store open.")


def run_length(folder: Path) -> None:
    run = Run(tiny_settings(folder, run={"steps": 310})).start()
    marks = []
    for step in (50, 175, 300):
        run.reach(step)
        raylet = [process for process in run.descendants() if process.name() == "raylet"]
        store = object_store(raylet[0].pid)
        workers = {worker["role"]: resident([worker["pid"]]) for worker in run.workers()}
        marks.append({"driver": resident([run.process.pid]), **workers, "object store": store})
    run.wait()
    print("MiB after steps 50, 175 and 300:")
    for name in marks[0]:
        print(f"  {name:16}", *(f"{1024 * mark[name]:7.1f}" for mark in marks))


if __name__ == "__main__":
    parts = {"batch": batch, "run-length": run_length}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    with tempfile.TemporaryDirectory() as scratch:
        for part in parser.parse_args().only:
            parts[part](Path(scratch, part))
