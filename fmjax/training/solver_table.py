"""The solvers that configs and estimators choose by name. A new one is one entry here."""

from importlib import import_module
from typing import Any, NamedTuple

from fmjax.config import TABLE_OF, Config, changed
from fmjax.errors import InputError
from fmjax.user_code import UserCode

DEFAULT_RANKER = "ranking with item-item weights"
SUPERVISED = ("auto", "binary", "multiclass", "regression")
_TARGET = "target hash_buckets min_count auc_group executor "
_RANKING = "context user_features item_features label k sampled_negatives repeats loss l2 "
_STOPPING = "early_stopping patience monitor "
_STEPS = (
    "optimizer learning_rate schedule clip l1 weight_decay batch_size shuffle updates "
    "dense_optimizer dense_learning_rate dense_weight_decay "
)


class Solver(NamedTuple):
    """What the driver must know of a solver.

    Attributes:
        learner: "module:class" of its `Learner`, imported when it is first needed.
        keys: the settings that it takes, beside those that no solver lists, which all take.
        tasks: the values of `data.task` that it takes.
        takes_code: which of the user's own model, loss, optimizer and callback it trains with.
        holds_out: it holds rows out for early stopping without being asked to.
        takes_blocks: side tables stay relational blocks.
        draws_unseen: it has a use for a feature that stands for unseen values.
    """

    learner: str
    keys: frozenset[str]
    tasks: tuple[str, ...] = SUPERVISED
    takes_code: tuple[str, ...] = ()
    holds_out: bool = False
    takes_blocks: bool = False
    draws_unseen: bool = False

    @property
    def ranks(self) -> bool:
        return "ranking" in self.tasks

    def make_learner(self, *arguments: Any) -> Any:
        module, name = self.learner.split(":")
        return getattr(import_module(module), name)(*arguments)


def _keys(*groups: str) -> frozenset[str]:
    return frozenset(" ".join(groups).split())


# A name with spaces follows from other settings; the rest are values of `train.solver`.
SOLVERS = {
    "optax": Solver(
        "fmjax.training.fit_sgd:SgdFit",
        _keys(
            _TARGET + _STOPPING + _STEPS,
            "name options order hidden buckets loss loss_options offset l2 average gradient",
            "dropout batch_norm devices shard_tables start half_life stream negative_rate",
        ),
        takes_code=UserCode._fields,
        holds_out=True,
    ),
    "the model auto": Solver(
        "fmjax.training.fit_auto:AutoFit",
        _keys(_TARGET, "name loss loss_options offset negative_rate patience monitor"),
        takes_code=("loss",),
        holds_out=True,
    ),
    "gibbs": Solver(
        "fmjax.training.fit_mcmc:GibbsFit",
        _keys(_TARGET, "groups burn_in draws max_megabytes chains"),
        ("auto", "binary", "regression", "ordinal"),
        takes_blocks=True,
        draws_unseen=True,
    ),
    "als": Solver(
        "fmjax.training.fit_mcmc:AlsFit",
        _keys(_TARGET + _STOPPING, "groups l2"),
        ("auto", "binary", "regression", "ordinal"),
        takes_blocks=True,
    ),
    "ranking by sampled negatives": Solver(
        "fmjax.training.fit_ranking:SampledFit",
        _keys(_RANKING + _STOPPING + _STEPS, "negatives name options order loss_options"),
        ("ranking",),
        takes_code=UserCode._fields,
    ),
    DEFAULT_RANKER: Solver(
        "fmjax.training.fit_recommender:RecommenderFit",
        _keys(_RANKING + _STOPPING, "decay mix half_life") - {"context"},
        ("ranking",),
        takes_code=("callback",),
    ),
    "ranking by ALS": Solver(
        "fmjax.training.fit_ranking:ImplicitAlsFit",
        _keys(_RANKING + _STOPPING) - {"context", "user_features", "item_features"},
        ("ranking",),
        takes_code=("callback",),
    ),
}
# These only say what a solver that lacks the key does anyway. Stored configs name Adagrad.
_HARMLESS = {"early_stopping": False, "stream": False, "average": False, "optimizer": "adagrad"}
_HARMLESS |= {"dropout": 0, "batch_norm": False, "repeats": False}


def takes(solver: Solver, key: str) -> bool:
    """Whether a setting has an effect with this solver."""
    return key in solver.keys or not any(key in other.keys for other in SOLVERS.values())


def choose_solver(config: Config, has_sides: bool = False) -> Solver:
    """The solver of a config; InputError for a setting that would have no effect with it.

    Without a loss, ranking takes the default unless context or a setting needs gradient steps.
    """
    name, given = config.train.solver, changed(config)
    given = {key: value for key, value in given.items() if value != _HARMLESS.get(key, ...)}
    if config.data.task == "ranking":
        if name != "optax":
            raise InputError(
                "train.solver does not apply to ranking; train.loss chooses the method"
            )
        has_features = has_sides or bool(config.data.join or config.data.implicit)
        if config.train.loss == "als" and (has_features or "context" in given):
            raise InputError("the loss als takes no features or context; use softmax or bpr")
        usual, sampled = SOLVERS[DEFAULT_RANKER], SOLVERS["ranking by sampled negatives"]
        needs_steps = config.data.implicit or given.keys() & (sampled.keys - usual.keys)
        name = "ranking by ALS" if config.train.loss == "als" else "ranking by sampled negatives"
        name = DEFAULT_RANKER if config.train.loss is None and not needs_steps else name
    elif name not in SOLVERS or " " in name:
        names = ", ".join(name for name in SOLVERS if " " not in name)
        raise InputError(f"train.solver must be one of {names}, not {name!r}")
    elif (name, config.model.name) == ("optax", "auto"):
        name = "the model auto"
        if not config.train.early_stopping:
            raise InputError("train.early_stopping cannot be turned off for the model auto")
    solver = SOLVERS[name]
    if config.data.task not in solver.tasks:
        able = " or ".join(n for n, other in SOLVERS.items() if config.data.task in other.tasks)
        raise InputError(f"{config.data.task} targets need the solver {able}")
    for key in given:
        if not takes(solver, key):
            what = name if " " in name else f"the solver {name}"
            if not solver.ranks and all(s.ranks for s in SOLVERS.values() if takes(s, key)):
                what += ", but only to the task ranking"
            only_fm = ", which fits only the model fm" * (key == "name")
            raise InputError(f"{TABLE_OF[key]}.{key} does not apply to {what}{only_fm}")
    return solver
