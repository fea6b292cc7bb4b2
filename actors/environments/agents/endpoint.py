"""A worker's chat endpoint on loopback. A request's key says which episode it belongs to."""

import secrets
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Self

import xxhash
from aiohttp import web

from actors.environments.agents.conversation import Conversation
from actors.environments.agents.protocol import ChatRequest, Refusal, events

MAX_REQUEST_MIB = 8
_RETRIES = "x-stainless-retry-count"  # How OpenAI's clients mark a request that they send again.
_Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class Endpoint:
    base_url: str

    def __init__(self) -> None:
        self._conversations: dict[str, Conversation] = {}
        app = web.Application(client_max_size=MAX_REQUEST_MIB * 2**20, middlewares=[_refusals])
        app.router.add_post("/v1/chat/completions", self._chat)
        app.router.add_get("/v1/models", self._models)
        self._runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=1
        )

    async def __aenter__(self) -> Self:
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=4096).start()
        self.base_url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._runner.cleanup()

    @contextmanager
    def serving(self, conversation: Conversation) -> Iterator[str]:
        """Gives the key, which is good until the block ends."""
        key = f"parley-{secrets.token_hex(24)}"
        self._conversations[key] = conversation
        try:
            yield key
        finally:
            del self._conversations[key]
            conversation.end()

    async def _chat(self, http: web.Request) -> web.Response:
        conversation, body = self._authorize(http), await http.read()
        request = ChatRequest.read(body)
        retried = http.headers.get(_RETRIES, "0") != "0"
        reply = await conversation.reply(request, xxhash.xxh3_128_digest(body), retried)
        if request.stream:
            text = "".join(events(request, reply))
            return web.Response(text=text, content_type="text/event-stream")
        return web.json_response(reply)

    async def _models(self, http: web.Request) -> web.Response:
        self._authorize(http)
        model = {"id": "policy", "object": "model", "created": 0, "owned_by": "parley"}
        return web.json_response({"object": "list", "data": [model]})

    def _authorize(self, http: web.Request) -> Conversation:
        key = http.headers.get("Authorization", "").removeprefix("Bearer ")
        if key not in self._conversations:
            story = "this is the key of no episode under way. Use the api_key that the agent got"
            raise Refusal(story, "invalid_api_key", 401)
        return self._conversations[key]


@web.middleware
async def _refusals(request: web.Request, handler: _Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Refusal as raised:
        refusal = raised
    except web.HTTPRequestEntityTooLarge:
        refusal = Refusal(f"a request may have {MAX_REQUEST_MIB} MiB", "request_too_large", 413)
    except (web.HTTPNotFound, web.HTTPMethodNotAllowed):
        refusal = Refusal("this endpoint serves POST /v1/chat/completions", "unknown_url", 404)
    return web.json_response(refusal.body, status=refusal.status)
