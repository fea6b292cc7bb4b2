"""`parley serve`: a config's rewarders over HTTP, so that other trainers can use them."""

import asyncio
import base64
import hmac
import ipaddress
import json
import logging
import os
import signal
import socket
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from actors.config import TextConfig
from actors.errors import InputError, ParleyError
from actors.rewards import RewarderConfig
from actors.rewards.queries import QueryReader
from orchestrator.rewarding.local import Panel, open_panel
from orchestrator.rewarding.protocols import Refusal, routes
from orchestrator.telemetry.terminal import console, warn

MAX_BODY_BYTES = 16 * 2**20
MAX_REQUESTS = 256
"""Requests that may be in progress at once."""
BODY_SECONDS = 30.0

logger = logging.getLogger(__name__)
# aiohttp would log the line at which a request stops being HTTP, which may be the token's.
logger.addFilter(lambda r: not (r.exc_info and isinstance(r.exc_info[1], HttpProcessingError)))


def serve(
    configs: Mapping[str, RewarderConfig],
    host: str,
    port: int,
    token_env: str = "PARLEY_SERVE_TOKEN",
    policy: TextConfig | None = None,
) -> None:
    """Print the URL once ready, then answer until SIGINT or SIGTERM. Port 0 picks a free one."""
    token = read_token(host, token_env)
    # The port is taken first, so that a clash shows before any weights load.
    with _listen(host, port) as listener, open_panel(configs) as panel:
        asyncio.run(_run(RewardServer(panel, token, _reader(policy)).application(), listener))


def _reader(policy: TextConfig | None) -> QueryReader:
    try:
        return QueryReader(policy)
    except InputError as problem:  # The rewarders do not need it.
        warn(console(stderr=True), f"OpenRLHF's queries are read without a tokenizer: {problem}")
        return QueryReader()


def read_token(host: str, token_env: str) -> str:
    """The bearer token that clients must send. Only on loopback may there be none."""
    token = os.environ.get(token_env, "").strip()
    try:
        loopback = ipaddress.ip_address(host).is_loopback
    except ValueError:
        loopback = host == "localhost"
    if not token and not loopback:
        raise InputError(
            f"other machines can reach {host!r}, so serving on it needs a token. "
            f"Set {token_env}, or serve on 127.0.0.1"
        )
    return token


class RewardServer:
    def __init__(self, panel: Panel, token: str, reader: QueryReader) -> None:
        self.panel, self.token, self.routes = panel, token, routes(reader)
        self.in_progress = 0

    def application(self) -> web.Application:
        app = web.Application(client_max_size=MAX_BODY_BYTES)
        app.add_routes([web.get("/health", self._health)])
        app.add_routes([web.post(path, self._score) for path in self.routes])
        return app

    async def _health(self, request: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def _score(self, request: web.Request) -> web.Response:
        protocol = self.routes[request.path]
        self.in_progress += 1
        try:
            self._admit(request)
            body = await _read_body(request)
            outcomes = await self.panel.score(protocol.read(body))
            return web.json_response(protocol.write(body, outcomes))
        except Refusal as refusal:
            headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
            return web.json_response(
                {"error": str(refusal)}, status=refusal.status, headers=headers.get(refusal.status)
            )
        except ParleyError as error:  # The rewarder has done its retrying, so this is no 5xx.
            return web.json_response({"error": str(error)}, status=422)
        finally:
            self.in_progress -= 1

    def _admit(self, request: web.Request) -> None:
        """Refuse what the headers alone rule out, without reading the body."""
        if self.token:
            if not hmac.compare_digest(_token_of(request), self.token.encode(errors="replace")):
                raise Refusal(401, "needs the header Authorization: Bearer TOKEN")
        elif "Origin" in request.headers:  # Any page in a local browser can post to loopback.
            raise Refusal(403, "requests from web pages need a server that has a token")
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise _too_large()
        if self.in_progress > MAX_REQUESTS:
            raise Refusal(503, f"{MAX_REQUESTS} requests are in progress. Try again")


def _token_of(request: web.Request) -> bytes:
    """OpenRLHF sets no header, but its client sends the password of a URL."""
    scheme, _, sent = request.headers.get("Authorization", "").partition(" ")
    if scheme == "Basic":
        with suppress(ValueError):
            return base64.b64decode(sent).partition(b":")[2]
    return sent.encode(errors="replace") if scheme == "Bearer" else b""


def _too_large() -> Refusal:
    return Refusal(413, f"the body is over {MAX_BODY_BYTES // 2**20} MiB. Send smaller batches")


async def _read_body(request: web.Request) -> dict[str, Any]:
    try:
        async with asyncio.timeout(BODY_SECONDS):
            body = json.loads(await request.read())
    except TimeoutError:
        raise Refusal(408, f"the body did not arrive within {BODY_SECONDS:g} s") from None
    except web.HTTPRequestEntityTooLarge:
        raise _too_large() from None
    except (ValueError, RecursionError, web.RequestPayloadError) as error:
        raise Refusal(400, f"the body is not JSON: {error}") from None
    if not isinstance(body, dict):
        raise Refusal(400, "the body must be a JSON object")
    return body


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on {host} port {port}: {error}. Choose another") from None


async def _run(app: web.Application, listener: socket.socket) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    # A client that hangs up takes its waiting work with it.
    runner = web.AppRunner(
        app, logger=logger, access_log=None, handler_cancellation=True, shutdown_timeout=10
    )
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=4 * MAX_REQUESTS).start()
        host, port = listener.getsockname()[:2]
        print(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}", flush=True)
        await stop.wait()
    finally:
        await runner.cleanup()
