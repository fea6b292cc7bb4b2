import os
import signal
import subprocess
import sys

import pytest

RUN = """
import sys, time
from orchestrator.telemetry import terminal
from orchestrator.run.signals import Signals

signals = Signals()
signals.install()
signals.patient = True
print("ready", flush=True)
while not signals.received:
    time.sleep(0.01)
terminal.say(terminal.console(), "saved")
sys.exit(7)
"""


def test_a_run_gets_to_save_though_the_signal_ended_the_reader_of_its_output():
    command = [sys.executable, "-c", RUN]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as run:
        run.stdout.readline()
        run.stdout.close()
        run.send_signal(signal.SIGTERM)
        assert run.wait(60) == 7


RAISE = """
import signal, sys, time
from orchestrator.run.signals import Signals

clock = 0.0
time.monotonic = lambda: clock
signals = Signals()
signals.install()
signals.patient = True
for word in sys.argv[1:]:
    if word == "later":
        clock += 5
    else:
        signal.raise_signal(signal.Signals["SIG" + word])
print(f"saved for {signals.received}")
"""


@pytest.mark.parametrize(
    ("wrapper", "signals", "status", "output"),
    [
        ("env", "HUP later HUP", 0, "saved for 1\n"),
        ("env", "TERM TERM later HUP", 0, "saved for 15\n"),
        ("env", "HUP later TERM", 143, ""),
        ("nohup", "HUP", 0, "saved for None\n"),
    ],
)
def test_only_a_deliberate_second_signal_stops_at_once(wrapper, signals, status, output):
    command = [wrapper, sys.executable, "-c", RAISE, *signals.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (status, output)


def test_a_run_outlives_a_terminal_that_closes_without_a_hang_up():
    screen, terminal = os.openpty()
    with subprocess.Popen([sys.executable, "-c", RUN], stdout=terminal, stderr=terminal) as run:
        os.close(terminal)
        shown = b""
        while not shown.endswith(b"\n"):
            shown += os.read(screen, 100)
        os.close(screen)
        run.send_signal(signal.SIGTERM)
        assert run.wait(60) == 7
