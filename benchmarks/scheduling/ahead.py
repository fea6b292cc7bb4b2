"""What running ahead gains on 256 engines, in simulated time."""

import tempfile
import time
from pathlib import Path

from benchmarks.scheduling.simulation import run_ahead
from tests.stages.simulated_time import run

STEPS, on_policy = 15, None
for staleness in (0, 1, 2, 4):
    with tempfile.TemporaryDirectory() as scratch:
        began = time.process_time()
        share, lengths, oldest = run(run_ahead(Path(scratch), 256, staleness, STEPS))
    on_policy = on_policy or lengths
    print(
        f"staleness {staleness}: {share:.1%} of the engines' own throughput; oldest sample "
        f"{oldest}; the lengths of staleness 0: {lengths == on_policy}; "
        f"{(time.process_time() - began) / STEPS:.1f} s of CPU a step, stand-ins included"
    )
