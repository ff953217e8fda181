"""Run a kernel on several threads, which meet at barriers."""

import sys
import threading
from collections.abc import Callable

import numpy as np

from fmjax.kernels.builder import LINE, VOID, Int, Kernel, Variable, is_x86
from fmjax.kernels.vectors import I32, I64, call

SPACING = 2 * LINE // 8  # words between two threads' counters
SPINS = 200  # before yielding the core: threads may outnumber cores


def signals(threads: int) -> np.ndarray:
    """Fresh memory for one run: word 0 asks the threads to stop, and then a counter for each."""
    return np.zeros((threads + 1) * SPACING, np.int64)


class Barrier:
    """Emits the points where every thread of a kernel waits for the others."""

    def __init__(self, k: Kernel, threads: int) -> None:
        self.k, self.threads = k, threads
        self.words = k.integers("signals", signals(threads))
        self.passed = Variable(k, self.words[(k.thread + 1) * SPACING])  # in earlier calls

    def wait(self) -> None:
        if self.threads == 1:
            return
        k, b = self.k, self.k.b
        number = self.passed.get() + 1
        self.passed.set(number)
        b.atomic_rmw("xchg", self.words.address((k.thread + 1) * SPACING), number.value, "release")
        spins = Variable(k, 0)
        with k.loop(1, self.threads + 1) as i, k.repeat(lambda: self._read(i * SPACING) < number):
            spins.set(spins.get() + 1)
            if is_x86():
                call(b, "llvm.x86.sse2.pause", VOID)
            with k.when(spins.get() > SPINS):
                call(b, "SwitchToThread" if sys.platform == "win32" else "sched_yield", I32)
                with k.when(self._read(0)):
                    k.leave()

    def _read(self, word: Int | int) -> Int:
        b = self.k.b
        return Int(b, b.load_atomic(self.words.address(word), "acquire", 8, typ=I64))


def run_on(threads: int, work: Callable[[int], None], stop: np.ndarray | None = None) -> None:
    """Call `work(0)` … `work(threads - 1)` at once. `stop` is the run's `signals`."""
    if threads == 1:
        return work(0)
    started, errors = [], []

    def guarded(number: int) -> None:
        try:
            work(number)
        except Exception as error:  # or its share of the result would be missing without a word
            errors.append(error)
            if stop is not None:
                stop[0] = 1

    try:
        for number in range(1, threads):
            started.append(threading.Thread(target=guarded, args=(number,), daemon=True))
            started[-1].start()
        work(0)
    except BaseException:  # such as Ctrl-C before all have started: none may wait for ever
        if stop is not None:
            stop[0] = 1
        raise
    finally:
        for thread in started:
            if thread.ident is not None:
                thread.join()
    if errors:
        raise errors[0]


def share(threads: int, count: int, work: Callable[[int], None]) -> None:
    """Call `work(0)` … `work(count - 1)`, with each thread taking the next that is free."""
    numbers = iter(range(count))

    def take(_: int) -> None:
        for number in numbers:
            work(number)

    run_on(max(min(threads, count), 1), take)
