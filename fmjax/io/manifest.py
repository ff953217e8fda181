"""The record of what fmjax wrote in a folder. Nothing else there is ever replaced or deleted."""

import contextlib
import json
import shutil
from collections.abc import Iterable
from pathlib import Path

from fmjax.errors import InputError
from fmjax.files import atomic

NAME, VERSION = "fmjax-manifest.json", 1
MODEL_FILE = "model.safetensors"
CHECKPOINTS = "checkpoints"
RUN_FILES = ("config.toml", MODEL_FILE, "history.csv", "curves.svg", "report.html", "metrics.json")
SWEEP_FILES = ("sweep.toml", "trials", "best", "report.html")


class Manifest:
    """The names, relative to `folder`, that a run or a sweep has written or is about to write.

    A name is claimed before it is written, so the list stays true if the process is killed.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def names(self) -> set[str]:
        """Return the claimed names. A folder of release 0.2.0 is recognised by its content."""
        path = self.folder / NAME
        if not path.is_file():
            return _names_without_manifest(self.folder)
        try:
            stored = json.loads(path.read_bytes())
            if stored["version"] == VERSION:
                return set(map(str, stored["names"]))
        except ValueError, KeyError, TypeError:
            raise InputError(f"{path} is damaged; delete it, or choose another --out") from None
        raise InputError(f"{path} has format version {stored['version']}; upgrade fmjax")

    def exists(self) -> bool:
        """Whether fmjax has written in this folder."""
        return (self.folder / NAME).is_file() or bool(self.names())

    def check(self, names: Iterable[str]) -> None:
        """Raise InputError if something that fmjax did not write has one of these names."""
        ours = self.names()
        for name in names:
            path = self.folder / name
            if name not in ours and (path.exists() or path.is_symlink()):
                raise InputError(
                    f"{path} was not written by fmjax, and this run would replace it; "
                    "move it, or choose another --out"
                )

    def claim(self, names: Iterable[str]) -> None:
        """Add names to the list, unless they are the user's: see `check`."""
        names = set(names)
        self.check(sorted(names))
        self._write(self.names() | names)

    def delete(self, names: Iterable[str]) -> None:
        """Delete those of these folders that are on the list, and take them off it."""
        ours = self.names()
        if doomed := ours & set(names):
            for name in doomed:
                shutil.rmtree(self.folder / name, ignore_errors=True)
            self._write(ours - {name for name in doomed if not (self.folder / name).exists()})

    def _write(self, names: set[str]) -> None:
        with atomic(self.folder / NAME) as scratch:
            scratch.write_text(json.dumps({"version": VERSION, "names": sorted(names)}) + "\n")


def _names_without_manifest(folder: Path) -> set[str]:
    names: set[str] = set()
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        if "fmjax" in json.loads((folder / "metrics.json").read_bytes())["versions"]:
            names.update(RUN_FILES)
    with contextlib.suppress(OSError):
        if (folder / "sweep.toml").read_bytes().startswith(b"# data: "):
            names.update(SWEEP_FILES)
    for metadata in folder.glob(f"{CHECKPOINTS}/*/_METADATA"):
        name = metadata.parent.name
        if name.isdecimal() and b"('record',)" in metadata.read_bytes():
            names.add(f"{CHECKPOINTS}/{name}")
    return names
