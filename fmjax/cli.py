"""The `fmjax` command: its arguments, and its errors as one line."""

import argparse
import gc
import os
import re
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from fmjax import __version__
from fmjax.errors import DivergenceError, InputError
from fmjax.files import cleaning_up_when_terminated
from fmjax.markup import printable


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="fmjax", description="Factorization machines in JAX.")
    parser.add_argument("--version", action="version", version=f"fmjax {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, summary: str, *positional: str, overrides: bool = True) -> Any:
        sub = commands.add_parser(name, help=summary, description=summary)
        for argument in positional:
            sub.add_argument(argument, metavar=argument.upper())
        if name not in ("compare", "import"):
            text = "run this Python file first; it calls fmjax.register"
            sub.add_argument("--plugin", action="append", metavar="FILE", help=text)
        if overrides:
            sub.add_argument("overrides", nargs="*", metavar="key.path=value")
        return sub.add_argument

    def writes_folder(add: Any) -> None:
        add("--out", type=Path, metavar="DIR", help="the folder to write; a new one under runs/")
        add("--overwrite", action="store_true", help="replace an earlier run in that folder")
        add("--resume", action="store_true", help="go on from that folder's checkpoint")
        add("--distributed", action="store_true", help="join the hosts that a cluster has started")
        add("--coordinator", metavar="HOST:PORT", help="or join them by the first one's address")
        add("--hosts", type=int, metavar="N", help="with --coordinator: how many there are")
        add("--host-id", type=int, metavar="I", help="with --coordinator: this one's, from 0")

    def writes_table(add: Any) -> None:
        formats = "in the format of its name: .csv, .tsv, .jsonl, .parquet, .feather, .csv.gz, …"
        add("-o", "--output", type=Path, metavar="FILE", help=f"{formats}; else CSV on stdout")

    writes_folder(command("run", "train from a TOML config, or the task `flights`", "config"))

    add = command("fit", "train on a file, with no config", "train")
    add("--target", metavar="COLUMN", help="its name, or its position from 0")
    add("--test", metavar="FILE")
    add("--validation", metavar="FILE", help="for early stopping; else rows are held out")
    add("--from", dest="start", metavar="MODEL", help="go on training this model")
    writes_folder(add)

    add = command("sweep", "search a config's [sweep] table; run it again to resume", "config")
    add("--out", type=Path, metavar="DIR", help="its folder; runs/NAME-sweep by default")
    add("--jobs", type=int, metavar="N", help="processes side by side; all cores on small data")

    add = command("compare", "tabulate runs and sweeps over their seeds", overrides=False)
    add("folders", nargs="+", type=Path, metavar="DIR", help="runs, sweeps, or folders of them")
    add("--by", type=_names, metavar="KEY,…", help="each method's best setting, as by model.name")
    add("--metric", help="that chooses it on validation rows, and that is tested")
    add("--baseline", metavar="METHOD", help="add a paired test against this one")
    add("--columns", type=_names, metavar="NAME,…", help="such as test_auc,p,parameters,seconds")
    formats = ["table", "csv", "latex", "markdown"]
    add("--format", choices=formats, help="by default, as the output's suffix")
    writes_table(add)

    add = command("predict", "write a result for each row of a file", "model", "data")
    add("--keep", action="append", default=[], metavar="COLUMN", help="copy it to the output")
    add("--interval", type=float, metavar="LEVEL", help="such as 0.9, for a Gibbs model")
    add("--std", action="store_true", help="the standard deviation, for a Gibbs model")
    writes_table(add)

    add = command("recommend", "write the best items for each user", "model", overrides=False)
    add("users", nargs="?", metavar="USERS", help="a file; by default every known user")
    add("overrides", nargs="*", metavar="key.path=value")
    add("--user", action="append", metavar="ID", help="in place of a file; repeat it for more")
    add("-k", type=int, default=10)
    add("--context", action="append", default=[], metavar="COLUMN=VALUE")
    add("--candidates", type=Path, metavar="FILE", help="the items to choose among")
    add("--include-seen", action="store_true", help="also offer items that a user had in training")
    add("--history", type=Path, metavar="FILE", help="interactions of new users, to fold in")
    add("--similar-to", action="append", metavar="ITEM", help="list similar items instead")
    add("--vectors", action="store_true", help="write the items' vectors instead")
    add("--user-column", metavar="NAME", help="if training did not show it")
    add("--item-column", metavar="NAME")
    writes_table(add)

    add = command("explain", "write each column's Shapley value in each row", "model", "data")
    add("--table", choices=["values", "importance", "pairs", "interactions"], default="values")
    add("--row", type=int, help="from 0, for pairs and for a plot of one row")
    add("--plot", type=Path, metavar="FILE", help="a .png, .svg or .pdf")
    add("--label", help="the class to explain, if there are several")
    add("--keep", action="append", default=[], metavar="COLUMN", help="copy it to the output")
    writes_table(add)

    add = command("evaluate", "metrics, calibration and unseen values on a file", "model", "data")
    add("--json", action="store_true", help="print JSON")

    add = command("check-gradients", "compare hand, autodiff and numeric gradients")
    add("--model", metavar="NAME", help="a built-in or registered one; else the forms of the FM")
    add("--seed", type=int, default=0)

    add = command("import", "convert a libFM, xLearn or torchfm model", "file", overrides=False)
    add("--format", required=True, choices=["libfm", "xlearn", "torchfm"])
    add("--link", choices=["logistic", "probit", "identity"], help="identity is regression")
    add("--normalized", action=argparse.BooleanOptionalAction, help="did xLearn normalise rows?")
    add("--field-sizes", type=_integers, metavar="N,N,…", help="torchfm's field_dims")
    add("--clip", type=float, nargs=2, metavar=("LOW", "HIGH"), help="libFM's range of targets")
    add("-o", "--output", type=Path, required=True, metavar="MODEL")
    add("--overwrite", action="store_true")

    add = command(
        "export", "write a model as ONNX, or for libFM or torchfm", "model", overrides=False
    )
    add("--format", required=True, choices=["onnx", "libfm", "torchfm"])
    add(
        "-k", type=int, help="the number of items that a ranker's ONNX graph returns; 10 by default"
    )
    add("--features", type=Path, metavar="FILE", help="also write each id's name, as CSV")
    add("-o", "--output", type=Path, required=True, metavar="FILE")
    add("--overwrite", action="store_true")
    return parser


def _names(text: str) -> list[str]:
    return [part.strip() for part in text.split(",")]


def _integers(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    args, extra = parser.parse_known_args(arguments)
    if extra and (not hasattr(args, "overrides") or any(re.match("-.", a) for a in extra)):
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    if args.command is None:
        parser.print_help()
        return 2
    if extra:  # overrides may follow options
        args.overrides += extra
    try:
        commands = _import_commands() if arguments is None else import_module("fmjax.commands")
        with cleaning_up_when_terminated():
            for path in getattr(args, "plugin", None) or ():
                import_module("fmjax.plugins").import_plugin(path)
            return getattr(commands, args.command.replace("-", "_") + "_command")(args) or 0
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt as interrupt:
        return _fail(str(interrupt) or "interrupted", 130)
    except MemoryError:
        trains = args.command in ("run", "fit", "sweep")
        return _fail("out of memory" + "; try data.hash_buckets or a lower model.rank" * trains)
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except (InputError, DivergenceError) as error:
        return _fail(str(error))
    except Exception as error:
        if getattr(args, "plugin", None) and (
            blamed := import_module("fmjax.plugins").blame(error)
        ):
            return _fail(blamed)
        if not _among_hosts() or not re.search(
            "Gloo|UNAVAILABLE|DEADLINE|NCCL|onnection", str(error)
        ):
            raise
        return _fail("another host was lost; start them all again with --resume")


def _import_commands() -> Any:
    """With the settings that only a process of our own may have."""
    gc.disable()  # collecting while JAX is imported finds nothing, and costs a tenth of a second
    commands = import_module("fmjax.commands")
    gc.freeze()
    gc.enable()
    commands.set_up()
    return commands


def _fail(message: str, status: int = 1) -> int:
    print(f"fmjax: error: {printable(message)}", file=sys.stderr, flush=True)
    if _among_hosts():  # JAX would wait at exit for the others, which are waiting for this one
        os._exit(status)
    return status


def _among_hosts() -> bool:
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()
