import asyncio
import contextlib
import http.client
import io
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from aiohttp.test_utils import TestClient, TestServer

from actors.errors import InputError
from actors.rewards.queries import QueryReader
from orchestrator.rewarding import serve as serving
from orchestrator.rewarding.local import open_panel
from orchestrator.rewarding.score import score_file
from tests.rewards.samples import config, python, sample, score, values
from tests.servers import RewardServer
from tests.tiny import tiny_model

SERVER = """
import json, sys
from orchestrator.rewarding.serve import serve
from tests.rewards.samples import config
serve({name: config(**each) for name, each in json.loads(sys.argv[1]).items()}, "127.0.0.1", 0)
"""
EXACT = {"kind": "rule", "function": "exact_match"}


@contextlib.contextmanager
def served(token="", **rewards):
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        patch.setenv("PARLEY_SERVE_TOKEN", token)
        process = stack.enter_context(python(SERVER, json.dumps(rewards)))
        patch.undo()
        yield process.stdout.readline().strip()
        process.terminate()
        assert process.wait(60) == 0


@pytest.fixture(scope="module")
def url():
    with served(exact=EXACT) as address:
        yield address


def test_serve_equals_score_in_both_protocols_for_64_clients_at_once(tmp_path):
    rewards = {
        "model": {"kind": "model", "model": tiny_model("llama", labels=1)},
        "size": {"kind": "rule", "function": "length", "weight": 0.01},
    }
    rows = [{"prompt": f"Q{i}: ", "response": "ab" * (i % 9) + str(i)} for i in range(64)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    configs = {name: config(**each) for name, each in rewards.items()}
    score_file(configs, f"{tmp_path}/rows.jsonl", out := io.StringIO())
    expected = [json.loads(line)["reward"] for line in out.getvalue().splitlines()]

    def ask(row):
        ours = client.post("/score", json={"samples": [row]}).raise_for_status()
        body = {"query": [row["prompt"] + row["response"]], "prompts": [row["prompt"]]}
        theirs = client.post("/get_reward", json=body).raise_for_status()
        return ours.json()["scores"][0]["reward"], theirs.json()["rewards"][0]

    with (
        served(**rewards) as address,
        httpx.Client(base_url=address, timeout=120) as client,
        ThreadPoolExecutor(64) as clients,
    ):
        for found in zip(*clients.map(ask, rows), strict=True):
            assert found == pytest.approx(expected, abs=1e-5)
    assert len(set(expected)) == 64


@pytest.mark.parametrize(("path", "protocol"), [("/score", "parley"), ("/get_reward", "openrlhf")])
def test_the_http_rewarder_can_use_the_server(url, path, protocol):
    batch = [sample("007", label="007"), sample("7", [{"role": "user", "content": "?"}], label="0")]
    assert values(score("http", batch, url=url + path, protocol=protocol)) == [1, 0]


def test_a_failed_sample_is_reported_and_never_given_a_number(url):
    row = {"prompt": "", "response": "a"}
    body = {"samples": [{"id": "x", **row}, {**row, "columns": {"label": "a"}}]}
    failed, scored = httpx.post(f"{url}/score", json=body).json()["scores"]
    assert (failed["id"], failed["reward"], "no label" in failed["error"]) == ("x", None, True)
    assert scored == {"id": 1, "reward": 1, "rewards": {"exact": 1}}
    assert httpx.post(f"{url}/get_reward", json={"query": ["a"]}).status_code == 422


def test_a_query_may_open_and_end_with_special_tokens(url):
    body = {"query": ["<s>Q: a<|im_end|>"], "prompts": ["Q: "], "labels": ["a"]}
    assert httpx.post(f"{url}/get_reward", json=body).json()["rewards"] == [1]


@pytest.mark.parametrize(
    ("path", "body", "status", "expected"),
    [
        ("/score", b"{", 400, "not JSON"),
        ("/score", b"\xff\xff\xff", 400, "not JSON"),
        pytest.param("/score", b"[" * 100_000, 400, "not JSON", id="deep"),
        ("/score", [], 400, "object"),
        ("/score", {"query": ["a"]}, 400, "'samples'"),
        ("/score", {"samples": [1]}, 400, "samples[0]"),
        ("/score", {"samples": [{"prompt": "a"}]}, 400, "samples[0].response"),
        ("/score", {"samples": [{"prompt": [{"role": "user"}]}]}, 400, "prompt[0] is"),
        ("/score", {"samples": [{"columns": 1}]}, 400, "columns"),
        ("/score", {"samples": [{"finish": []}]}, 400, "finish"),
        ("/get_reward", {"query": ["a", "b"], "prompts": ["a"]}, 400, "as long as query"),
        ("/get_reward", {"query": ["a"], "prompts": ["b"]}, 400, "does not hold"),
        ("/get_reward", {"query": [""] * 4097}, 413, "4096"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(url, path, body, status, expected):
    reply = httpx.post(url + path, content=body if isinstance(body, bytes) else json.dumps(body))
    assert reply.status_code == status
    assert expected in reply.json()["error"]


def test_a_large_body_is_refused_before_it_is_sent_or_as_it_arrives(url):
    with contextlib.closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
        connection.request("POST", "/score", headers={"Content-Length": str(2**30)})
        assert connection.getresponse().status == 413
    assert httpx.post(f"{url}/score", content=iter([b" " * 2**20] * 17)).status_code == 413


def test_a_web_page_cannot_use_a_server_without_a_token(url):
    assert httpx.post(f"{url}/score", json={}, headers={"Origin": url}).status_code == 403


def test_a_token_guards_all_but_the_health_route_and_reaches_no_log(capfd):
    with served("t0ken", exact=EXACT) as address, httpx.Client(base_url=address) as client:
        replies = [
            client.post("/score", json={"samples": []}, headers=headers)
            for headers in ({}, {"Authorization": "Bearer no"}, {"Authorization": "Bearer t0ken"})
        ]
        assert [reply.status_code for reply in replies] == [401, 401, 200]
        assert client.get("/health").json() == {"status": "ok"}
        for password, status in (("t0ken", 200), ("no", 401)):
            in_url = address.replace("//", f"//me:{password}@")
            assert httpx.post(f"{in_url}/get_reward", json={"query": []}).status_code == status
        for stray in (b"\r", b"\0", b"x" * 9000):
            with socket.create_connection(("127.0.0.1", client.base_url.port)) as raw:
                raw.sendall(
                    b"POST /score HTTP/1.1\r\nAuthorization: Bearer t0ken%b\r\n\r\n" % stray
                )
                assert b" 400 " in raw.recv(100)
    assert "t0ken" not in str(capfd.readouterr())


def test_only_loopback_may_go_without_a_token(monkeypatch):
    monkeypatch.setenv("TOKEN", " ")
    for host in ("127.0.0.1", "::1", "localhost"):
        assert serving.read_token(host, "TOKEN") == ""
    for host in ("0.0.0.0", "::", "", "some-name"):
        with pytest.raises(InputError, match="Set TOKEN"):
            serving.read_token(host, "TOKEN")
    monkeypatch.setenv("TOKEN", "abc")
    assert serving.read_token("0.0.0.0", "TOKEN") == "abc"


def test_a_port_in_use_is_explained(url):
    with pytest.raises(InputError, match="cannot listen"):
        serving.serve({"exact": config(**EXACT)}, "127.0.0.1", httpx.URL(url).port)


def test_a_full_server_turns_clients_away_and_stays_healthy(monkeypatch):
    monkeypatch.setattr(serving, "MAX_REQUESTS", 1)

    async def crowd(app):
        async with TestClient(TestServer(app, host="127.0.0.1")) as client:
            body = {"query": ["a"]}
            first = asyncio.ensure_future(client.post("/get_reward", json=body))
            while not slow.requests:
                await asyncio.sleep(0.01)
            second, health = (
                await client.post("/get_reward", json=body),
                await client.get("/health"),
            )
            return (await first).status, second.status, second.headers["Retry-After"], health.status

    with (
        RewardServer(latency=1) as slow,
        open_panel({"slow": config("http", url=f"{slow.url}/score")}) as panel,
    ):
        app = serving.RewardServer(panel, "", QueryReader()).application()
        assert asyncio.run(crowd(app)) == (200, 503, "1", 200)
