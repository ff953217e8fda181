"""What both sides of the benchmark share: a timer, and the way to be called as a process."""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from workloads import Workload

STATUS = Path("/proc/self/status")


def timed(job: Callable[[], Any], budget: float = 2.0) -> dict[str, float]:
    """`cold` is the first call. `seconds` is the median of the later ones that fit the budget."""
    times: list[float] = []
    while len(times) < 2 or (sum(times[1:]) < budget and len(times) < 2000):
        began = time.perf_counter()
        job()
        times.append(time.perf_counter() - began)
        if times[0] > 15:  # start-up is then a small part of it
            break
    return {"cold": times[0], "seconds": float(np.median(times[1:] or times))}


def log_loss(probability: np.ndarray, y: np.ndarray) -> float:
    return float(-np.mean(np.log(np.where(y > 0, probability, 1 - probability).clip(1e-15))))


def peak_gb(status: str | None = None) -> float | None:
    """Of one process alone: `getrusage` would count the parent's memory at the fork."""
    if status is None:
        status = STATUS.read_text() if STATUS.exists() else ""
    found = re.search(r"VmHWM:\s*(\d+)", status)
    return found and int(found[1]) * 1024 / 1e9


def process(code: str, *arguments: object) -> str:
    """The output of a new Python that runs `code`, followed by its status."""
    code += f"\nprint(open({str(STATUS)!r}).read())" * STATUS.exists()
    line = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.check_output(line, text=True, env={"USER": "benchmark"} | os.environ)


def timed_process(code: str, *arguments: object, before: Callable[[], Any] = dict) -> dict:
    """`timed`, for a whole process. `before` is called ahead of each."""
    outputs = []
    found = timed(lambda: (before(), outputs.append(process(code, *arguments))), 3)
    return found | {"peak_gb": peak_gb(outputs[-1])}


def serve(jobs: dict[str, Any]) -> None:
    """`python side.py JOB OPTIONS_JSON` prints the job's figures as its last line.

    With a further argument, it does so once for each line of its input.
    """
    options = json.loads(sys.argv[2])
    folder = options.pop("folder")
    if "shape" in options:
        options["work"] = Workload(folder, options.pop("shape"), options.pop("rows"))
    for _ in sys.stdin if sys.argv[3:] else [None]:
        found = jobs[sys.argv[1]](**options)
        print("\n" + json.dumps({"peak_gb": peak_gb()} | found), flush=True)
