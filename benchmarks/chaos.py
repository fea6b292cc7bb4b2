"""Kill random workers of one run, and compare its end with that of a run left in peace."""

import argparse
import os
import random
import signal
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from tests.runs import Run, largest_difference, tiny_settings

STEPS_A_KILL = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="settings, as key=value")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    dice = random.Random(args.seed)
    steps = STEPS_A_KILL * (args.kills + 2)
    with tempfile.TemporaryDirectory() as scratch:
        peace, chaos = (
            Run(tiny_settings(Path(scratch, name), run={"steps": steps}, checkpoint={"every": 5}))
            for name in ("peace", "chaos")
        )
        peace.finish(*args.overrides)
        chaos.start(*args.overrides)
        for kill in range(args.kills):
            chaos.reach(STEPS_A_KILL * kill + dice.randint(1, STEPS_A_KILL // 2))
            time.sleep(dice.uniform(0, 0.1))  # Anywhere within a step.
            workers = sorted(chaos.workers(), key=lambda worker: (worker["role"], worker["rank"]))
            os.kill(dice.choice(workers)["pid"], signal.SIGKILL)
            chaos.until(lambda: len(chaos.lines("events")) > kill)  # noqa: B023
        chaos.wait()

        by_role = defaultdict(list)
        for event in chaos.lines("events"):
            by_role[event["role"]].append(event)
        for role, events in sorted(by_role.items()):
            seconds = median(event["seconds"] for event in events)
            redone = sum(event["steps_lost"] for event in events)
            print(f"{role:16} {len(events):2} kills  {seconds:4.1f} s each  {redone} steps redone")
        same = chaos.responses() == peace.responses()
        difference = largest_difference(chaos.weights(), peace.weights())
    print(f"{steps} steps. Same samples: {same}. Largest weight difference: {difference:g}")
    raise SystemExit(not same or difference > 1e-5)


if __name__ == "__main__":
    main()
