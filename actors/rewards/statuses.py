"""What a server means by a reply that is no success, as HTTP and OpenAI's API define it."""

import json
import time
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz

import httpx

UNAVAILABLE = {408, 425, 429, 502, 503, 504, 529}
"""What a server that is down or overloaded says, or its proxy."""
REJECTED = {400, 413, 422}
"""These may be about one request's content. Any other refusal would meet every request alike."""


def is_passing(response: httpx.Response) -> bool:
    """Whether the same request may yet succeed."""
    return response.status_code in (409, *UNAVAILABLE) or response.is_server_error


def forbids_retry(response: httpx.Response) -> bool:
    return bool(response.headers.get("x-should-retry") == "false")


def is_out_of_quota(status: int, text: str) -> bool:
    """OpenAI says so with 429, like a rate limit, which waiting does cure."""
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        error = json.loads(text)["error"]
        if {error.get("type"), error.get("code")} & {"insufficient_quota", "billing_not_active"}:
            return True
    return status == 402


def retry_after(headers: httpx.Headers) -> float:
    """In seconds. The standard header is either those or a date."""
    for header, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(ValueError):
            return max(0.0, float(headers.get(header, "")) * unit)
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(headers.get("retry-after", "")):
            return max(0.0, mktime_tz(date) - time.time())
    return 0.0
