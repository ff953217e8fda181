"""Atomic writes, hashes of files, and the per-user cache folder."""

import atexit
import hashlib
import os
import shutil
import signal
import tempfile
import threading
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

StrPath = str | os.PathLike[str]


@contextmanager
def atomic(path: StrPath) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` only if the block finishes."""
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".{uuid.uuid4().hex[:8]}.{target.name}")
    try:
        yield scratch
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def cleaning_up_when_terminated() -> Iterator[None]:
    """Let SIGTERM unwind the block as Ctrl-C does, so that its scratch files are removed."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def content_hash(paths: Iterable[Path], more: str = "") -> str:
    digest = hashlib.sha256(more.encode())
    for path in paths:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:24]


def cache_folder(*, writable: bool = True) -> Path:
    """Return `FMJAX_CACHE`, or else the platform's cache for this user, and create it if need be.

    If that fails, a temporary folder stands in until the process exits. With `writable=False` a
    folder that can only be read will do, such as one that was filled when an image was built.
    """
    import platformdirs

    with suppress(OSError, RuntimeError, KeyError):  # the last two mean that there is no home
        given = os.environ.get("FMJAX_CACHE")
        folder = Path(given or platformdirs.user_cache_dir("fmjax"))
        if given or folder.is_absolute():  # older platformdirs leave "~" in place of a missing home
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.X_OK | (os.W_OK if writable else os.R_OK)):
                return folder
    return _temporary_folder()


@cache
def _temporary_folder() -> Path:
    folder, owner = Path(tempfile.mkdtemp(prefix="fmjax-")), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # a forked child must leave its parent's folder alone
            shutil.rmtree(folder, ignore_errors=True)

    return folder
