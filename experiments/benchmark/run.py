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
from functools import cache
from pathlib import Path

from cases import CASES, DEVICE_CASES, HEADLINES, Case
from page import HEAD, row, write_page
from workloads import Workload

HERE = Path(__file__).parent


@cache  # two interfaces may share a peer's job
def call(python: str, side: str, job: str, options: str) -> dict:
    line = [python, HERE / f"{side}.py", job, options]
    output = subprocess.check_output(line, text=True, env={"TQDM_DISABLE": "1"} | os.environ)
    return json.loads(output.splitlines()[-1])


def prepared(case: Case, options: dict, folder: Path) -> str:
    """A job's options as JSON. Files are written here, so that no job's peak includes that."""
    if "shape" in options:
        work = Workload(folder, options["shape"], options["rows"])
        work.make()
        if re.search("xlearn|command|stream|read", f"{case.ours} {case.peer}"):
            work.text("train", options.get("model") == "ffm")
        if "suffix" in options:
            work.table_file(options["suffix"])
    return json.dumps(options | {"folder": str(folder)})


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("patterns", nargs="*", default=[""], help="of 'group: name'")
    parser.add_argument("--peers", help="the Python that has the peers")
    parser.add_argument("--folder", type=Path, default=Path("runs/benchmark"), help="for scratch")
    parser.add_argument("--clicks", help="a click log of 1.2 M rows to use: .npz of ids, y, dims")


def prepare_folder(args: argparse.Namespace) -> None:
    args.folder.mkdir(parents=True, exist_ok=True)
    if args.clicks:
        shutil.copy(args.clicks, Workload(args.folder, "clicks", 1_000_000).path)


def measure(case: Case, args: argparse.Namespace) -> dict:
    found = {"group": case.group, "name": case.name, "peer_job": case.peer}
    found["ours"] = call(
        sys.executable, "ours", case.ours, prepared(case, case.options, args.folder)
    )
    options = prepared(case, case.peer_options or case.options, args.folder)
    if case.peer and case.peer.startswith("ours:"):
        found["peer"] = call(sys.executable, "ours", case.peer.removeprefix("ours:"), options)
    elif case.peer and args.peers:
        python = (case.peer.startswith("torch") and args.torch) or args.peers
        found["peer"] = call(python, "peers", case.peer, options)
    if curve := found["ours"].get("curve"):  # the first time that it is as good, or else its best
        goal = max(found.get("peer", {}).get("log_loss", 0), min(loss for _, loss in curve))
        seconds, loss = min(point for point in curve if point[1] <= goal)
        found["ours"] = {"seconds": seconds, "log_loss": loss, "peak_gb": found["ours"]["peak_gb"]}
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_data_arguments(parser)
    parser.add_argument("--torch", help="the Python that has PyTorch, if it is another")
    parser.add_argument("--device", action="store_true", help="the cases for an accelerator")
    args = parser.parse_args()
    prepare_folder(args)
    cases, name = (DEVICE_CASES, "device") if args.device else (CASES, "results")
    saved = args.folder / f"{name}.json"
    results = json.loads(saved.read_text()) if saved.exists() else {}
    failed = []
    print(HEAD)
    for case in cases:
        if any(re.search(pattern, case.key) for pattern in args.patterns):
            try:
                results[case.key] = measure(case, args)
                print(row(results[case.key]), flush=True)
            except subprocess.CalledProcessError:
                results.pop(case.key, None)
                failed.append(case.key)
            saved.write_text(json.dumps(results, indent=1))
    write_page(
        [results[case.key] for case in cases if case.key in results], args.folder / name, HEADLINES
    )
    sys.exit(f"these cases failed: {'; '.join(failed)}" if failed else 0)
