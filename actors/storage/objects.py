"""Object stores, through fsspec. Every request has a deadline, and is tried again if it fails."""

import contextlib
import functools
import os
import re
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import Any, NamedTuple, TypeVar

import tenacity

from actors.errors import InputError, RunError
from actors.storage.uri import EXTRAS, Uri

T = TypeVar("T")
Blocks = Callable[[], Iterable[bytes | memoryview]]

PART = 32 * 2**20
"""Bytes in one request. S3 takes 10,000 parts, so a file holds up to 312 GiB."""
ATTEMPTS = 6
"""Of a patient request. At the start, where a typo is likelier than an outage, there are two."""


class StoreError(RunError):
    """The store gave no usable answer. That says nothing of what it holds."""


class Entry(NamedTuple):
    size: int | None
    """None for a folder."""
    version: str
    """Changes when the content does."""


def write(file: Uri, blocks: Blocks, patient: bool = True) -> None:
    def upload(client: Any) -> None:
        stream = _within(file.timeout, client.open, file.text, "wb", block_size=PART)
        try:
            for block in blocks():
                left = memoryview(block).cast("B")
                while left:  # The client then holds one part at most, and all are of one size.
                    room = PART - stream.tell() % PART
                    _within(file.timeout, stream.write, left[:room])
                    left = left[room:]
            _within(file.timeout, stream.close)
        except FileNotFoundError as error:  # Of the bucket, or of the upload.
            raise OSError(f"not found: {error}") from None
        finally:
            stream.closed = True  # Or the garbage collector would commit the half that it has.

    _retrying("write", file, upload, patient)


def read(file: Uri, start: int, size: int) -> bytes:
    def get(client: Any) -> bytes:
        try:
            return bytes(client.cat_file(file.text, start=start, end=start + size))
        except OSError:
            if start < client.size(file.text):
                raise
            return b""  # S3 refuses a range that begins at the end.

    return _request("read", file, get) if size else b""


def size(file: Uri) -> int:
    return int(_request("read", file, lambda client: client.size(file.text)) or 0)


def entries(folder: Uri, patient: bool = True) -> dict[str, Entry]:
    try:
        listed = _request("list", folder, lambda c: c.ls(folder.text, detail=True), patient)
    except FileNotFoundError:
        return {}
    depth = len(folder.parts)
    return {
        names[depth]: Entry(
            each["size"] if each["type"] == "file" else None,
            str(each.get("ETag") or each.get("etag")),
        )
        for each in listed
        if len(names := each["name"].strip("/").split("/")) > depth  # Not the folder itself.
    }


def remove(place: Uri) -> None:
    for name in _request("list", place, lambda client: client.find(place.text)):
        with contextlib.suppress(FileNotFoundError):
            _request("remove", place, lambda client: client.rm_file(name))  # noqa: B023


def abort_uploads(folder: Uri) -> None:
    """S3 keeps the parts of an unfinished upload, unlisted and billed. The others expire them."""

    def abort(client: Any) -> None:
        bucket, *names = folder.parts
        found = client.call_s3(
            "list_multipart_uploads", Bucket=bucket, Prefix="/".join(names) + "/"
        )
        for upload in found.get("Uploads", []):
            client.abort_mpu(bucket, upload["Key"], upload["UploadId"])

    if folder.scheme == "s3":
        with contextlib.suppress(StoreError, FileNotFoundError):  # It takes rights of its own.
            _request("clean", folder, abort, patient=False)


def _request(verb: str, place: Uri, action: Callable[[Any], T], patient: bool = True) -> T:
    return _retrying(verb, place, lambda c: _within(place.timeout, action, c), patient)


def _retrying(verb: str, place: Uri, action: Callable[[Any], T], patient: bool) -> T:
    """Each new attempt has a new client, which reads the credentials again."""
    root = f"{place.scheme}://{place.parts[0]}"
    final = (FileNotFoundError, InputError)
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type() & tenacity.retry_if_not_exception_type(final),
        stop=tenacity.stop_after_attempt(ATTEMPTS if patient else 2),
        wait=tenacity.wait_exponential(place.timeout / 120, exp_base=2.5),  # A minute in all.
        before_sleep=lambda _: _client.cache_clear(),
        reraise=True,
    )
    try:
        return retrying(lambda: action(_client(root)))
    except FileNotFoundError:
        raise FileNotFoundError(2, "No such file", place.text) from None
    except InputError:
        raise
    except Exception as error:  # Each client has errors of its own.
        _client.cache_clear()
        # Some quote the request, whose query may be its signature.
        reason = re.sub(r"\?\S+", "", str(error).strip().partition("\n")[0]).rstrip(".")
        raise StoreError(f"cannot {verb} {place}: {reason or type(error).__name__}") from None


def _within(seconds: float, call: Callable[..., T], *arguments: Any, **options: Any) -> T:
    """The clients wait for ever on a server that has stopped reading, and cannot be interrupted."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call(*arguments, **options))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="store", daemon=True).start()
    if not wait([outcome], seconds).done:
        raise TimeoutError(f"no answer in {seconds:g} s")
    return outcome.result()


@functools.cache
def _client(root: str) -> Any:
    import fsspec

    os.environ.setdefault("GCSFS_NO_TELEMETRY", "1")  # For that, it would ask where it runs.
    try:  # Other processes write too, so no listing may be remembered.
        return fsspec.url_to_fs(root, use_listings_cache=False, skip_instance_cache=True)[0]
    except ImportError:
        extra = EXTRAS[root.partition("://")[0]]
        raise InputError(
            f"{root} needs a client that is not installed. "
            f"Run this on every node: pip install 'parley-rlhf[{extra}]'"
        ) from None
