"""A run's folder appears whole or not at all, and never replaces another unasked."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from fmjax.errors import InputError
from fmjax.io import manifest
from fmjax.io.manifest import CHECKPOINTS, RUN_FILES, Manifest

RUNS = Path("runs")
_SCRATCH = ".partial-"


def next_free(name: str) -> Path:
    """`runs/name`, or `runs/name-2` and so on."""
    folders = (RUNS / (name + f"-{n}" * (n > 1)) for n in count(1))
    return next(folder for folder in folders if not folder.exists())


def latest(name: str) -> Path:
    """The last folder that `next_free` gave."""
    free = next_free(name)
    number = int(free.name.removeprefix(name)[1:] or 1)
    return RUNS / (name + f"-{number - 1}" * (number > 2))


def is_empty(folder: Path) -> bool:
    """Whether the folder holds nothing but the manifest and what a killed run was writing."""
    return not any(
        path.name != manifest.NAME and not path.name.startswith(_SCRATCH)
        for path in folder.glob("*")
    )


def check_free(
    folder: Path, overwrite: bool, remedy: str = "choose another --out, or add --overwrite"
) -> None:
    """Fail now, and not after training, if a run could not be written to the folder."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, not a folder")
    if not overwrite and not is_empty(folder):
        if any(name.startswith(CHECKPOINTS) for name in Manifest(folder).names()):
            raise InputError(f"{folder} holds an unfinished run; add --resume, or --overwrite")
        raise InputError(f"{folder} is not empty; {remedy}")
    Manifest(folder).check(RUN_FILES)
    _scratch(folder).rmdir()


@contextmanager
def replacing(folder: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a scratch folder, whose run files go into `folder` if the block finishes.

    If other files have taken their names meanwhile, the run is kept beside the folder.
    """
    scratch = _scratch(folder)
    try:
        Manifest(scratch).claim(RUN_FILES)
        yield scratch
        if not folder.exists():
            scratch.rename(folder)
            return
        replaceable = Manifest(folder).names() if overwrite else set()
        if any((folder / name).exists() for name in set(RUN_FILES) - replaceable):
            kept = scratch.rename(folder.with_name(f"{folder.name}-{uuid.uuid4().hex[:6]}"))
            raise InputError(f"{folder} was filled by something else; this run is in {kept}")
        Manifest(folder).claim(RUN_FILES)
        for name in RUN_FILES:  # metrics.json, which marks a finished run, is the last
            (scratch / name).replace(folder / name)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _scratch(folder: Path) -> Path:
    """Inside the folder if it exists, as it may be a mount point of its own."""
    scratch = (folder if folder.is_dir() else folder.parent) / f"{_SCRATCH}{uuid.uuid4().hex[:8]}"
    scratch.mkdir(parents=True)
    return scratch
