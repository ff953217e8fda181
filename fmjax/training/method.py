"""What will be trained, and how: a config and the user's code, checked against each other."""

from typing import NamedTuple

import jax

from fmjax import objectives
from fmjax.config import TABLE_OF, USUAL_RANK, Config, changed, with_keys
from fmjax.data.rules import RULES
from fmjax.errors import InputError
from fmjax.fitted.model import Fitted, task_of
from fmjax.models import registry
from fmjax.models.sides import check_ranks
from fmjax.objectives import Objective
from fmjax.solvers.optimizers import DENSE_KEYS, dense_marks
from fmjax.training.solver_table import DEFAULT_RANKER, SOLVERS, Solver, choose_solver, takes
from fmjax.user_code import UserCode

_OF_NAMED_OPTIMIZERS = ("learning_rate", "schedule", "clip", "l1", "weight_decay", *DENSE_KEYS)
# A classifier may change among these, as its scores keep their meaning.
_LOSSES_OF_LOGITS = {"logistic", "hinge", "softmax", registry.CUSTOM}
_RANKING_LOSSES, _LOSSES_OF_PAIRS = ("als", "softmax", "bpr"), ("hinge", "logistic", "focal")


class Method(NamedTuple):
    """Everything about a fit but its data. `choose_method` makes one.

    Attributes:
        config: the settings, which name any code of the user's.
        code: that code, and any registered code that the config names.
        objective: None for the default of the target's task, or for a ranking loss.
        start: the model to go on from.
        rules: those by which the schema is inferred; see `fmjax.data.rules`.
    """

    config: Config
    solver: Solver
    code: UserCode
    objective: Objective | None
    start: Fitted | None = None
    rules: int = RULES

    @property
    def learns_l2(self) -> bool:
        return self.solver.holds_out and self.config.train.l2 == "auto" and self.start is None

    @property
    def rank(self) -> int:
        """Where it is "auto", that of a ranker that does not choose."""
        rank = self.config.model.rank
        return USUAL_RANK if rank == "auto" else rank

    def under_rules(self, rules: int) -> Method:
        """As a checkpoint began it. Under the first rules a ranker chose nothing."""
        method, data = self._replace(rules=rules), self.config.data
        if rules > 1 or not self.solver.ranks:
            return method
        if self.solver is SOLVERS[DEFAULT_RANKER]:
            has_features = data.join or data.user_features or data.item_features
            name = "ranking by sampled negatives" if has_features else "ranking by ALS"
            method = method._replace(solver=SOLVERS[name])
        return method.with_keys(rank=16) if self.config.model.rank == "auto" else method

    @property
    def data_choices(self) -> str:
        """All that decides, beside `[data]`, how rows are encoded and split. It keys caches."""
        model, loss = self.config.model, self.objective
        of_loss = loss and (loss.task, loss.scaling, loss.minimum)
        crosses = model.name == "poly2" and (model.buckets,)
        stops = self.config.train.early_stopping
        return repr([self.solver.learner, of_loss, crosses, stops, self.learns_l2, self.rules])

    def with_keys(self, **keys: object) -> Method:
        return self._replace(config=with_keys(self.config, **keys))


def choose_method(
    config: Config, code: UserCode, start: Fitted | None = None, has_sides: bool = False
) -> Method:
    """Raise InputError, before any data is read, for what would fail or have no effect."""
    code = code.checked()
    named = code.named_in(config)
    if config.data.task == "ranking":
        _check_ranking_model(named, code)
    else:
        _check_code(choose_solver(config), code, config.train.solver)
    config, solver = named, choose_solver(named, has_sides)
    _check_code(solver, code, "als")
    code = code.with_registered(config).settled()
    settings, objective = config.train, None
    if settings.loss is not None and not (solver.ranks and settings.loss in _RANKING_LOSSES):
        if solver.ranks and not code.loss and settings.loss not in _LOSSES_OF_PAIRS:
            names = ", ".join([*_RANKING_LOSSES, *_LOSSES_OF_PAIRS])
            raise InputError(f"ranking takes the loss {names} or your own, not {settings.loss}")
        objective = code.loss or objectives.find_objective(settings.loss)
        objective = objective.with_options(settings.loss_options)
    elif settings.loss_options:
        raise InputError("train.loss_options needs a train.loss that has settings")
    if settings.optimizer == registry.CUSTOM and code.optimizer is None:
        raise InputError("the optimizer is your own, and is not saved; pass it as optimizer=")
    _check_metrics(config)
    inherited = changed(start.config) if start else {}  # release 0.2.0 stored idle keys
    given, reasons = changed(config), _reasons_to_refuse(config)
    for key in [key for key in reasons if given.get(key) and given[key] != inherited.get(key)]:
        raise InputError(f"{TABLE_OF[key]}.{key} {reasons[key]}")
    if start is not None:
        _check_start(start, config, solver, objective)
    return Method(config, solver, code, objective, start)


