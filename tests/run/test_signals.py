import signal
import subprocess
import sys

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
