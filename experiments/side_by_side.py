"""Time a sweep of seeds and rates on a small table, one run after another and side by side."""

import subprocess
import sys
import time

import fmjax

RATES = [0.03, 0.06, 0.1, 0.15, 0.2, 0.3, 0.45, 0.6]
CONFIG = {
    "data": {"train": "bundled:weather-train", "target": "humid"},
    "sweep": {"seeds": list(range(10)), "space": {"learning_rate": RATES, "rank": [8, 16]}},
}

if len(sys.argv) == 1:  # each in a fresh process, so that both pay for compiling
    for jobs in "12":
        subprocess.run([sys.executable, __file__, jobs], check=True)
else:
    began = time.perf_counter()
    records = fmjax.sweep(CONFIG, jobs=int(sys.argv[1])).records
    total = sum(record["metrics"]["validation"]["rmse"] for record in records)
    print(f"jobs={sys.argv[1]}: {time.perf_counter() - began:.1f} s; sum of RMSEs {total!r}")
