"""The progress bar."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Report = Callable[[float, dict[str, float]], None]  # (epochs done, the last epoch's record)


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
