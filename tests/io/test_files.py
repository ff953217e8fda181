"""No command harms a file that it did not write."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
from planted import clicks

import fmjax
from fmjax.data.shards import ShardWriter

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


@pytest.mark.parametrize(
    "line",
    [
        "predict run data/a.csv -o data/a.csv",
        "predict run data/*.csv -o data/a.csv",
        "predict run data -o data/a.csv",
        "predict run data -o data/new.csv",
        "predict run data/a.csv -o link.csv",
        "predict run link.csv -o ./data/../data/a.csv",
        "predict run data -o run/history.csv",
        "predict run/model.safetensors data -o run/model.safetensors",
        "predict run - -o data/a.csv",
        "explain run data -o out.svg --plot out.svg",
        "explain run data --plot run/curves.svg",
        "recommend run --user 101 --context price=1 --candidates data/*.csv -o data/a.csv",
        "compare . -o run/history.csv",
        "export run --format libfm -o run/config.toml --overwrite",
        "export run --format libfm -o model.txt --features model.txt",
        "fit run/history.csv --target loss --out run --overwrite",
        "fit data --target clicked --out data/run",
        "fit data/a.csv --from run --out run --overwrite",
        "run run/config.toml --out run --overwrite",
    ],
)
def test_no_output_lands_on_an_input(command, line, monkeypatch):
    write("data/a.csv", FRAME.to_csv(index=False))
    Path("link.csv").symlink_to("data/a.csv")
    command("fit data --target clicked epochs=2 l2=1 --out run")
    before = contents()
    with open("data/a.csv") as redirected:
        monkeypatch.setattr(sys, "stdin", redirected)
        message = command(line, fails=True)
    assert ("also an input" in message or "two outputs" in message) and contents() == before


@pytest.fixture
def streamed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FMJAX_CACHE", "cache")
    FRAME.to_csv("train.csv", index=False)
    config = {"data": {"train": "train.csv", "target": "clicked", "stream": True}}
    return lambda: fmjax.run(config, epochs=2, l2=1).metrics["validation"]


def test_any_damage_to_the_data_cache_is_mended(streamed):
    expected = streamed()
    stored = {path: path.read_bytes() for path in Path("cache/data").rglob("*") if path.is_file()}
    for number, (path, content) in enumerate(stored.items()):
        if damaged := [bytes(len(content)), content[:-1], None][number % 3]:
            path.write_bytes(damaged)
        else:
            path.unlink()
        assert streamed() == expected, path
    assert len(stored) > 10 and len(list(Path("cache/data").iterdir())) == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_encoding_leaves_nothing(streamed, number, monkeypatch):
    monkeypatch.setattr(ShardWriter, "close", lambda _: os.kill(os.getpid(), number))
    with pytest.raises(KeyboardInterrupt):
        streamed()
    assert list(Path("cache/data").iterdir()) == []


def test_what_a_killed_encoding_left_is_removed_but_a_live_one_is_not(streamed):
    fcntl = pytest.importorskip("fcntl")
    for name in ("partial-killed", "partial-live"):
        write(f"cache/data/{name}/new/train/0.ids")
    handle = os.open("cache/data/partial-live", os.O_RDONLY)
    fcntl.flock(handle, fcntl.LOCK_EX)
    streamed()
    os.close(handle)
    assert [path.name for path in Path("cache/data").glob("partial-*")] == ["partial-live"]
