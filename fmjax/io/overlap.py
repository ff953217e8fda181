"""Refuse an output that would land on one of the same command's inputs."""

import contextlib
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from fmjax.errors import InputError
from fmjax.files import StrPath
from fmjax.io import manifest
from fmjax.io.locations import STDIN, files, is_data
from fmjax.io.manifest import MODEL_FILE, Manifest

Names = Iterable[StrPath | None]


def check_outputs(outputs: Names, data: Names = (), stored: Names = ()) -> None:
    """Raise InputError if writing the outputs would harm an input, or one another.

    Args:
        outputs: the files or folders that will be replaced.
        data: inputs that are a file, a glob, a folder of data, or standard input.
        stored: inputs that are a file, a run, a sweep, or a folder of those.
    """
    targets: dict[Path, StrPath] = {}
    for output in filter(None, outputs):
        path = Path(output).resolve()
        if os.fspath(output) == STDIN or (path.exists() and not (path.is_file() or path.is_dir())):
            continue  # standard output, or a device
        if path in targets:
            raise InputError(f"{output} is named for two outputs")
        targets[path] = output
    inputs = [(name, _harms_data) for name in data] + [(name, _harms_stored) for name in stored]
    for name, harms in inputs:
        if name and targets and (harmed := harms(list(targets), name)):
            raise InputError(
                f"{targets[harmed]} is also an input, through {name}; choose another output"
            )


def _harms_data(targets: list[Path], name: StrPath) -> Path | None:
    if os.fspath(name) == STDIN:
        with contextlib.suppress(OSError, ValueError, AttributeError):  # it may not be a file
            given = os.fstat(sys.stdin.fileno())
            return next(
                (t for t in targets if t.exists() and os.path.samestat(given, t.stat())), None
            )
        return None
    folder = Path(name).resolve()
    for target in targets:  # a new file in a folder of data would be read as data the next time
        if folder.is_dir() and folder in target.parents and is_data(target.relative_to(folder)):
            return target
    return _holding(targets, [file.path for file in files(name)])


def _harms_stored(targets: list[Path], name: StrPath) -> Path | None:
    root = Path(name).resolve()
    for target in targets:
        for folder in target.parents:
            if folder.is_relative_to(root):
                listed = Manifest(folder).names() | {manifest.NAME}
                if any(target.is_relative_to(folder / entry) for entry in listed):
                    return target
    return _holding(targets, [root / MODEL_FILE if root.is_dir() else root])


def _holding(targets: list[Path], paths: list[Path]) -> Path | None:
    """The first target that is one of these files, or a folder above one."""
    existing = [target for target in targets if target.exists()]
    for path in filter(Path.exists, paths if existing else ()):
        for target in existing:
            if target.samefile(path) or target in path.resolve().parents:
                return target
    return None