def idle_settings(config: Config) -> set[str]:
    """The keys that this config's model, loss, optimiser or solver does not take."""
    model, train, idle = config.model, config.train, set(_reasons_to_refuse(config))
    if model.name in registry.MODELS:
        own = registry.settings_of(model.name)
        idle |= {f"options.{key}" for key in model.options or () if key not in own}
        if model.name != registry.AUTO and any(key in changed(config) for key in DENSE_KEYS):
            options = {k: v for k, v in (model.options or {}).items() if k in own}
            built = registry.build(with_keys(config, options=options).model)
            idle |= set() if any(jax.tree.leaves(dense_marks(built))) else set(DENSE_KEYS)
    if train.loss in objectives.OBJECTIVES:
        own = objectives.keywords(objectives.OBJECTIVES[train.loss].function, 2)
        idle |= {f"loss_options.{key}" for key in train.loss_options or () if key not in own}
    if train.solver in SOLVERS and config.data.task != "ranking":
        others = TABLE_OF.keys() - {"name", "loss"}  # to drop these would change the method
        solver = SOLVERS["the model auto" if model.name == registry.AUTO else train.solver]
        idle |= {key for key in others if not takes(solver, key)}
    return idle


def _reasons_to_refuse(config: Config) -> dict[str, str]:
    """Each key that the config's other settings leave without effect, and how to say so."""
    model, train = config.model, config.train
    unused = set(registry.OWN_KEYS) - set(registry.settings_of(model.name))
    if model.name not in registry.BUILT_IN:  # its own `init` draws the factors
        unused |= {"initializer", "init_scale"}
    if model.name == registry.CUSTOM:
        unused.add("options")
    reasons = dict.fromkeys(sorted(unused), f"does not apply to the model {model.name}")
    if model.rank == "auto" and config.data.task != "ranking":
        reasons["rank"] = "can be 'auto' only for ranking"
    if config.data.task == "ranking" and config.data.time is None:
        reasons |= dict.fromkeys(["decay", "half_life"], "needs data.time")
    if model.initializer == "xavier":
        reasons["init_scale"] = "does not apply to xavier, which has a scale of its own"
    if not train.early_stopping:
        reasons["patience"] = "does not apply without train.early_stopping"
    if train.optimizer != "ftrl":
        reasons["l1"] = "needs train.optimizer = 'ftrl'"
    if train.optimizer != "adamw":
        reasons["weight_decay"] = "needs train.optimizer = 'adamw'; see also dense_weight_decay"
    if train.optimizer == registry.CUSTOM:
        reasons |= dict.fromkeys(_OF_NAMED_OPTIMIZERS, "does not apply to an optimizer of your own")
    return reasons


def _check_code(solver: Solver, code: UserCode, name: str) -> None:
    for kind in [kind for kind in code.given if kind not in solver.takes_code]:
        what = "the model auto" if "name" in solver.keys else f"{name} fits only the model fm, and"
        raise InputError(f"{what} takes no {kind} of your own")


def _check_ranking_model(config: Config, code: UserCode) -> None:
    if (name := config.model.name) == "poly2":
        raise InputError("poly2 cannot rank: its hashed pairs are no product of two vectors")
    check_ranks(code.model or registry.build(config.model, on_host=True), name)


def _check_metrics(config: Config) -> None:
    given = *(config.train.metrics or ()), config.train.monitor or ""
    named = {name.partition("@")[0] for name in given} & objectives.METRICS.keys()
    for name in named:
        takes_hits = objectives.keywords(objectives.METRICS[name], 0)[:1] == ["hits"]
        if takes_hits != (config.data.task == "ranking"):
            raise InputError(
                f"the metric {name} does not suit the task: a ranking metric, and only that, "
                "takes (hits, relevant)"
            )
    known = {key for name in named for key in objectives.keywords(objectives.METRICS[name], 2)}
    for key in set(config.train.metric_options or ()) - known:
        raise InputError(f"train.metric_options: no metric in use has the setting {key}")


def _check_start(
    start: Fitted, config: Config, solver: Solver, objective: Objective | None
) -> None:
    if "ranking" in (start.target.task, config.data.task):
        raise InputError("a ranker goes on training only by FMRanker.partial_fit")
    is_fixed = start.record.posterior or start.record.blend or config.model.name == "poly2"
    if is_fixed or not takes(solver, "start"):
        raise InputError("only the solver optax can go on training, and not with poly2 or auto")
    default = objectives.DEFAULT_LOSS[start.target.task]
    then, now = (c.train.loss or default for c in (start.config, config))
    if then != now and not (start.target.classes and {then, now} <= _LOSSES_OF_LOGITS):
        raise InputError(f"the model was trained with the loss {then}, and cannot go on with {now}")
    if (config.train.loss_options or {}) != (start.config.train.loss_options or {}):
        raise InputError("the model cannot go on with other train.loss_options than it had")
    if then == now:
        task_of(config, start.target, objective).check_probe(start.record.loss_probe)
    if config.model != start.config.model:
        raise InputError("the model to go on from fixes the [model] table; leave it as it was")
    if start.config.data.offset != config.data.offset:
        raise InputError("the model cannot go on with another data.offset than it was trained with")
