"""Share a sweep's runs with other processes. A small fit holds Python's lock, so threads cannot.

This process works too, and never waits for a worker to start. If a worker fails for any reason, its
run is done here, where an error of the run's own is then raised as usual.
"""

import logging
import os
import pickle
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, suppress
from queue import SimpleQueue
from typing import Any

import jax

from fmjax import plugins
from fmjax.machine import available_cores, sharing_cores

_FAILED = object()


def side_by_side(
    work: Callable[..., Any], tasks: Sequence[tuple[Any, ...]], processes: int
) -> Generator[tuple[int, Any]]:
    """Yield (i, work(*tasks[i])) as each is done. Each other process gets a pickle of `work`."""
    waiting, done = deque(range(len(tasks))), SimpleQueue[tuple[int, Any]]()

    def feed(worker: Any, setup: bytes) -> None:
        number = None
        with suppress(OSError, ValueError, EOFError, IndexError, pickle.PickleError):
            _ask(worker, setup)
            while True:
                number = waiting.popleft()
                done.put((number, _ask(worker, pickle.dumps(tasks[number]))))
                number = None
        if number is not None:
            done.put((number, _FAILED))

    with ExitStack() as stack:
        setup = _setup(work) if processes > 1 else None
        if setup:
            stack.enter_context(sharing_cores(processes))
        for _ in range(processes - 1 if setup else 0):
            threading.Thread(target=feed, args=(_start(stack), setup), daemon=True).start()
        for _ in tasks:
            number, result = None, _FAILED
            if done.empty():
                with suppress(IndexError):
                    number = waiting.popleft()
            if number is None:
                number, result = done.get()
            yield number, work(*tasks[number]) if result is _FAILED else result


def _setup(work: Callable[..., Any]) -> bytes | None:
    """All that a worker needs to compute what this process would; None if it cannot be sent."""
    options = {k: v for k, v in jax.config.values.items() if isinstance(v, bool | int | str)}
    try:
        return pickle.dumps((options, plugins.pickled_with_registered(work)))
    except Exception as error:  # the user's code may hold anything
        logging.getLogger("fmjax").warning("the runs go one after another, as %s", error)
        return None


def _start(stack: ExitStack) -> Any:
    environment = {
        "OMP_NUM_THREADS": str(available_cores()),
        "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
    }
    worker = subprocess.Popen(
        [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
        env=os.environ | environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )
    stack.enter_context(suppress(BrokenPipeError))
    stack.enter_context(worker)
    stack.callback(worker.kill)
    return worker


def _ask(worker: Any, message: bytes) -> Any:
    worker.stdin.write(message)
    worker.stdin.flush()
    return pickle.load(worker.stdout)


def serve() -> None:
    """Be a worker, until the input ends. Whatever the user's code prints is dropped."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    options, pickled = pickle.load(sys.stdin.buffer)
    for name, value in options.items():
        if jax.config.values.get(name, value) != value:
            jax.config.update(name, value)
    work, answer = plugins.unpickled_with_registered(pickled), None
    jax.devices()
    while True:
        answers.write(pickle.dumps(answer))
        answers.flush()
        answer = work(*pickle.load(sys.stdin.buffer))
