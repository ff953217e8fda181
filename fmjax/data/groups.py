"""libFM's group file: one group number for each feature id, a line each."""

from hashlib import blake2b

import numpy as np

from fmjax.config import Name
from fmjax.data.sparse import renumbered
from fmjax.errors import InputError
from fmjax.io.locations import DataFile
from fmjax.io.streams import open_text
from fmjax.io.table import Source, Table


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


def auc_groups(source: Source, name: Name) -> np.ndarray:
    """A hash of each row's value in the column, so that parts of the data agree; 0 if missing."""
    if not isinstance(source, Table):
        raise InputError(f"{source.source} has no named columns, so it has no data.auc_group")
    levels, codes = source[source.resolve(name)].levels()
    digests = (blake2b(text.encode(errors="replace"), digest_size=8).digest() for text in levels)
    return (np.frombuffer(b"".join(digests), np.int64) * (levels != ""))[codes]
