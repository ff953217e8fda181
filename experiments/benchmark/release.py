"""Time this code, an earlier release and the peer in turn, and give the medians of several rounds.

    python experiments/benchmark/release.py FOLDER --peers .venv-peers/bin/python [PATTERN …]

The folder holds the release's `fmjax/`. Each side of a case keeps one process for all its rounds.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from cases import RELEASE_CASES, Case
from page import duration, peer_name
from run import HERE, add_data_arguments, prepare_folder, prepared

HEAD = "| Case | fmjax | The release | Ratio | Peer | Its time | Ratio | Peak GB |\n" + "|---" * 8


def rounds(case: Case, args: argparse.Namespace) -> list[list[dict]]:
    """For this code, the release and any peer: the figures of each round."""
    sides = [
        (sys.executable, "ours", case.ours, {}),
        (sys.executable, "ours", case.ours, {"PYTHONPATH": str(args.release)}),
        *[(args.peers, "peers", case.peer, {})] * bool(case.peer and args.peers),
    ]
    options = prepared(case, case.options, args.folder)
    found: list[list[dict]] = [[] for _ in sides]
    with ExitStack() as stack:
        workers = [
            stack.enter_context(
                subprocess.Popen(
                    [python, HERE / f"{side}.py", job, options, "on request"],
                    env={"TQDM_DISABLE": "1"} | os.environ | environment,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
            for python, side, job, environment in sides
        ]
        for _ in range(args.rounds):
            for worker, figures in zip(workers, found, strict=True):
                print(file=worker.stdin, flush=True)
                figures.append(json.loads(next(s for s in worker.stdout if s.startswith("{"))))
    return found


def row(case: Case, found: list[list[dict]]) -> str:
    """The peaks are those of the first round, when each process is fresh."""
    ours, *others = (median(figures["seconds"] for figures in side) for side in found)
    release, *peer = ([duration(seconds), f"{seconds / ours:.1f}×"] for seconds in others)
    against = [peer_name(case.peer), *peer[0]] if peer else [""] * 3
    peaks = " / ".join(f"{side[0]['peak_gb']:.2f}" for side in found)
    return f"| {' | '.join([case.name, duration(ours), *release, *against, peaks])} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("release", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    add_data_arguments(parser)
    args = parser.parse_intermixed_args()
    prepare_folder(args)
    print(HEAD + "|")
    for case in RELEASE_CASES:
        if any(re.search(pattern, case.key) for pattern in args.patterns):
            print(row(case, rounds(case, args)), flush=True)
