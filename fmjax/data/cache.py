"""Folders of encoded data in the user's cache. One is whole and verified, or it is built again."""

import contextlib
import json
import os
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from fmjax.files import cache_folder, cleaning_up_when_terminated

CHECKSUMS = "checksums.json"
_PARTIAL = "partial-"


def cached_folder(key: str, build: Callable[[Path], None]) -> Path:
    """Return the folder for `key`. If it is absent or damaged, `build` fills a new one first."""
    folder = cache_folder() / "data" / key
    folder.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(folder.parent)
    if _is_intact(folder):
        return folder
    with cleaning_up_when_terminated(), _scratch(folder.parent) as scratch:
        build(scratch / "new")
        (scratch / "new" / CHECKSUMS).write_text(json.dumps(_checksums(scratch / "new")))
        if not _is_intact(folder):  # else another run has made the same meanwhile
            with contextlib.suppress(FileNotFoundError):
                folder.rename(scratch / "damaged")
            (scratch / "new").rename(folder)
    return folder


def _is_intact(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / CHECKSUMS).read_bytes()) == _checksums(folder))
    except OSError, ValueError:
        return False


def _checksums(folder: Path) -> dict[str, list[int]]:
    """The size and CRC-32 of each file."""
    found = {}
    for path in folder.rglob("*"):
        if path.is_file() and path.name != CHECKSUMS:
            with path.open("rb") as file:
                crc = 0
                while block := file.read(2**20):
                    crc = zlib.crc32(block, crc)
                found[path.relative_to(folder).as_posix()] = [file.tell(), crc]
    return found


@contextlib.contextmanager
def _scratch(parent: Path) -> Iterator[Path]:
    """A folder that is locked while it is in use, so that others can tell if it was abandoned."""
    scratch = parent / f"{_PARTIAL}{uuid.uuid4().hex}"
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        with _locked(parent, wait=True):
            scratch.mkdir()
            stack.enter_context(_locked(scratch, wait=True))
        yield scratch


def _remove_abandoned(parent: Path) -> None:
    """Delete what killed runs were building."""
    with _locked(parent, wait=True):
        for scratch in parent.glob(f"{_PARTIAL}*"):
            with _locked(scratch, wait=False) as abandoned:
                if abandoned:
                    shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def _locked(folder: Path, wait: bool) -> Iterator[bool]:
    """Yield whether this process holds the folder's lock. Some file systems have no such locks."""
    with contextlib.ExitStack() as stack:
        try:
            import fcntl

            handle = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, handle)
            fcntl.flock(handle, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            held = True
        except ImportError, OSError:
            held = False
        yield held
