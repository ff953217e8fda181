"""Time fmjax and the fastest peer for each feature in turn, each in a process of its own.

    python experiments/benchmark/run.py --peers .venv-peers/bin/python [PATTERN …]

docs/benchmarks.md gives the set-up and the method.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from cases import CASES, Case
from page import HEAD, row, write_page
from workloads import Workload

HERE = Path(__file__).parent


def call(python: str, side: str, job: str, options: dict, folder: Path) -> dict:
    if "shape" in options:
        work = Workload(str(folder), options["shape"], options["rows"])
        work.make()
        if job.startswith("xlearn") or job in ("parse", "command", "predict_command", "stream"):
            work.text("train", options.get("model") == "ffm")
    line = [python, HERE / f"{side}.py", job, json.dumps(options | {"folder": str(folder)})]
    return json.loads(
        subprocess.check_output(
            line, text=True, env={"TQDM_DISABLE": "1"} | os.environ
        ).splitlines()[-1]
    )


def measure(case: Case, args: argparse.Namespace) -> dict:
    found = {"group": case.group, "name": case.name, "peer_job": case.peer}
    found["ours"] = call(sys.executable, "ours", case.ours, case.options, args.folder)
    options = case.options if case.peer_options is None else case.peer_options
    if case.peer and case.peer.startswith("ours:"):
        found["peer"] = call(sys.executable, "ours", case.peer[5:], options, args.folder)
    elif case.peer and args.peers:
        python = (case.peer.startswith("torch") and args.torch) or args.peers
        found["peer"] = call(python, "peers", case.peer, options, args.folder)
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", default=[""], help="of 'group: name'")
    parser.add_argument("--peers", help="the Python that has the peers")
    parser.add_argument("--torch", help="the Python that has PyTorch, if it is another")
    parser.add_argument("--folder", type=Path, default=Path("runs/benchmark"), help="for scratch")
    parser.add_argument("--clicks", help="a click log of 1.2 M rows to use: .npz of ids, y, dims")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    if args.clicks:
        shutil.copy(args.clicks, Workload(args.folder, "clicks", 1_000_000).path)
    saved = args.folder / "results.json"
    results = json.loads(saved.read_text()) if saved.exists() else {}
    print(HEAD)
    for case in CASES:
        key = f"{case.group}: {case.name}"
        if any(re.search(pattern, key) for pattern in args.patterns):
            results[key] = measure(case, args)
            saved.write_text(json.dumps(results, indent=1))
            print(row(results[key]), flush=True)
    write_page(results, args.folder)
