import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from actors.errors import InputError
from orchestrator.cluster import inbox
from tests.jobs.cluster import until


def test_the_letter_of_a_sender_that_was_killed_is_withdrawn(tmp_path):
    script = f"from {inbox.__name__} import *; send(Path({str(tmp_path)!r}), b'change')"
    with inbox.listening(tmp_path), subprocess.Popen([sys.executable, "-c", script]) as sender:
        letter = until(lambda: inbox.oldest_letter(tmp_path), sender.poll)
        waited = not letter.withdrawn
        sender.kill()
        sender.wait()
        assert waited
        assert letter.withdrawn


def test_a_sender_does_not_wait_for_a_run_that_ends(tmp_path):
    with ThreadPoolExecutor() as threads, inbox.listening(tmp_path):
        answer = threads.submit(inbox.send, tmp_path, b"change")
        until(lambda: inbox.oldest_letter(tmp_path), answer.done)
    assert answer.result() == {"error": "the run has ended"}
    with pytest.raises(InputError, match="no run is alive"):
        inbox.send(tmp_path, b"change")


def test_who_cannot_write_to_the_folder_cannot_send(tmp_path):
    as_nobody = "import os; os.getuid() or os.setuid(65534)"  # Root may write anywhere.
    script = f"from {inbox.__name__} import *; {as_nobody}; send(Path(), b'change')"
    with inbox.listening(tmp_path):
        tmp_path.chmod(0o555)
        command = [sys.executable, "-c", script]
        sent = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
        tmp_path.chmod(0o755)
    assert "InputError: cannot write to .: Permission denied" in sent.stderr
