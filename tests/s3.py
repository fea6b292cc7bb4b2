"""moto's S3 server on loopback, behind a gate that checks keys and plays faults."""

import logging
import secrets
import threading
from contextlib import suppress
from pathlib import Path

import httpx
from moto.core import DEFAULT_ACCOUNT_ID
from moto.moto_server.werkzeug_app import create_backend_app
from moto.s3.models import s3_backends
from werkzeug.exceptions import ClientDisconnected
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

SECRET = "secret-of-the-bucket"
STALL = "stall"


class S3Server:
    """Serves one new bucket, `uri`, inside a `with` block, to a client that has `environment`.

    `fault` gets each request, and returns None, `(status, error code)` or STALL.
    `changed` is called after each request that writes, while no other does.
    """

    def __init__(self, home):
        self.bucket = f"bucket-{secrets.token_hex(4)}"
        self.uri = f"s3://{self.bucket}"
        self.fault = self.changed = lambda request: None
        self._credentials = Path(home, "credentials")
        self._moto = create_backend_app("s3")
        self._writing, self._closed = threading.Lock(), threading.Event()
        self.renew_key()

    def __enter__(self):
        logging.getLogger("werkzeug").disabled = True
        self._server = make_server("127.0.0.1", 0, Request.application(self._gate), threaded=True)
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{self._server.port}"
        self.environment = {
            "AWS_ENDPOINT_URL": url,
            "AWS_SHARED_CREDENTIALS_FILE": str(self._credentials),
            "AWS_CONFIG_FILE": "/dev/null",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",  # So that every retry is Parley's or s3fs's.
        }
        httpx.put(f"{url}/{self.bucket}", headers={"Authorization": self.key}).raise_for_status()
        return self

    def __exit__(self, *_):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()

    def renew_key(self):
        """The old one expires, and the credentials file gets the new one."""
        self.key = f"KEY{secrets.token_hex(8).upper()}"
        keys = f"aws_access_key_id={self.key}\naws_secret_access_key={SECRET}\n"
        self._credentials.write_text(f"[default]\n{keys}")

    def objects(self, prefix=""):
        """As the server holds them, by key below the prefix."""
        found = self._stored.keys.items()
        return {k.removeprefix(prefix): v.value for k, v in found if k.startswith(prefix)}

    def unfinished_uploads(self):
        return len(self._stored.multiparts)

    @property
    def _stored(self):
        return s3_backends[DEFAULT_ACCOUNT_ID]["aws"].get_bucket(self.bucket)

    def _gate(self, request):
        expired = self.key not in request.headers.get("Authorization", "")
        fault = (400, "ExpiredToken") if expired else self.fault(request)
        if fault == STALL:  # It does not even read the body.
            self._closed.wait()
            fault = (500, "InternalError")
        if fault:
            with suppress(ClientDisconnected):
                request.get_data()
            status, code = fault
            return Response(f"<Error><Code>{code}</Code><Message>{code}</Message></Error>", status)
        if request.method in ("GET", "HEAD"):
            return Response.from_app(self._moto, request.environ, buffered=True)
        with self._writing:
            response = Response.from_app(self._moto, request.environ, buffered=True)
            self.changed(request)
        return response
