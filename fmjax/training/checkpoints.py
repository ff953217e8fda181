"""Checkpoints through orbax. Each is a folder that gets its name only once it is whole."""

import contextlib
import json
import signal
import threading
import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fmjax.data.rules import RULES
from fmjax.errors import InputError, Interrupted
from fmjax.executors.large_tables import ShardedTable
from fmjax.io.manifest import CHECKPOINTS, Manifest

VERSION = 2
CODE = "your code"  # the key of its fingerprints in a run's identity
SHARDED = "sharded"  # the folder of the tables that the hosts write together, as .npy files
PARTIAL = ".partial"  # the folder in which a checkpoint is written
Saved = tuple[dict[str, Any], dict[str, Any]]  # JSON, and pytrees of arrays by name


class Checkpoints:
    """Saves every `seconds`, and at Ctrl-C or SIGTERM.

    The first host writes them, except that each host writes its own rows of large sharded tables.

    Attributes:
        identity: the settings and the data's hash, which a resumed run must share.
        idle: the keys without effect, which version 1 let a run have.
        state: the fields of the `TrainState` that `resume` read.
        rules: those by which the run inferred its schema; see `fmjax.data.rules`.
    """

    def __init__(self, run: Path, identity: Callable[[], dict[str, Any]], seconds: float) -> None:
        self.folder = run.absolute() / CHECKPOINTS
        self._manifest = Manifest(run.absolute())
        self.identity = cache(identity)
        self.seconds = seconds
        self.rules = RULES
        self.idle: set[str] = set()
        self.state: dict[str, Any] = {}
        self._arrays: dict[str, list[Any]] = {}
        self._last, self._interrupted = time.monotonic(), False

    def resume(self) -> bool:
        """Read the latest one, if there is any."""
        if not (numbers := self._numbers()):
            return False
        path = self.folder / str(numbers[-1])
        try:
            arrays = _checkpointer().restore(path)
            for file in path.glob(f"{SHARDED}/*.npy"):
                name, leaf = file.stem.split(".")
                arrays.setdefault(name, {})[leaf] = np.load(file, mmap_mode="r")
            record = json.loads(np.asarray(arrays.pop("record")).tobytes())
        except Exception as error:  # orbax and its storage raise many kinds
            raise InputError(f"{path} is damaged: {_first_line(error)}") from None
        if record["version"] not in range(1, VERSION + 1):
            raise InputError(f"{path} has format version {record['version']}; upgrade fmjax")
        check_same(record["identity"], self.identity(), self.folder.parent, self.idle)
        self._arrays = {
            n: [np.asarray(t[str(i)]) for i in range(len(t))] for n, t in arrays.items()
        }
        record = _from_version_1(record) if record["version"] == 1 else record
        self.state, self.rules = record["state"], record["rules"]
        return True

    def take_arrays(self) -> dict[str, list[Any]]:
        """The leaves of each pytree that `resume` read, for the first learner that asks."""
        arrays, self._arrays = self._arrays, {}
        return arrays

    def offer(self, saved: Callable[[], Saved]) -> None:
        """Call this wherever training could go on from."""
        due, stop = _agreed([time.monotonic() - self._last >= self.seconds, self._interrupted])
        if due or stop:
            self._write(*saved())
            self._last = time.monotonic()
        if stop:
            raise Interrupted(f"interrupted; add --resume to go on from {self.folder}")

    def check_free(self) -> None:
        """Raise InputError if the user's own files have names that checkpoints take."""
        if self.folder.is_file():
            self._manifest.check([CHECKPOINTS])
        self._manifest.check(map(_listed, self._entries()))

    def clear(self) -> None:
        """Delete this run's checkpoints, and their folder if that leaves it empty."""
        if jax.process_index() == 0 and self._entries():
            self._remove_all_but(None)
            with contextlib.suppress(OSError):
                self.folder.rmdir()

    @contextlib.contextmanager
    def catching_interrupts(self) -> Iterator[None]:
        """A signal waits for the next `offer`, as a step may be half done. A second does not."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return

        def handle(*_: Any) -> None:
            if self._interrupted:
                raise KeyboardInterrupt
            self._interrupted = True

        earlier = {
            number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)
        }
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _write(self, state: dict[str, Any], trees: dict[str, Any]) -> None:
        """Raises OSError on every host if any could not do its part."""
        sharded: dict[str, ShardedTable] = {}
        arrays: dict[str, Any] = {}
        for name, tree in trees.items():
            for i, leaf in enumerate(jax.tree.leaves(tree)):
                if isinstance(leaf, ShardedTable):
                    sharded[f"{SHARDED}/{name}.{i}.npy"] = leaf
                else:
                    arrays.setdefault(name, {})[str(i)] = np.asarray(leaf)
        first_host, scratch = jax.process_index() == 0, self.folder / PARTIAL / "next"
        keep = str(max(self._numbers(), default=0)) if first_host else "0"
        number = str(int(keep) + 1)

        def begin() -> None:
            record = {"version": VERSION, "identity": self.identity(), "state": state}
            text = json.dumps(record | {"rules": self.rules}, default=lambda array: array.tolist())
            self._remove_all_but(keep)
            self._manifest.claim(map(_listed, [PARTIAL, number]))
            scratch.parent.mkdir(parents=True)
            _checkpointer().save(scratch, arrays | {"record": np.frombuffer(text.encode(), "u1")})
            for file, table in sharded.items():
                (scratch / SHARDED).mkdir(exist_ok=True)
                table.create(scratch / file)

        def write_own_rows() -> None:
            for file, table in sharded.items():
                table.write(scratch / file)

        try:
            self._together(begin, first_host)
            self._together(write_own_rows, True)
            self._together(lambda: scratch.rename(self.folder / number), first_host)
        finally:
            if first_host:
                with contextlib.suppress(OSError):
                    self._remove_all_but(str(max(self._numbers(), default=0)))

    def _together(self, work: Callable[[], Any], takes_part: bool) -> None:
        """Do some of the writing, and wait for the other hosts."""
        problem = None
        try:
            if takes_part:
                work()
        except Exception as error:
            full = "No space" in str(error) or "ENOSPC" in str(error)
            problem = "the disk is full" if full else f"cannot write ({_first_line(error)})"
        if _agreed([problem is not None])[0]:
            raise OSError(f"{self.folder}: {problem or 'no checkpoint'}; earlier ones are kept")

    def _remove_all_but(self, keep: str | None) -> None:
        self._manifest.delete(_listed(name) for name in self._entries() if name != keep)

    def _entries(self) -> list[str]:
        """The names in the folder that a checkpoint could have, whoever wrote them."""
        names = (path.name for path in self.folder.glob("*"))
        return [name for name in names if name.isdecimal() or name == PARTIAL]

    def _numbers(self) -> list[int]:
        ours = self._manifest.names()
        return sorted(int(n) for n in self._entries() if n != PARTIAL and _listed(n) in ours)


def _listed(entry: str) -> str:
    """The manifest's name for an entry of the checkpoint folder."""
    return f"{CHECKPOINTS}/{entry}"


