"""Kill the workers of a run with SIGKILL: does it end as a run left in peace, and at what cost?"""

import argparse
import os
import random
import signal
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

from tests.runs import Run, largest_difference, tiny_settings

STEPS_A_KILL = 4
MINUTE = 60.0
IMPORTING = 40.0  # Seconds in which the first spares get ready.


class Target(Run):
    def __init__(self, folder: Path, steps: int, dice: random.Random) -> None:
        slow = {"lr": 1e-4}  # It is still learning at the end, so a wrong restore would show.
        settings = tiny_settings(
            folder,
            run={"steps": steps, "warm_spares": True, "logged_samples": 4, "inspected_samples": 0},
            policy=slow,
            critic=slow,
            checkpoint={"every": 10},
        )
        super().__init__(settings)
        self._dice = dice

    @contextmanager
    def running(self, overrides: Sequence[str]) -> Iterator[None]:
        self.start(*overrides)
        try:
            yield
        finally:
            self.process.kill()

    @property
    def step(self) -> int:
        path = self.dir / "metrics.jsonl"
        return path.read_bytes().count(b"\n") if path.exists() else 0

    def reach(self, step: int) -> None:
        self.until(lambda: self.step >= step, pause=0.03)

    def strike(self) -> float:
        """Kill a worker anywhere in a step, and wait for the recovery. Returns the kill's time."""
        roles, before = sorted({each["role"] for each in self.workers()}), self.lines("events")
        victim = self._dice.choice(self.workers(roles[len(before) % len(roles)]))
        time.sleep(self._dice.uniform(0, median(self.column("time/step")[-20:])))
        os.kill(victim["pid"], signal.SIGKILL)
        killed = time.monotonic()
        event = self.until(lambda: self.lines("events")[len(before) :], pause=0.05)[0]
        print(f"kill {len(before) + 1}: {event['message']} ({event['seconds']} s)", flush=True)
        return killed


def ends_the_same(folder: Path, kills: int, dice: random.Random, overrides: Sequence[str]) -> bool:
    steps = STEPS_A_KILL * (kills + 4)
    peace, chaos = (Target(folder / name, steps, dice) for name in ("peace", "chaos"))
    print(f"{steps} steps in peace, and then with {kills} kills", flush=True)
    peace.finish(*overrides, "run.warm_spares=false", "checkpoint.in_memory=never")
    with chaos.running(overrides):
        for kill in range(kills):
            chaos.reach(max(STEPS_A_KILL * kill + dice.randint(1, STEPS_A_KILL), chaos.step + 1))
            chaos.strike()
        chaos.wait()
    events = chaos.lines("events")
    show(events)
    same = chaos.responses() == peace.responses()
    difference = largest_difference(chaos.weights(), peace.weights())
    most = max(event["steps_lost"] for event in events)
    print(f"Same samples: {same}. Largest weight difference: {difference:g}")
    print(f"Most finished steps redone for one kill: {most}", flush=True)
    return same and difference <= 1e-5 and most <= 1


def useful_time(folder: Path, minutes: int, dice: random.Random, overrides: Sequence[str]) -> None:
    """A kill is charged all the time until the mended run has finished a step that is new.

    Comparing paces instead would measure the machine's drift, which is larger than a kill's cost.
    """
    run, lost = Target(folder / "paced", 100_000, dice), 0.0
    print(f"{minutes} minutes with one kill in each", flush=True)
    with run.running(overrides):
        run.reach(1)
        time.sleep(IMPORTING)
        began = time.monotonic()
        for minute in range(1, minutes + 1):
            before = run.step
            killed = run.strike()
            run.reach(max(before, run.step) + 1)
            lost += time.monotonic() - killed
            time.sleep(max(began + minute * MINUTE - time.monotonic(), 0))
        seconds = time.monotonic() - began
    show(run.lines("events"))
    print(f"{lost:.1f} of {seconds:.0f} s lost. Useful time: {1 - lost / seconds:.1%}")


def show(events: Sequence[dict[str, Any]]) -> None:
    by_role = defaultdict(list)
    for event in events:
        by_role[event["role"]].append(event)
    for role, own in sorted(by_role.items()):
        seconds = median(event["seconds"] for event in own)
        redone = sum(event["steps_lost"] for event in own)
        print(f"{role:16} {len(own):3} kills  {seconds:4.1f} s each  {redone} steps redone")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="settings, as key=value")
    parser.add_argument("--kills", type=int, default=100, help="in quick succession")
    parser.add_argument("--minutes", type=int, default=5, help="with one kill in each")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The runs have their own sessions.
    dice = random.Random(args.seed)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        sound = not args.kills or ends_the_same(Path(scratch), args.kills, dice, args.overrides)
        if args.minutes:
            useful_time(Path(scratch), args.minutes, dice, args.overrides)
    raise SystemExit(not sound)


if __name__ == "__main__":
    main()
