"""The files that a name stands for: a path, a glob, a folder, or `-` for standard input."""

import glob
import os
import re
import shutil
import sys
import tempfile
import weakref
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from fmjax.errors import InputError
from fmjax.files import StrPath
from fmjax.io import bundled
from fmjax.io.cells import INTEGER

STDIN = "-"
_WILDCARD = re.compile(r"[*?\[]")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_copies: weakref.WeakKeyDictionary[Any, Path] = weakref.WeakKeyDictionary()


class DataFile(NamedTuple):
    """One file to read.

    Attributes:
        path: where its bytes are.
        name: what messages call it.
        partition: the columns that Hive-style folders (`key=value/`) give all its rows.
    """

    path: Path
    name: str
    partition: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def at(cls, path: StrPath) -> DataFile:
        return cls(Path(path), os.fspath(path))


def files(name: StrPath) -> list[DataFile]:
    """The files in order. A folder's hidden files, and those that start with `_`, are left out."""
    if os.fspath(name) in (STDIN, "/dev/stdin"):
        return [DataFile(_standard_input(), "standard input")]
    path = root = bundled.locate(os.fspath(name))
    if path.is_dir():
        found = [p for p in path.rglob("*") if is_data(p.relative_to(path))]
    elif path.exists() or not _WILDCARD.search(str(path)):
        return [DataFile.at(path)]
    else:
        found = list(map(Path, glob.glob(str(path), recursive=True)))
        root = next(folder for folder in path.parents if not _WILDCARD.search(str(folder)))
    if not (found := sorted(filter(Path.is_file, found))):
        raise InputError(f"{name} matches no file")
    return [DataFile(p, str(p), _partition(p.parts[len(root.parts) : -1])) for p in found]


def is_data(relative: Path) -> bool:
    """Whether reading a folder takes in the file at this path within it."""
    return not any(part[0] in "._" and "=" not in part for part in relative.parts)


def _partition(folders: tuple[str, ...]) -> tuple[tuple[str, Any], ...]:
    def value(text: str) -> Any:
        return None if text == _HIVE_NULL else int(text) if INTEGER.fullmatch(text) else text

    pairs = (folder.split("=", 1) for folder in folders if "=" in folder[1:])
    return tuple((unquote(key), value(unquote(text))) for key, text in pairs)


def _standard_input() -> Path:
    """A temporary copy, made once, as training reads its rows several times."""
    if sys.stdin not in _copies:
        handle, name = tempfile.mkstemp(prefix="fmjax-stdin-")
        weakref.finalize(sys.stdin, Path(name).unlink, missing_ok=True)
        with open(handle, "wb") as copy:
            shutil.copyfileobj(sys.stdin.buffer, copy)
        _copies[sys.stdin] = Path(name)
    return _copies[sys.stdin]
