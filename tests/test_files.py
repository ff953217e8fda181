"""No command harms a file that it did not write."""

import json
from pathlib import Path

import pytest
from planted import clicks

FRAME = clicks(200).drop(columns="rating")
OPTIONS = "--target clicked epochs=2 l2=1 checkpoint_seconds=0"


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def write(name, text="mine"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


@pytest.mark.parametrize("flag", ["--resume", "--overwrite"])
@pytest.mark.parametrize(
    "name", ["history.csv", "metrics.json", "config.toml", "checkpoints/1/a.pt", "checkpoints"]
)
def test_a_users_file_with_one_of_our_names_is_refused(command, flag, name):
    FRAME.to_csv("train.csv", index=False)
    write(f"exp/{name}")
    before = contents()
    command(f"fit train.csv {OPTIONS} --out exp {flag}", fails=True)
    assert contents() == before


def test_a_users_files_outlive_every_run_in_their_folder(command):
    FRAME.to_csv("train.csv", index=False)
    mine = ["exp/notes.txt", "exp/checkpoints/other.pt", "exp/checkpoints/best/weights"]
    for name in mine:
        write(name)
    for flag in ("--overwrite", "--overwrite", "--resume"):
        command(f"fit train.csv {OPTIONS} --out exp {flag}")
    assert [Path(name).read_text() for name in mine] == ["mine"] * 3
    assert sorted(path.name for path in Path("exp/checkpoints").iterdir()) == ["best", "other.pt"]


def test_a_manifest_cannot_name_files_outside_its_folder(command):
    FRAME.to_csv("train.csv", index=False)
    write("precious/file")
    names = ["../precious", "checkpoints/../../precious"]
    write("exp/fmjax-manifest.json", json.dumps({"version": 1, "names": names}))
    command(f"fit train.csv {OPTIONS} --out exp --overwrite")
    assert Path("precious/file").read_text() == "mine"
