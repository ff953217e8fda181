"""Open a data file, gzipped or not."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fmjax.errors import InputError


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        if not file.seekable():
            raise InputError(f"{path} is a pipe; save it to a file first")
        if file.peek(2)[:2] != b"\x1f\x8b":
            yield file
            return
        try:
            with gzip.open(file) as unzipped:
                yield unzipped
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{path} is a damaged gzip file: {error}") from None


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[Any]:
    """Lines with their own endings, and without a byte-order mark."""
    remedy = 'set data.encoding, such as "cp1252", "latin-1" or "utf-16"'
    with open_bytes(path) as file:
        try:
            text = io.TextIOWrapper(
                file, "utf-8-sig" if is_utf8(encoding) else encoding, newline=""
            )
        except LookupError:
            raise InputError(f"unknown encoding {encoding!r}; {remedy}") from None
        try:
            with text:
                yield text
        except UnicodeError as error:
            detail = getattr(error, "reason", error)
            raise InputError(f"{path} is not {encoding} text ({detail}); {remedy}") from None


def is_utf8(encoding: str) -> bool:
    return encoding.lower().replace("_", "-") in ("utf-8", "utf8", "utf-8-sig")
