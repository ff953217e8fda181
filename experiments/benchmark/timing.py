"""What both sides of the benchmark share: a timer, and the way to be called as a process."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from workloads import Workload


def timed(job: Callable[[], Any], budget: float = 2.0) -> dict[str, float]:
    """`cold` is the first call. `seconds` is the median of the later ones that fit the budget."""
    times: list[float] = []
    while len(times) < 2 or (sum(times[1:]) < budget and len(times) < 2000):
        began = time.perf_counter()
        job()
        times.append(time.perf_counter() - began)
        if times[0] > 30:  # start-up is then no part of it
            break
    return {"cold": times[0], "seconds": float(np.median(times[1:] or times))}


def log_loss(probability: np.ndarray, y: np.ndarray) -> float:
    return float(-np.mean(np.log(np.where(y > 0, probability, 1 - probability).clip(1e-15))))


def peak_gb() -> float | None:
    """Of this process alone: `getrusage` would count the parent's memory at the fork."""
    status = Path("/proc/self/status")
    lines = status.read_text().splitlines() if status.exists() else []
    return next((int(s.split()[1]) * 1024 / 1e9 for s in lines if s.startswith("VmHWM")), None)


def serve(jobs: dict[str, Any]) -> None:
    """`python side.py JOB OPTIONS_JSON` prints the job's figures as its last line."""
    options = json.loads(sys.argv[2])
    folder = options.pop("folder")
    if "shape" in options:
        options["work"] = Workload(folder, options.pop("shape"), options.pop("rows"))
    found = jobs[sys.argv[1]](**options)
    print("\n" + json.dumps({"peak_gb": peak_gb()} | found))
