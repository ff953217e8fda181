"""The data sets inside the package. `datasets/README.md` gives their source."""

from pathlib import Path
from typing import Any

from fmjax.errors import InputError

FOLDER = Path(__file__).with_name("datasets")
PREFIX = "bundled:"  # a path that starts so is inside the package
SPLITS = ("train", "validation", "test")
TARGETS = {"flights": "late", "weather": "humid"}


def locate(name: str) -> Path:
    return (
        FOLDER / f"{name.removeprefix(PREFIX)}.parquet" if name.startswith(PREFIX) else Path(name)
    )


def data_settings(name: str) -> dict[str, Any]:
    """The `[data]` table of a config for a bundled task."""
    return {"target": TARGETS[name]} | {split: f"{PREFIX}{name}-{split}" for split in SPLITS}


def load_dataset(name: str = "flights", split: str = "train") -> Any:
    """Load a split of a bundled data set.

    Args:
        name: "flights" (binary: did it arrive 15 minutes late?) or "weather" (dense regression).
        split: "train", "validation" or "test".

    Returns:
        A pandas frame, whose last column is the target.
    """
    if name not in TARGETS or split not in SPLITS:
        raise InputError(f"the data sets are {list(TARGETS)}, with the splits {list(SPLITS)}")
    import pandas as pd

    return pd.read_parquet(locate(data_settings(name)[split]))
