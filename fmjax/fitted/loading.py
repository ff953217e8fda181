"""Open a saved model, and check that its parts fit together."""

from functools import lru_cache
from typing import Any

import jax

from fmjax.arrays import all_finite
from fmjax.data.catalogue import id_parts
from fmjax.data.derived import check_blocks
from fmjax.errors import InputError
from fmjax.files import StrPath
from fmjax.fitted import storage
from fmjax.fitted.model import Fitted
from fmjax.forks import check_jax_usable
from fmjax.models import registry
from fmjax.models.interface import Model, Tree, split
from fmjax.objectives import BUILT_IN
from fmjax.user_code import UserCode


def load(path: StrPath, model: Model | None = None, loss: Any = None) -> Fitted:
    """Open a saved model. No code runs from the file, and JAX does not start.

    Args:
        path: a model file, or a run's folder.
        model: your own `Model`, if it was trained with one.
        loss: your own loss, if it was trained with one. Without it, what needs it is refused.

    Returns:
        The `Fitted` model.

    Raises:
        InputError: if the file is damaged, or is from a newer format version.
    """
    record = storage.read(path)
    try:
        code = UserCode(model, loss).checked()
        trained, given = record.config.train.loss, code.named_in(record.config).train.loss
        if trained in (None, *BUILT_IN) and record.target.classes:  # it takes the same logits
            code = code._replace(loss=None)
        elif given != trained and trained != code.loss.name:
            raise InputError(
                f"it was trained with the loss {trained or 'squared'}, not with {given}"
            )
        fitted = Fitted(record, code)
        _check_shapes(fitted)
        if code.loss is not None and fitted.target.task != "ranking":
            _ = fitted.task  # which refuses other code than the model was trained with
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return fitted


def _check_shapes(fitted: Fitted) -> None:
    """The kernels trust these sizes, so a file must not lie about them."""
    record, encoder, model = fitted.record, fitted.encoder, fitted.model
    encoder.check()
    check_blocks(fitted.derived, encoder.features)
    features = encoder.features + fitted.crosses + sum(len(b.groups) for b in fitted.derived)
    fitted.target.check()
    if record.catalogue is not None:
        record.catalogue.check(encoder)
    if record.neighbours is not None:
        if record.catalogue is None or fitted.target.task != "ranking":
            raise InputError("it holds item-item weights, which only a ranker has")
        record.neighbours.check(id_parts(encoder)[record.catalogue.item].size)  # type: ignore[arg-type]
    if (posterior := record.posterior) is not None:
        levels = fitted.target.labels.shape if fitted.target.levels else None
        draws = posterior.noise.size
        found = (
            posterior.noise.shape,
            posterior.cuts.shape,
            getattr(posterior.levels, "shape", None),
        )
        if not draws or found != ((draws,), (draws, levels[0] - 1 if levels else 1), levels):
            raise InputError("the draws do not match their cuts")
    if (progress := record.progress) is not None:
        tables = len(jax.tree.leaves(split(model.tables, model.tables)[1]))
        shapes = progress.counts.shape, progress.l2.shape[:-1]
        narrow = progress.l2.size < tables * len(getattr(encoder, "parts", ()))
        if shapes != ((features,), (tables,)) or narrow:
            raise InputError("the counts and penalties do not match the tables")
    if not fitted.is_fm and (record.normalized or posterior or record.background):
        raise InputError("it holds parts that only the model fm has")

    sizes = len(encoder.columns), fitted.rank
    if fitted.config.model.name in registry.BUILT_IN and fitted.code.model is None:
        small = _shapes(model, *sizes, posterior.noise.size if posterior else len(fitted.classes_))
    else:
        check_jax_usable()
        small = model.init(jax.random.key(0), 1, *sizes)
    trees = map(jax.tree.leaves, (model.tables, small, fitted.params))
    for table, like, array in zip(*trees, strict=True):
        shape = (features, *like.shape[1:]) if table else like.shape
        if record.blend and like.ndim > record.params["w"].ndim:
            # The ranks of a blend's members add up.
            shape = *shape[:-1], max(array.shape[-1:], default=0) or 1
        if array.shape != shape or array.dtype.kind != like.dtype.kind:
            raise InputError(f"an array has the shape {array.shape} where the model has {shape}")
        if not all_finite(array):
            raise InputError("the parameters are not all finite")


@lru_cache(maxsize=64)
def _shapes(model: Model, fields: int, rank: int, copies: int) -> Tree:
    """Of the parameters for one feature. JAX does not start, so the process may still fork.

    `copies` tells stacked models apart, which otherwise compare equal.
    """
    return jax.eval_shape(lambda: model.init(jax.random.key(0), 1, fields, rank))
