"""Other people's servers, on loopback: a reward server in both protocols, and a judge.

with RewardServer(lambda prompt, response: len(response), fault_rate=0.3) as server:
    f"{server.url}/score", f"{server.url}/get_reward"
with JudgeServer(lambda question: 7, key="secret") as judge:
    judge.base_url
"""

import json
import random
import re
import threading
from collections import deque
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from time import monotonic


@dataclass
class Seen:
    path: str
    headers: dict
    body: object
    time: float


class MockServer:
    """Serves inside a `with` block, and records `requests` and their `peak` concurrency.

    `faults` are played first, one for each request. Each is None (no fault), a status,
    `(status, headers)`, `(status, headers, JSON)`, bytes (the body of a 200), "stall", "trickle"
    or "hangup".
    After them, a share `fault_rate` of the requests gets 429 or 503.
    While the attribute `down` is a fault, every request gets that.
    `latency` is seconds, or a function of the request's body. With a `key`, a request without it
    gets 401. Every error body echoes the path and the key, as careless servers do.
    """

    def __init__(self, *, faults=(), fault_rate=0.0, latency=0.0, key=None, seed=0):
        self.faults, self.fault_rate = deque(faults), fault_rate
        self.latency, self.key, self.down = latency, key, None
        self.requests, self.failed, self.peak = [], 0, 0
        self._active, self._random = 0, random.Random(seed)
        self._lock, self._closed = threading.Lock(), threading.Event()

    def answer(self, path, body):
        """The reply's JSON, or a status to fail with."""
        raise NotImplementedError

    def __enter__(self):
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.mock = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()

    def _handle(self, handler, body):
        sent = handler.headers.get("Authorization")
        with self._lock:
            self.requests.append(Seen(handler.path, dict(handler.headers), body, monotonic()))
            self._active += 1
            self.peak = max(self.peak, self._active)
            fault = self._next_fault(sent)
            self.failed += fault is not None
        self._closed.wait(self.latency(body) if callable(self.latency) else self.latency)
        with self._lock:
            self._active -= 1
        reply = self.answer(handler.path, body) if fault is None else fault
        if reply in ("stall", "trickle", "hangup"):
            self._misbehave(handler, reply)
        elif isinstance(reply, int | tuple):
            status, headers, *given = reply if isinstance(reply, tuple) else (reply, {})
            error = given[0] if given else {"error": f"{handler.path} failed for {sent}"}
            handler.reply(status, json.dumps(error).encode(), headers)
        else:
            handler.reply(200, reply if isinstance(reply, bytes) else json.dumps(reply).encode())

    def _next_fault(self, authorization):
        if self.key and authorization != f"Bearer {self.key}":
            return 401
        if self.down:
            return self.down
        if self.faults:
            return self.faults.popleft()
        if self._random.random() < self.fault_rate:
            return self._random.choice([(429, {"Retry-After": "0"}), 503])
        return None

    def _misbehave(self, handler, fault):
        handler.close_connection = True
        if fault == "stall":
            self._closed.wait()
        elif fault == "trickle":
            handler.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 1000000\r\n\r\n")
            while not self._closed.wait(0.02):
                handler.wfile.write(b" ")


class RewardServer(MockServer):
    """`reward(prompt, response)` at /score and /get_reward. Parley's scores come back reversed.

    `edit` may change each reply before it is sent, or return a status in its place.
    """

    def __init__(self, reward=lambda prompt, response: len(response), *, edit=None, **faults):
        super().__init__(**faults)
        self.reward, self.edit = reward, edit or (lambda reply: reply)

    def answer(self, path, body):
        if path == "/get_reward":
            pairs = zip(body["prompts"], body["query"], strict=True)
            rewards = [self.reward(prompt, query[len(prompt) :]) for prompt, query in pairs]
            return self.edit({"rewards": rewards})
        if path == "/score":
            scores = [
                {"id": sample["id"], "reward": self.reward(sample["prompt"], sample["response"])}
                for sample in reversed(body["samples"])
            ]
            return self.edit({"scores": scores})
        return 404


class JudgeServer(MockServer):
    """An OpenAI-compatible chat endpoint at `base_url`, which bills 11 + 3 tokens a request.

    `grade(question)` gets the filled-in rubric. A number becomes the verdict in the form that
    the system message asks for. Text is the whole reply, with VERDICT standing for that form's tag.
    """

    def __init__(self, grade=lambda question: len(question) % 11, *, finish="stop", **faults):
        super().__init__(**faults)
        self.grade, self.finish = grade, finish

    @property
    def base_url(self):
        return f"{self.url}/v1"

    def answer(self, path, body):
        if path != "/v1/chat/completions":
            return 404
        instructions, question = (message["content"] for message in body["messages"])
        grade = self.grade(question)
        text = grade if isinstance(grade, str) else f"I have read it.\nVERDICT: {grade}"
        text = text.replace("VERDICT", re.search(r"SCORE-\w+", instructions)[0])
        message = {"role": "assistant", "content": text}
        return {
            "object": "chat.completion",
            "model": body["model"],
            "choices": [{"index": 0, "message": message, "finish_reason": self.finish}],
            "usage": {"prompt_tokens": 11, "completion_tokens": 3, "total_tokens": 14},
        }


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        try:
            super().handle()
        except ConnectionError:  # The client gave up, as some tests make it.
            self.close_connection = True

    def do_POST(self):
        length = int(self.headers["Content-Length"])
        if len(content := self.rfile.read(length)) == length:
            self.server.mock._handle(self, json.loads(content))

    def reply(self, status, content, headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(key, str(value))
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass
