"""The user's own code, which a config cannot hold."""

from collections.abc import Callable
from typing import Any, NamedTuple

import optax

from fmjax.losses import Loss
from fmjax.models.interface import Model
from fmjax.training.epochs import Epoch


class Custom(NamedTuple):
    """Code of the user's own, in place of what the config names."""

    model: Model | None = None
    loss: Loss | None = None
    optimizer: optax.GradientTransformation | None = None
    callback: Callable[[Epoch], Any] | None = None
    settled: bool = False

    @property
    def given(self) -> bool:
        return any(
            code is not None for code in (self.model, self.loss, self.optimizer, self.callback)
        )

    def settle(self) -> "Custom":
        """Under new identities, which share compiled code for one fit or sweep and never after."""
        if self.settled:
            return self

        def wrapped(function: Any) -> Any:
            return function and (lambda *args: function(*args))

        model, optimizer = self.model, self.optimizer
        if isinstance(optimizer, optax.GradientTransformation):
            optimizer = optax.GradientTransformation(optimizer.init, wrapped(optimizer.update))
        model = model.current() if isinstance(model, Model) else model
        return Custom(model, wrapped(self.loss), optimizer, self.callback, True)
