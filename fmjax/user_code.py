"""The user's own code, which a config can only name."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial, wraps
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from fmjax import objectives
from fmjax.config import Config, with_keys
from fmjax.errors import InputError
from fmjax.models import registry
from fmjax.models.interface import Model, map_marked
from fmjax.models.layers import training_scores
from fmjax.models.registry import CUSTOM
from fmjax.objectives import Objective


class UserCode(NamedTuple):
    """A model, loss, optimiser or callback in place of what the config names."""

    model: Model | None = None
    loss: Any = None
    optimizer: optax.GradientTransformation | None = None
    callback: Callable[..., Any] | None = None

    @property
    def given(self) -> list[str]:
        return [name for name, code in zip(self._fields, self, strict=True) if code is not None]

    def checked(self) -> UserCode:
        """With a bare function as an objective; InputError for something of the wrong kind."""
        model, loss, optimizer, _ = self
        if not isinstance(model, Model | None):
            raise InputError(f"{model!r} is not a model; fmjax.make_model makes one")
        if optimizer is not None and not (
            hasattr(optimizer, "init") and hasattr(optimizer, "update")
        ):
            raise InputError(f"{optimizer!r} is not an optax transformation")
        if isinstance(loss, Objective | None):
            return self
        if not callable(loss):
            raise InputError(f"{loss!r} is not a loss: a name, or a function of (score, target)")
        return self._replace(loss=Objective(getattr(loss, "__name__", "loss"), loss, bare=True))

    def named_in(self, config: Config) -> Config:
        """The config, saying that this code was used. Running it again then asks for the code."""
        names = {"name": self.model and CUSTOM, "optimizer": self.optimizer and CUSTOM}
        if self.loss is not None:
            names["loss"] = CUSTOM if self.loss.bare else f"{CUSTOM}:{self.loss.name}"
        return with_keys(config, **{key: name for key, name in names.items() if name})

    def with_registered(self, config: Config) -> UserCode:
        """With the model and the loss that `config` names, where those are registered ones."""
        model, loss, name = self.model, self.loss, config.train.loss
        if model is None and config.model.name not in registry.BUILT_IN:
            model = registry.build(config.model)
        if loss is None and name in objectives.OBJECTIVES.keys() - objectives.BUILT_IN:
            loss = objectives.OBJECTIVES[name]
        return self._replace(model=model, loss=loss).checked()

    def settled(self) -> UserCode:
        """Under new identities, so that nothing compiled before an edit of the code is reused."""
        model, loss, optimizer, callback = self
        if loss is not None:
            function = loss.function
            loss = replace(loss, function=wraps(function)(lambda *a, **k: function(*a, **k)))
        return UserCode(model and model.current(), loss, optimizer and _plain(optimizer), callback)

    def fingerprints(self, config: Config) -> dict[str, str]:
        """For each piece that changes what is trained, a label that tells it from other code."""
        found = {}
        params: Any = {"w0": np.zeros((), np.float32), "v": np.ones((7, 4), np.float32)}
        if self.model is not None:
            params = self.model.init(jax.random.key(0), 7, 3, 4)
            rows = map_marked(lambda table: table[:3], self.model.tables, params)
            traced = _traced(self.model.score, rows, np.ones(3, np.float32), np.arange(3))
            if self.model.stochastic:  # a rate of dropout shows only in training
                row = rows, np.ones(3, np.float32), np.arange(3)
                traced = traced, _traced(partial(_in_training, self.model), *row)
            found["model"] = f"{config.model.name}@{_digest(traced, params)}"
        if self.loss is not None:
            loss = self.loss.with_options(config.train.loss_options)
            traces = [_traced(loss, np.zeros(shape, "f4"), np.float32(1)) for shape in [(), 3]]
            found["loss"] = f"{loss.name}@{_digest(traces, loss.predict(np.arange(3.0)[:, None]))}"
        if self.optimizer is not None:
            state = self.optimizer.init(params)
            traced = _traced(self.optimizer.update, params, state, params)
            found["optimizer"] = f"{CUSTOM}@{_digest(traced, state)}"
        return found


def _plain(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """The optimiser with any random key in its state held as integers, which can be saved."""

    def is_key(leaf: Any) -> bool:
        return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)

    def unwrapped(state: Any) -> Any:
        return jax.tree.map(lambda a: jax.random.key_data(a) if is_key(a) else a, state)

    def update(grads: Any, state: Any, params: Any = None) -> Any:
        like = jax.eval_shape(optimizer.init, params)
        state = jax.tree.map(
            lambda a, b: jax.random.wrap_key_data(a) if is_key(b) else a, state, like
        )
        change, state = optimizer.update(grads, state, params)
        return change, unwrapped(state)

    return optax.GradientTransformation(lambda params: unwrapped(optimizer.init(params)), update)


def _in_training(model: Model, *row: Any) -> Any:
    weight, clock = np.ones(1, np.float32), np.int32(0)
    return training_scores(lambda _, mode: model.score(*row, mode), None, weight, clock, 0, False)


def _traced(function: Callable[..., Any], *arguments: Any) -> Any:
    """(the text of its jaxpr, its constants); nothing if it does not take such arguments."""
    try:
        closed = jax.make_jaxpr(lambda *a: function(*a))(*arguments)
    except Exception:  # training will say what is wrong, if anything is
        return None
    return re.sub(r"0x[0-9a-f]+|name=\S+", "", str(closed)), closed.consts


def _digest(*trees: Any) -> str:
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(trees):
        is_key = jax.dtypes.issubdtype(getattr(leaf, "dtype", bool), jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(leaf) if is_key else leaf).tobytes())
    return digest.hexdigest()[:8]
