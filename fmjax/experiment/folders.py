"""A run's folder appears whole or not at all, and never replaces another unasked."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from fmjax.errors import InputError
from fmjax.training.checkpoints import FOLDER as CHECKPOINTS

RUNS = Path("runs")


def next_free(name: str) -> Path:
    """`runs/name`, or `runs/name-2` and so on."""
    folders = (RUNS / (name + f"-{n}" * (n > 1)) for n in count(1))
    return next(folder for folder in folders if not folder.exists())


def latest(name: str) -> Path:
    """The last folder that `next_free` gave."""
    free = next_free(name)
    number = int(free.name.removeprefix(name)[1:] or 1)
    return RUNS / (name + f"-{number - 1}" * (number > 2))


def check_free(
    folder: Path, overwrite: bool, remedy: str = "choose another --out, or add --overwrite"
) -> None:
    """Also fails now, and not after training, if the folder cannot be made."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, not a folder")
    if (folder / CHECKPOINTS).exists() and not overwrite:
        raise InputError(f"{folder} holds an unfinished run; add --resume, or --overwrite")
    if folder.exists() and any(folder.iterdir()) and not overwrite:
        raise InputError(f"{folder} is not empty; {remedy}")
    _scratch(folder).rmdir()


@contextmanager
def replacing(folder: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a scratch folder, whose files go into `folder` if the block finishes.

    Files in `folder` that the run does not write are left alone.
    """
    scratch = _scratch(folder)
    try:
        yield scratch
        if not folder.exists():
            scratch.rename(folder)
            return
        if not overwrite and any(f != scratch and f.name != CHECKPOINTS for f in folder.iterdir()):
            kept = scratch.rename(folder.with_name(f"{folder.name}-{uuid.uuid4().hex[:6]}"))
            raise InputError(f"{folder} was filled by something else; this run is in {kept}")
        for file in sorted(scratch.iterdir(), key=lambda f: f.name == "metrics.json"):  # it is last
            file.replace(folder / file.name)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _scratch(folder: Path) -> Path:
    """Inside the folder if it exists, as it may be a mount point of its own."""
    scratch = (folder if folder.is_dir() else folder.parent) / f".partial-{uuid.uuid4().hex[:8]}"
    scratch.mkdir(parents=True)
    return scratch
