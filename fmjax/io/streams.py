"""Open a data file, compressed or not."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fmjax.errors import InputError
from fmjax.io.locations import DataFile

# Arrow's name for each codec, and how its files start.
CODECS = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9][1\x17]",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "lz4": rb"\x04\x22\x4d\x18",
}


def compression(file: DataFile) -> str | None:
    """The codec that the file's first bytes show, if any."""
    if file.path.is_fifo():
        raise InputError(f"{file.name} is a pipe; send it to standard input and name it -")
    with file.path.open("rb") as stream:
        start = stream.read(8)
    return next((codec for codec, magic in CODECS.items() if re.match(magic, start)), None)


@contextmanager
def open_bytes(file: DataFile) -> Iterator[io.BufferedReader]:
    """The decompressed bytes, less a UTF-8 byte-order mark."""
    codec = compression(file)
    try:
        with _decompressed(file, codec) if codec else file.path.open("rb") as stream:
            stream.read(3 * stream.peek(3).startswith(codecs.BOM_UTF8))
            yield stream
    except OSError as error:
        if codec is None or error.errno:
            raise
        raise InputError(f"{file.name} is a damaged {codec} file: {error}") from None


@contextmanager
def open_text(file: DataFile, encoding: str) -> Iterator[io.TextIOWrapper]:
    """Lines with their own endings."""
    remedy = 'set data.encoding, such as "cp1252", "latin-1" or "utf-16"'
    with open_bytes(file) as stream:
        try:
            text = io.TextIOWrapper(stream, encoding, newline="")
        except LookupError:
            raise InputError(f"unknown encoding {encoding!r}; {remedy}") from None
        try:
            with text:
                yield text
        except UnicodeError as error:
            detail = getattr(error, "reason", error)
            raise InputError(f"{file.name} is not {encoding} text ({detail}); {remedy}") from None


def _decompressed(file: DataFile, codec: str) -> Any:
    import pyarrow as pa  # plain sparse text is read without it

    return io.BufferedReader(pa.input_stream(str(file.path), codec), 2**16)
