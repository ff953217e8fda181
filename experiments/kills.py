"""Kill runs at 20 random moments, resume them, and compare their bits with an unbroken run's."""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import fmjax

KILLS = 10  # for each solver
SETTINGS = {
    "optax": ["data.stream=true", "epochs=60", "patience=60"],
    "gibbs": ["solver=gibbs", "epochs=60", "rank=4", "draws=10"],
}


def start(settings: list[str], out: Path) -> subprocess.Popen:
    line = ["run", "flights", *settings, "checkpoint_seconds=0", "--out", str(out), "--resume"]
    return subprocess.Popen([sys.executable, "-m", "fmjax", *line], stdout=subprocess.DEVNULL)


def saved(out: Path) -> set[Path]:
    return set(out.glob("checkpoints/[0-9]*"))


for solver, settings in SETTINGS.items():
    with tempfile.TemporaryDirectory() as folder:
        whole, broken, kills = Path(folder, "whole"), Path(folder, "broken"), 0
        assert start(settings, whole).wait() == 0
        for turn in range(KILLS):
            before, process = saved(broken), start(settings, broken)
            while turn % 3 and process.poll() is None and saved(broken) <= before:
                time.sleep(0.01)  # two kills in three fall while it trains and saves
            time.sleep(random.uniform(0, 0.5 if turn % 3 else 3))
            kills += process.poll() is None
            process.kill()
            process.wait()
        assert start(settings, broken).wait() == 0
        same = all(
            map(np.array_equal, fmjax.load(whole).params, fmjax.load(broken).params, strict=True)
        )
        print(f"{solver}: {kills} kills, and the bits are {'the same' if same else 'DIFFERENT'}")
