"""What a verbose fit shows: its columns, and a progress bar."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from fmjax.markup import format_table, printable

if TYPE_CHECKING:  # the core loop must not import the readers
    from fmjax.training.problem import Problem
    from fmjax.training.rank_problem import RankProblem

MAX_LISTED = 60  # columns
Report = Callable[[float, dict[str, float]], None]  # (epochs done, the last epoch's record)


def print_problem(problem: Problem | RankProblem) -> None:
    """Print each column's inferred type. Control characters in users' text are escaped."""
    target, columns = problem.target, problem.encoder.describe()
    held = "" if problem.mask is None else f" ({problem.mask.sum():,} held out for validation)"
    held += ", streamed from disk" * bool(problem.shards)
    print(f"{problem.rows:,} rows{held}, {problem.encoder.features:,} features")
    rest = [(name, kind) for name, kind in columns[MAX_LISTED:] if kind.startswith("dropped")]
    if more := len(columns[MAX_LISTED:]) - len(rest):
        rest.append(("…", f"{more:,} more columns"))
    print(format_table([*columns[:MAX_LISTED], *rest, (target.column, target.describe())]))
    for name, count in problem.unmatched.items():
        if count:
            print(printable(f"{name}: {count:,} rows match no key, and get blanks"))
    sys.stdout.flush()


@contextmanager
def progress_bar(epochs: int, shown: bool) -> Iterator[Report]:
    """A bar on a terminal, or in a notebook's output, that goes away when training ends."""
    if not shown or not (sys.stderr.isatty() or "ipykernel" in sys.modules):
        yield lambda done, record: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeElapsedColumn

    columns = "epoch {task.completed:.0f}/{task.total}", BarColumn(20), TimeElapsedColumn()
    with Progress(
        *columns, "{task.description}", console=Console(stderr=True), transient=True
    ) as bar:
        task = bar.add_task("", total=epochs)

        def report(done: float, record: dict[str, float]) -> None:
            figures = [f"{k} {v:.4f}" for k, v in record.items() if k not in ("epoch", "seconds")]
            bar.update(task, completed=done, description="  ".join(figures[:3]))

        yield report
