"""Train, checkpoint and save a table that is larger than the memory that any process may have.

Four processes on loopback stand for hosts. It needs Linux, 16 GB of memory and 15 GB of disk.
"""

import os
import resource
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import fmjax

HOSTS, FEATURES, RANK, ROWS = 4, 2_000_000, 512, 4000
CAP = 3_800_000_000  # bytes of private memory, for each process


def capped() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))


with tempfile.TemporaryDirectory() as folder, socket.socket() as free:
    ids = np.random.default_rng(0).integers(0, FEATURES // 2, (ROWS, 2)) + np.array(
        [0, FEATURES // 2]
    )
    data, out = Path(folder, "train.svm"), Path(folder, "run")
    np.savetxt(data, np.column_stack([ids[:, 0] % 2, ids]), "%d %d:1 %d:1")
    free.bind(("127.0.0.1", 0))
    address = f"127.0.0.1:{free.getsockname()[1]}"
    free.close()
    line = [sys.executable, "-m", "fmjax", "fit", data, f"rank={RANK}", "epochs=1", "--out", out]
    line += ["optimizer=rowwise_adagrad", "early_stopping=false", "shard_tables=true"]
    line += ["checkpoint_seconds=0", "--coordinator", address, "--hosts", str(HOSTS), "--host-id"]
    environment = os.environ | {"FMJAX_CACHE": f"{folder}/cache", "JAX_PLATFORMS": "cpu"}
    hosts = [
        subprocess.Popen([*line, str(host)], env=environment, preexec_fn=capped)
        for host in range(HOSTS)
    ]
    assert [host.wait() for host in hosts] == [0] * HOSTS
    model = fmjax.load(out)
    print(f"the table has {model.params.v.nbytes / 1e9:.1f} GB, and the cap is {CAP / 1e9} GB")
    print(f"the saved model's training AUC is {model.evaluate(data)['metrics']['auc']:.3f}")
