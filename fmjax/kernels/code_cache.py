"""Compiled code on disk. A cache that is damaged or cannot be written only costs a compilation."""

from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from fmjax.files import atomic, cache_folder


def read_code(key: str) -> bytes | None:
    """Return what was written under `key`, or None if it is absent or fails its checksum."""
    with suppress(OSError):
        stored = _path(key).read_bytes()
        if stored[:32] == sha256(stored[32:]).digest():
            return stored[32:]
    return None


def write_code(key: str, code: bytes) -> None:
    """Store `code` behind its checksum, if the cache can be written."""
    with suppress(OSError), atomic(_path(key)) as scratch:
        scratch.write_bytes(sha256(code).digest() + code)


def _path(key: str) -> Path:
    return cache_folder(writable=False) / "kernels" / sha256(key.encode()).hexdigest()
