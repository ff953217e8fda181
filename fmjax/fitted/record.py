"""All that a trained model consists of, as plain data. This is what its file holds."""

from typing import Annotated, Any, Literal

import jax
import msgspec
import numpy as np

from fmjax.config import Config
from fmjax.data.catalogue import Catalogue
from fmjax.data.derived import Block
from fmjax.data.encoding import Encoder
from fmjax.data.target import Target
from fmjax.errors import InputError
from fmjax.fitted.histories import Neighbours
from fmjax.models.interface import Tree

Arrays = dict[str, np.ndarray]  # the leaves of a pytree, by their paths


class Progress(msgspec.Struct, eq=False):
    """What training needs in order to go on.

    Attributes:
        optimizer: its name, or "custom".
        state: the optimiser's arrays.
        counts: [features], the weight of all the rows so far that held each feature.
        l2: [tables, groups], the penalties at the end.
    """

    optimizer: str
    state: Arrays
    counts: np.ndarray
    l2: np.ndarray
    learning_rate: float


class Posterior(msgspec.Struct, eq=False):
    """What goes with the draws of Gibbs sampling, or with the one result of ALS.

    Attributes:
        noise: [draws], the standard deviation of a regression's noise.
        cuts: [draws, classes − 1], between the classes of a probit.
        levels: the values of an ordinal target, standardised.
        sampled: False for ALS.
    """

    noise: np.ndarray
    cuts: np.ndarray
    levels: np.ndarray | None
    sampled: bool


class Background(msgspec.Struct, eq=False):
    """For each output and column, the training means of its own score and of its pooled vector."""

    own: np.ndarray
    vectors: np.ndarray


class Member(msgspec.Struct):
    """A candidate that `auto` kept, and its share of the raw score."""

    name: str
    weight: float


class Blend(msgspec.Struct, eq=False):
    """What `auto` chose. The features of `derived` follow the encoder's in the tables."""

    members: list[Member]
    derived: list[Block]

    def describe(self) -> str:
        members = sorted(self.members, key=lambda member: -member.weight)
        return " + ".join(f"{member.weight:.2f} × {member.name}" for member in members)


class Record(msgspec.Struct, eq=False, kw_only=True):
    """
    Attributes:
        config: the settings, without the paths of the data.
        params: the model's parameters; with a `posterior`, each table has a draw on axis 1.
        baseline: the best constant score on the training rows; None for an imported model.
        headerless: the number of columns in the training file, if it had no header.
        link: from a score to a probability.
        loss_probe: some values of the user's own loss and link, by which they are known again.
        normalized: rows are scaled as xLearn scales them.
        clip: the range that predictions are kept in, as libFM keeps them.
    """

    config: Config
    encoder: Encoder
    target: Target
    params: Arrays
    baseline: list[float] | None
    headerless: Annotated[int, msgspec.Meta(ge=1, le=2**20)] | None = None
    link: Literal["logistic", "probit"] = "logistic"
    loss_probe: list[float] | None = None
    normalized: bool = False
    clip: tuple[float, float] | None = None
    progress: Progress | None = None
    posterior: Posterior | None = None
    catalogue: Catalogue | None = None
    background: Background | None = None
    blend: Blend | None = None
    neighbours: Neighbours | None = None


def to_arrays(tree: Tree) -> Arrays:
    return {_name(path): np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def from_arrays(arrays: Arrays, like: Tree) -> Tree:
    names = [_name(path) for path, _ in jax.tree.leaves_with_path(like)]
    if sorted(names) != sorted(arrays):
        raise InputError(f"the arrays are {sorted(arrays)}, but {sorted(names)} are needed")
    return jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in names])


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def without_paths(config: Any) -> Any:
    """A model's config names no file: it may be shared, and its side tables are inside it."""
    data = msgspec.structs.replace(
        config.data, train="", validation=None, test=None, join=(), groups=None
    )
    train = msgspec.structs.replace(config.train, start=None)
    return msgspec.structs.replace(config, data=data, train=train)
