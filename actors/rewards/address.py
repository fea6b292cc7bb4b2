"""Where a server is and how to be let in, and keeping both out of what is said about it."""

import json
import logging
import os
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import httpx

from actors.errors import InputError
from actors.rewards.rewarder import variable_name
from actors.settings import FromEnvironment

_SHORTEST_SECRET = 8
"""Characters. A shorter piece of a path, such as `v1` or `score`, is also an ordinary word."""


def url_problems(key: str, url: str) -> Iterator[str]:
    try:
        parsed = httpx.URL(url)
    except (httpx.InvalidURL, UnicodeError):
        parsed = httpx.URL()
    if parsed.userinfo:
        yield f"{key}: holds a user or password. Put the secret in a variable, and set api_key_env"
    elif (
        parsed.scheme not in ("http", "https") or not parsed.raw_host or (parsed.port or 0) > 65535
    ):
        yield f"{key}: needs an address such as http://127.0.0.1:8000/path"


class Address:
    def __init__(self, role: str, url: str, route: str, key_env: str | None, header: str) -> None:
        """`route` is added to a `url` that does not end in it yet, before any query."""
        written = url.expression if isinstance(url, FromEnvironment) else url
        self.url = _with_route(url, route)
        self.shown = _with_route(written, route).partition("?")[0]
        self.key = _read_key(role, key_env)
        self.headers = {"Content-Type": "application/json"}
        if self.key:
            self.headers[header] = f"Bearer {self.key}" if _is_bearer(header) else self.key
        unseen = [each for each in _pieces(url) if each not in written]
        self._secrets = dict.fromkeys(unseen, "[secret]") | (
            {self.key: "[key]"} if self.key else {}
        )
        if self.url != self.shown:
            logging.getLogger("httpx").setLevel(logging.WARNING)  # It logs each request's URL.

    def redact(self, found: Any) -> Any:
        """Text or parsed JSON without our secrets, which a server may echo."""
        if isinstance(found, dict):
            return {key: self.redact(value) for key, value in found.items()}
        if isinstance(found, list):
            return [self.redact(value) for value in found]
        if isinstance(found, str):
            for secret in sorted(self._secrets, key=len, reverse=True):
                escaped = json.dumps(secret)[1:-1]
                for form in (secret, escaped, escaped.replace("/", r"\/")):
                    found = found.replace(form, self._secrets[secret])
        return found

    def quote(self, found: object) -> str:
        """A server's words, made fit for a message: short, escaped, and without our secrets."""
        shown = self.redact(str(self.redact(found)))
        return repr(shown if len(shown) <= 400 else f"{shown[:250]} ... {shown[-150:]}")


def _with_route(url: str, route: str) -> str:
    base, mark, query = url.partition("?")
    return f"{base.rstrip('/').removesuffix(route)}{route}{mark}{query}" if route else url


def _is_bearer(header: str) -> bool:
    return header.lower() == "authorization"


def _pieces(url: str) -> Iterator[str]:
    """The path, the query and their longer parts, as they are sent and as a server reads them."""
    target = httpx.URL(url).raw_path.decode()
    parts = (part for part in re.split(r"[/?&=]", target) if len(part) >= _SHORTEST_SECRET)
    for piece in filter(None, (*(each.rstrip("/") for each in target.split("?")), *parts)):
        yield from (piece, unquote(piece))


def _read_key(role: str, variable: str | None) -> str:
    if not variable:
        return ""
    if not variable.isidentifier():
        raise InputError(f"{role}.api_key_env: needs the name of an environment variable")
    key = os.environ.get(variable, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        found = "holds characters that no header can carry" if key else "is not set"
        raise InputError(f"{role}.api_key_env: {variable_name(variable)} {found}")
    return key
