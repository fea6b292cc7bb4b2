"""How `parley status`, `scale` and `stop` reach a running job.

The driver keeps a small actor named after its job. Only Ray's Jobs API is open to a client, so
the client submits this module as a short job of its own, which talks to that actor:

    python -m orchestrator.cluster.mailbox JOB REQUEST_AS_JSON
"""

import asyncio
import json
import sys
from typing import Any

from orchestrator.cluster.connect import connect

ANSWER = "parley-answer: "
"""What the line that holds the answer, as JSON, starts with."""
_NAMESPACE = "parley"


class Mailbox:
    def __init__(self) -> None:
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

    async def exchange(self, status: dict[str, Any]) -> list[dict[str, Any]]:
        """Publish the status, and take the new requests. Each needs one `answer`, in order."""
        self._status, unread, self._unread = status, self._unread, []
        self._read += [answer for _, answer in unread]
        return [request for request, _ in unread]

    async def answer(self, answer: dict[str, Any]) -> None:
        self._read.pop(0).set_result(answer)


def open_mailbox(job: str) -> Any:
    """On the driver's own node, so that it lasts as long as the job."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    options = {"name": job, "namespace": _NAMESPACE, "scheduling_strategy": here}
    return ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=1, **options)(Mailbox).remote()


def _relay(job: str, request: str) -> None:
    with connect(None):
        import ray

        try:
            answer = ray.get(ray.get_actor(job, _NAMESPACE).ask.remote(json.loads(request)))
        except (ValueError, ray.exceptions.RayActorError):
            answer = None  # The job has not begun to listen, or has ended.
    print(ANSWER + json.dumps(answer))


if __name__ == "__main__":
    _relay(*sys.argv[1:])