def _from_version_1(record: dict[str, Any]) -> dict[str, Any]:
    """It kept the loop's position apart from what the layers around the loop had noted."""
    state, outer = record["position"], record["outer"]
    first = outer.get("first")
    if record["identity"]["train.solver"] != "optax":  # it was written at the end of a sweep
        state["epoch"] = len(state["history"]) + 1
        first = first and [first[0], first[0][-1]["epoch"], *first[1:]]
    names = "history", "best_epoch", "validation", "diagnostics"
    state["first"] = first and dict(zip(names, [*first, None], strict=False))
    return {"state": state | {"penalties": outer.get("schedule", [])}, "rules": 1}


def check_same(then: dict[str, Any], now: dict[str, Any], run: Path, idle: set[str]) -> None:
    now = json.loads(json.dumps(now))
    if CODE not in then:  # version 1 did not record the user's code
        own = [key for key, value in now.items() if key == CODE or str(value).startswith("custom")]
        own += [key for key in then if key.partition(".")[2] in idle]
        if (then.get("train.optimizer"), now.get("train.optimizer")) == ("adagrad", "auto"):
            own.append("train.optimizer")  # its default, which such a run keeps
        then = then | {key: now.get(key) for key in own}
    if changed := [key for key in then | now if then.get(key) != now.get(key)]:
        raise InputError(f"{run} cannot be resumed: {', '.join(changed)} changed since it began")


def check_shapes(saved: list[Any], like: Any) -> None:
    """Raise InputError unless a checkpoint's arrays have the shapes of the pytree `like`."""
    if list(map(np.shape, saved)) != list(map(np.shape, jax.tree.leaves(like))):
        raise InputError(
            "the checkpoint does not fit the features that the data now gives; finish the run with "
            "the release that began it, or start again with --overwrite"
        )


def _agreed(flags: list[bool]) -> list[bool]:
    """Whether any host has each flag set."""
    if jax.process_count() == 1:
        return flags
    from jax.experimental.multihost_utils import process_allgather

    return process_allgather(np.array(flags)).any(0).tolist()


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp

    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(host, {host}, f"host{host}")
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _first_line(error: Exception) -> str:
    return (str(error).splitlines() or [type(error).__name__])[0][:200]
