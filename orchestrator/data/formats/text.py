"""Text files, in the encodings and line endings that editors and spreadsheets write."""

import bz2
import codecs
import gzip
import lzma
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from orchestrator.data.records import Records

UNPACKERS: dict[str, Callable[..., IO[Any]]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
_HEAD_CHARACTERS = 1 << 20


def open_text(path: Path) -> IO[str]:
    """Open with every line ending as "\\n".

    Bytes that are not UTF-8 come through as lone surrogates, so that their row can be named.
    """
    opener: Callable[..., IO[Any]] = UNPACKERS.get(path.suffix.lower(), open)
    with opener(path, "rb") as file:
        encoding = _encoding(file.read(256))
    return opener(path, "rt", encoding=encoding, errors="surrogateescape")


def _encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # With no mark, UTF-16 shows in the zero halves of its ASCII characters.
    if start.count(0) > len(start) // 8:
        return "utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"
    return "utf-8-sig"


def first_lines(path: Path) -> list[str]:
    """The first few lines that are not blank, from which the layout is recognised."""
    with open_text(path) as file:
        lines = file.read(_HEAD_CHARACTERS).split("\n")
    return [line for line in lines if line.strip()][:20]


def read_lines(path: Path) -> Records:
    """One prompt a line."""
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            # Files that were joined carry byte-order marks in the middle.
            if (prompt := line.strip("\ufeff\x1a\n")).strip():
                yield number, prompt
