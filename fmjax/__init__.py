"""Factorization machines in functional JAX.

Each name is imported on first use, so the core needs only jax, flax, optax, chex and NumPy.
"""

from importlib import import_module
from typing import Any

from fmjax import forks as _forks  # noqa: F401  (it must see every fork)

__version__ = "0.3.0"

_HOMES = {
    "errors": "InputError DivergenceError",
    "rows": "Batch Rows field_offsets",
    "models.forms": "Params init interaction score_dense score_fields score_pairwise score_sparse",
    "models.gradients": "grad_dense grad_fields grad_pairwise grad_sparse",
    "models.checking": "GradientError check_gradients",
    "models.interface": "Model Pool",
    "models.modules": "DenseFM FieldEmbedding FieldFM FieldLinear Interaction",
    "models.neural": "DeepFM NFM",
    "models.layers": "BatchNorm batch_norm dropout",
    "models.custom": "make_model",
    "models.registry": "get_model",
    "objectives": "make_loss",
    "plugins": "register",
    "solvers.sgd": "optax_solver",
    "solvers.gibbs": "Prior als_solver gibbs_solver",
    "executors.sweeps": "sweep_data",
    "blocks": "Block Blocked",
    "solvers.ftrl": "ftrl",
    "solvers.adagrad": "rowwise_adagrad",
    "executors.scoring": "Scorer",
    "io.bundled": "load_dataset",
    "fitted.model": "Fitted",
    "fitted.loading": "load",
    "exchange.importing": "import_model",
    "exchange.exporting": "export_model",
    "training.loop": "train",
    "estimators.supervised": "FMClassifier FMRegressor",
    "estimators.ranker": "FMRanker",
    "experiment.jobs": "Run",
    "experiment.running": "run",
    "experiment.sweeping": "Sweep sweep",
    "experiment.comparing": "compare",
}
_MODULES = {name: module for module, names in _HOMES.items() for name in names.split()}
__all__ = ["losses", "metrics", *_MODULES]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'fmjax' has no attribute {name!r}")
    module = import_module(f"fmjax.{_MODULES.get(name, name)}")
    globals()[name] = getattr(module, name) if name in _MODULES else module
    return globals()[name]


def __dir__() -> list[str]:
    return sorted(__all__)
