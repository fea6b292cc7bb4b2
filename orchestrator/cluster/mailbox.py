"""How `parley status`, `scale`, `set` and `stop` reach a running job.

The driver keeps a small actor named after its job. Only Ray's Jobs API is open to a client, so
the client submits this module as a short job of its own, which talks to that actor:

    python -m orchestrator.cluster.mailbox JOB REQUEST_AS_JSON

For `set` the actor only tells where the run's folder is, and the change goes to the inbox there.
"""

import asyncio
import atexit
import json
import signal
import sys
import time
from pathlib import Path
from typing import Any

from orchestrator.cluster import inbox
from orchestrator.cluster.connect import connect

ANSWER = "parley-answer: "
"""What the line that holds the answer, as JSON, starts with."""
_NAMESPACE = "parley"
_STOPPING = 30.0  # Seconds in which Ray acts on that request.


class Mailbox:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._status: dict[str, Any] = {}
        self._unread: list[tuple[dict[str, Any], asyncio.Future[Any]]] = []
        self._read: list[asyncio.Future[Any]] = []

    async def ask(self, request: dict[str, Any]) -> Any:
        """{"status": true} is answered at once, and others at the next step boundary."""
        if "status" in request:
            return self._status | {"waiting": [unread for unread, _ in self._unread]}
        answer = asyncio.get_running_loop().create_future()
        self._unread.append((request, answer))
        return await answer

    async def folder(self) -> Path:
        return self._folder

    async def exchange(self, status: dict[str, Any]) -> list[dict[str, Any]]:
        """Publish the status, and take the new requests. Each needs one `answer`, in order."""
        self._status, unread, self._unread = status, self._unread, []
        self._read += [answer for _, answer in unread]
        return [request for request, _ in unread]

    async def answer(self, answer: dict[str, Any]) -> None:
        self._read.pop(0).set_result(answer)


def open_mailbox(job: str, folder: Path) -> Any:
    """On the driver's own node, so that it lasts as long as the job."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    options = {"name": job, "namespace": _NAMESPACE, "scheduling_strategy": here}
    actor = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=1, **options)(Mailbox)
    return actor.remote(folder)


def end_as_stopped(job: str) -> None:
    """Ray calls a job that exits with 0 a success. So when all is cleaned up, have it stopped."""
    from ray.job_submission import JobSubmissionClient

    def stop(client: JobSubmissionClient) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        sys.stdout.flush()
        client.stop_job(job)
        time.sleep(_STOPPING)

    atexit.register(stop, JobSubmissionClient("auto"))


def _relay(job: str, request: dict[str, Any]) -> Any:
    # Now, because nodes on one machine unpack the working directory anew when a driver joins.
    change = Path(request["set"]).read_bytes() if "set" in request else None
    with connect(None):
        import ray

        try:
            mailbox = ray.get_actor(job, _NAMESPACE)
            if change is None:
                return ray.get(mailbox.ask.remote(request))
            return inbox.send(ray.get(mailbox.folder.remote()), change)
        except (ValueError, ray.exceptions.RayActorError, inbox.NobodyListens):
            return None  # The job has not begun to listen, or has ended.


if __name__ == "__main__":
    print(ANSWER + json.dumps(_relay(sys.argv[1], json.loads(sys.argv[2]))))
