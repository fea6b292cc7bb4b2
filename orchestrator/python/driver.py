"""The run's driver, as a child of the program that calls for it.

A driver needs a main thread with no event loop, the signal handlers, the environment and the one
Ray that a process can have, and it ends its process if that Ray dies. A notebook can spare none.
"""

import codecs
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time

from actors.errors import InputError, ParleyError, RunError
from actors.rewards.rules.process import how_it_ended
from orchestrator.cli import QUIET
from orchestrator.config.schema import JobConfig
from orchestrator.python.inputs import own_import_path

_MAIN = "from orchestrator.python.driver import main; main()"
_PLAIN_OUTPUT = {
    "PYTHONIOENCODING": "utf-8:backslashreplace",
    "TTY_COMPATIBLE": "0",  # Jupyter forces colour, and rich would take the pipe for a terminal.
}
_LAST_LINES = 3


def run(config: JobConfig) -> None:
    """Shows the driver's output as this program's own, and raises the driver's error."""
    paths = {"PYTHONPATH": os.pathsep.join(own_import_path())}
    # Files with no name, because a config holds the secrets that it has read.
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as failure:
        pickle.dump((os.getpid(), config), given)
        given.seek(0)
        descriptors = [given.fileno(), failure.fileno()]
        with subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", _MAIN, *map(str, descriptors)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=QUIET | dict(os.environ) | _PLAIN_OUTPUT | paths,
            pass_fds=descriptors,
            start_new_session=True,  # Or Ctrl-C would reach it twice: directly, and through us.
        ) as driver:
            last_lines = _follow_until_saved(driver)
        failure.seek(0)
        if error := failure.read():
            raise pickle.loads(error)
    if driver.returncode:
        raise RunError(f"the run {how_it_ended(driver.returncode)}. It last said:\n{last_lines}")


def _follow_until_saved(driver: "subprocess.Popen[bytes]") -> str:
    """As for the command: one interrupt saves and stops, and a second stops at once."""
    try:
        return _follow(driver)
    except BaseException:
        try:
            driver.terminate()
            _follow(driver)
        finally:
            driver.send_signal(signal.SIGINT)
            driver.communicate()
        raise


def _follow(driver: "subprocess.Popen[bytes]") -> str:
    """In pieces and not in lines, so that a debugger's prompt shows."""
    assert driver.stdout is not None
    pipe, tail = driver.stdout.fileno(), ""
    for text in codecs.iterdecode(iter(lambda: os.read(pipe, 2**16), b""), "utf-8", "replace"):
        print(text, end="", flush=True)
        tail = (tail + text)[-4096:]
    driver.wait()
    return "\n".join(tail.splitlines()[-_LAST_LINES:])


def main() -> None:
    with os.fdopen(int(sys.argv[1]), "rb") as given, os.fdopen(int(sys.argv[2]), "wb") as failure:
        try:
            caller, config = pickle.load(given)
            signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under nohup, it would be ignored.
            threading.Thread(target=_hang_up_after, args=[caller], daemon=True).start()

            from orchestrator.launch import launch

            if number := launch(config):
                name = signal.Signals(number).name
                raise RunError(f"{name} stopped the run. The same call resumes it.")
        except ParleyError as error:
            kind = InputError if isinstance(error, InputError) else RunError
            pickle.dump(kind(str(error)), failure)
        except OSError as error:
            pickle.dump(RunError(str(error)), failure)


def _hang_up_after(caller: int) -> None:
    """If the caller is killed, or its kernel restarted, the run saves and stops."""
    while os.getppid() == caller:
        time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGHUP)
