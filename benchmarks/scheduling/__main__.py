"""A step's time against its critical path, on the real clock, so that the driver's work counts."""

import asyncio
import tempfile
from pathlib import Path

from benchmarks.scheduling.simulation import PROMPTS_AN_ENGINE, SAMPLES, simulate

for engines in (1, 8, 64, 256):
    with tempfile.TemporaryDirectory() as scratch:
        seconds, critical_path, _ = asyncio.run(simulate(Path(scratch), engines))
    print(
        f"{engines:3} engines, {engines * PROMPTS_AN_ENGINE * SAMPLES:4} samples: {seconds:.1f} s, "
        f"{seconds / critical_path - 1:.1%} over its critical path of {critical_path:.1f} s"
    )
