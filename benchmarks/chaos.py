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
MINUTE, QUIET = 60.0, 20.0  # Seconds. A new spare has its imports before the quiet begins.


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

    def strike(self) -> None:
        """Kill a worker anywhere in a step, and wait for the recovery. Roles take turns."""
        roles, before = sorted({each["role"] for each in self.workers()}), self.lines("events")
        victim = self._dice.choice(self.workers(roles[len(before) % len(roles)]))
        time.sleep(self._dice.uniform(0, median(self.column("time/step")[-20:])))
        os.kill(victim["pid"], signal.SIGKILL)
        event = self.until(lambda: self.lines("events")[len(before) :], pause=0.05)[0]
        print(f"kill {len(before) + 1}: {event['message']} ({event['seconds']} s)", flush=True)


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
    """The steps that it gains, against those of its own pace in the quiet end of each minute."""
    run = Target(folder / "paced", 100_000, dice)
    print(f"{minutes} minutes with one kill in each", flush=True)
    with run.running(overrides):
        run.reach(1)
        time.sleep(QUIET)  # For the first spares.
        began, first, in_quiet = time.monotonic(), run.step, 0
        for minute in range(1, minutes + 1):
            run.strike()
            time.sleep(max(began + minute * MINUTE - QUIET - time.monotonic(), 0))
            before = run.step
            time.sleep(QUIET)
            in_quiet += run.step - before
        gained, seconds = run.step - first, time.monotonic() - began
    show(run.lines("events"))
    pace = in_quiet / (minutes * QUIET)
    print(f"{gained} steps in {seconds:.0f} s, and {pace:.2f} a second when undisturbed")
    print(f"Useful time: {gained / pace / seconds:.1%}")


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
