"""The address of a file or folder in an object store."""

import re
from dataclasses import dataclass, field, replace
from typing import Self

EXTRAS = {"s3": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure", "abfss": "azure"}
"""For each scheme, the extra that installs its client."""
TIMEOUT = 120.0

_BUCKET = re.compile(r"\w[\w.-]*")
_AZURE_CONTAINER = re.compile(r"[a-z0-9-]+@[a-z0-9]+\.(dfs|blob)\.core\.[a-z.]+")


def is_uri(text: str) -> bool:
    """Also one that has lost a slash by passing through a Path."""
    return bool(re.match(rf"[A-Za-z][\w+.-]*://|({'|'.join(EXTRAS)}):/", text))


def uri_problem(text: str) -> str | None:
    """It never quotes the URI, which may hold a secret."""
    if not is_uri(text):
        return None
    scheme, _, rest = text.partition("://")
    if not rest:
        return f"the URI must have the form {text.partition(':')[0]}://bucket/folder"
    bucket, _, path = rest.partition("/")
    if scheme not in EXTRAS:
        return "a URI begins with s3://, gs://, az:// or abfs://"
    named = _BUCKET.fullmatch(bucket) or ("abfs" in scheme and _AZURE_CONTAINER.fullmatch(bucket))
    if "?" in rest or (not named and "@" in rest):
        return "the URI seems to hold credentials. Remove them, and set them in the environment"
    if not named or "#" in path or {"", ".", ".."} & {*rest.rstrip("/").split("/")}:
        return f"the URI must have the form {scheme}://bucket/folder"
    return None


@dataclass(frozen=True, order=True)
class Uri:
    """It joins and prints as a Path does."""

    text: str
    timeout: float = field(default=TIMEOUT, compare=False)
    """Seconds that one request may take."""

    def __truediv__(self, name: str) -> Self:
        return replace(self, text=f"{self.text}/{name}")

    def __str__(self) -> str:
        return self.text

    @property
    def name(self) -> str:
        return self.text.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return replace(self, text=self.text.rpartition("/")[0])

    @property
    def scheme(self) -> str:
        return self.text.partition("://")[0]

    @property
    def parts(self) -> list[str]:
        """The bucket, and the names below it."""
        return self.text.partition("://")[2].split("/")
