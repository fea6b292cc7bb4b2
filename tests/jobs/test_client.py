"""What a real cluster cannot be made to show cheaply: other versions, odd output, no answer."""

import json
import socket
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import version
from threading import Thread
from types import SimpleNamespace

import pytest

from parley import Client, InputError, RunError, Status
from tests.jobs.cluster import await_deletions
from tests.runs import parley


@pytest.fixture(autouse=True)
def _own_token(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "a-token")


@pytest.fixture
def head():
    """A Jobs API on which every job has already ended, with the same output."""
    state = SimpleNamespace(logs="", status="SUCCEEDED", code=0, submitted=[])

    class Handler(BaseHTTPRequestHandler):
        def reply(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if (self.command, self.path) == ("POST", "/api/jobs/"):
                state.submitted.append(json.loads(body))
            answer = {"ray_version": "2.0.1", "submission_id": "job", "logs": state.logs}
            answer |= {"status": state.status, "driver_exit_code": state.code}
            if (self.command, self.path) == ("GET", "/api/jobs/"):
                answer = state.jobs
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        do_GET = do_PUT = do_POST = do_DELETE = reply

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        state.address = f"http://127.0.0.1:{server.server_port}"
        yield state
        await_deletions()
        server.shutdown()


def test_submit_warns_of_other_versions_and_keeps_settings_out_of_the_entrypoint(head):
    head.logs = "parley-version: 0.0.1\n"
    ray, ours = Client(head.address).submit("sentiment", ["run.dir=/a; b"]).warnings
    assert ray.endswith("the cluster has 2.0.1")
    assert ours.endswith("the cluster has 0.0.1")
    assert head.submitted[-1]["entrypoint"] == "python -m parley train job.yaml"
    assert head.submitted[-1]["runtime_env"].keys() == {"working_dir"}


def test_a_cluster_without_parley_is_found_before_the_job_is_submitted(head):
    head.logs, head.status = "/bin/sh: 1: python: not found\n", "FAILED"
    with pytest.raises(RunError, match=r"python: not found\. Every node needs parley-rlhf"):
        Client(head.address).submit("sentiment")
    assert len(head.submitted) == 1


def test_a_config_of_the_wrong_type_never_reaches_the_cluster(head):
    with pytest.raises(InputError, match=r"run\.steps: needs a whole number"):
        Client(head.address).submit("sentiment", ["run.steps=many"])
    assert not head.submitted


def test_a_failed_job_fails_submit_and_its_output_stays_text(head):
    head.logs, head.status, head.code = "parley-version: 0\n\x1b[2J[red]end", "FAILED", 137
    done = parley("submit", "sentiment", "--address", head.address, status=1)
    assert done.stdout.endswith("\\x1b[2J[red]end\n")


def test_an_address_where_nothing_listens_is_one_clear_error():
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        [line] = parley("logs", "job", "--address", address, status=2).stderr.splitlines()
    assert line.startswith(f"error: cannot reach http://{address}")


@pytest.mark.parametrize("address", ["", "ray://127.0.0.1:10001", "127.0.0.1:port", "http://["])
def test_an_address_that_is_not_http_is_refused(address):
    with pytest.raises(InputError, match="no HTTP address"):
        Client(address)


def test_a_token_of_several_lines_is_refused_without_being_shown(head, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "hunter\n2")
    with pytest.raises(InputError, match="one line") as refusal:
        Client(head.address)
    assert "hunter" not in str(refusal.value)


@pytest.mark.parametrize("size", ["rollout", "rollout=0", "rollout=1.5", "=2"])
def test_a_malformed_size_is_refused(head, size):
    assert "role=N" in parley("scale", "job", size, "--address", head.address, status=2).stderr


def test_jobs_are_listed_by_age_with_their_hours_and_without_relays(head):
    def job(name, began, ended, **more):
        times = {"start_time": began * 1000, "end_time": ended * 1000}
        return {"submission_id": name, "status": "STOPPED", **times, **more}

    head.jobs = [
        job("late", 2000, 2065),
        job("early", 1000, 1000 + 27 * 3600 + 4 * 60 + 5, metadata={"run_dir": "/a\n\x1b[2J"}),
        job("parley-relay-1", 1, 2),
        job(None, 1, 2),
    ]
    _, early, late = map(str.split, parley("jobs", "--address", head.address).stdout.splitlines())
    assert early[:2] + early[4:] == ["early", "stopped", "27:04:05", r"/a\n\x1b[2J"]
    assert late[:2] + late[4:] == ["late", "stopped", "1:05"]


def test_a_status_gives_hours_where_there_are_hours():
    status = Status("j", "running", step=1, steps=9, seconds=59.6, seconds_left=7325)
    assert status.describe() == "j: running, step 1 of 9, 1:00 so far, 2:02:05 left"


def test_the_version_is_the_installed_one():
    assert parley("--version").stdout == f"parley {version('parley-rlhf')}\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["job", "hunter2"], "key=value"), (["runs/typo", "lr=1"], "there is no folder runs/typo")],
)
def test_a_malformed_change_never_reaches_the_cluster(head, arguments, cause):
    refusal = parley("set", *arguments, "--address", head.address, status=2).stderr
    assert cause in refusal
    assert "hunter2" not in refusal
    assert not head.submitted


def test_the_api_and_the_help_import_neither_ray_nor_torch():
    command = [sys.executable, "-X", "importtime", "-m", "parley", "submit", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "orchestrator.jobs.client" in imported
    assert not imported & {"ray", "torch"}
