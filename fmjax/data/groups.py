"""libFM's group file: one group number for each feature id, a line each."""

import numpy as np

from fmjax.data.sparse import renumbered
from fmjax.errors import InputError
from fmjax.io.locations import DataFile
from fmjax.io.streams import open_text


def read_groups(path: str, features: int) -> np.ndarray:
    """It may go on past the training rows' last id, to cover those of a test file."""
    groups = []
    with open_text(DataFile.at(path), "latin-1") as text:
        for number, line in enumerate(text, 1):
            for word in line.split():
                if not (word.isdecimal() and len(word) < 10):
                    raise InputError(f"{path}:{number}: {word[:30]!r} is not a group number")
                groups.append(int(word))
    if len(groups) < features:
        raise InputError(f"{path} has groups for {len(groups):,} of the {features:,} features")
    return renumbered(np.array(groups[:features]))
