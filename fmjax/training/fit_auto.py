"""`model="auto"`: train a few models and sets of features, and average those that help.

An epoch is one candidate. The mean of FMs' scores is itself an FM's, with their factors side by
side, so the result is one model over the encoder's features and the derived ones.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from fmjax.data.derived import Block, with_derived
from fmjax.fitted.model import Fitted
from fmjax.fitted.record import Blend, Member
from fmjax.rows import as_rows
from fmjax.tasks import add_offsets
from fmjax.training import deriving
from fmjax.training.deriving import Forest
from fmjax.training.driver import ModelLearner
from fmjax.training.epochs import Plan, TrainState, prefixed, run_epochs
from fmjax.training.fit_sgd import SgdFit
from fmjax.training.method import Method
from fmjax.training.problem import Problem


class Candidate(NamedTuple):
    """A model, with crosses of these numbers of columns, or with the leaves of a forest."""

    name: str
    model: str
    features: tuple[int | Forest, ...] = ()


CANDIDATES = (
    Candidate("fm", "fm"),
    Candidate("hofm", "hofm"),
    Candidate("fm with pairs of categories", "fm", (2,)),
    Candidate("linear with pairs and triples of categories", "linear", (2, 3)),
    Candidate("fm with leaves of small trees", "fm", (Forest(24, 16, 20, 30, 0.3, 0.5, 1.0),)),
    Candidate("fm with leaves of large trees", "fm", (Forest(48, 64, 5, 5, 0.2, 0.4, 0.3),)),
)
VOTES, FREE_VOTES = 20, 2  # that validation rows give out; and that each good candidate starts with
GOOD = 0.1  # a candidate's loss is within this share of the best one's
MIN_VALIDATION_ROWS = 20  # with fewer there is only the first candidate


class _Trained(NamedTuple):
    params: dict[str, np.ndarray]
    blocks: list[Block]
    state: TrainState
    validation_scores: Any


class AutoFit(ModelLearner):
    """A checkpoint holds no model: a resumed run trains the same candidates again."""

    def __init__(
        self, problem: Problem, method: Method, state: TrainState, epochs: int | None
    ) -> None:
        self._problem, self._method, self.state = problem, method, state
        self._task, self._seed = problem.task(method), method.config.train.seed
        self._rows = as_rows(problem.everything.x)
        self._slots = deriving.slots_of(problem.encoder, self._rows)
        self._crosses: dict[int, Block | None] = {}
        self._trained: list[_Trained] = []
        self._retries = False  # they are tried for the others only if they helped the first
        self._chosen = state.first and {m["name"]: m for m in state.first["diagnostics"]["members"]}
        if self._chosen:
            self._candidates = [c for c in CANDIDATES if c.name in self._chosen]
        elif problem.validation and len(problem.validation.y) >= MIN_VALIDATION_ROWS:
            self._candidates = [c for c in CANDIDATES if all(map(self._exists, c.features))]
        else:
            self._candidates = list(CANDIDATES[:1])
        self.plan = Plan(len(self._candidates))

    def steps(self, epoch: int, skip: int) -> Iterator[tuple[np.ndarray, float]]:
        self._trained += map(self._train, self._candidates[len(self._trained) : epoch])
        if not skip:
            state = self._trained[-1].state
            yield np.array([state.history[state.best_epoch - 1]["loss"]]), 1.0

    def measure(self, epoch: int, loss: float) -> dict[str, float]:
        row, rows = {"epoch": epoch, "loss": loss}, self._problem.validation
        if rows is None:
            return row
        scores = self._trained[-1].validation_scores
        return row | prefixed("validation", self._task.evaluate(scores, *rows[1:]))

    def arrays(self) -> dict[str, Any]:
        return {"state": np.zeros(1)}

    def load(self, leaves: dict[str, list[Any]]) -> None:
        pass

    def finish(self, restore: bool) -> Any:
        if not self._chosen:  # for the refit
            kept = (t for t, weight in zip(self._trained, self._weights, strict=True) if weight)
            self.state.penalties = [trained.state.penalties for trained in kept]
        return [trained.params for trained in self._trained]

    def diagnostics(self) -> dict[str, Any]:
        each = zip(self._candidates, self._weights, self._trained, strict=True)
        members = [
            {"name": c.name, "weight": weight, "epochs": t.state.best_epoch or t.state.epoch}
            for c, weight, t in each
            if weight
        ]
        return {"candidates": [c.name for c in self._candidates], "members": members}

    def evaluation(self, problem: Any) -> dict[str, Any] | None:
        if (rows := problem.validation) is None:
            return None
        return problem.measured(self._method, np.tensordot(self._weights, self._scores, 1), rows)

    def model(self) -> Fitted:
        each = zip(self._candidates, self._weights, self._trained, strict=True)
        kept = [(candidate, weight, trained) for candidate, weight, trained in each if weight]
        params, blocks = _averaged([member[1:] for member in kept], self._problem.features)
        members = [Member(candidate.name, weight) for candidate, weight, _ in kept]
        return self._problem.fitted(self._method, params, blend=Blend(members, blocks))

    def _train(self, candidate: Candidate) -> _Trained:
        problem, blocks = self._problem, list(map(self._block, candidate.features))
        if blocks:
            firsts = np.cumsum([0, *(block.groups[-1] + 1 for block in blocks)])
            groups = np.concatenate([at + b.groups for at, b in zip(firsts, blocks, strict=False)])
            problem = problem.extended(lambda x: with_derived(x, blocks), groups)
        if any(isinstance(feature, Forest) for feature in candidate.features):
            problem = replace(problem, folds=None)  # the trees have seen the labels of every fold
        method, state, epochs = self._method.with_keys(name=candidate.model), TrainState(), None
        if self._chosen:
            state.penalties = self.state.penalties[len(self._trained)]
            epochs = self._chosen[candidate.name]["epochs"]
        learner = SgdFit(problem, method, state, epochs)
        run_epochs(learner, state)
        if not self._trained or self._retries:
            learner, first = learner.improved(), learner
            self._retries |= learner is not first
        self.executor, self.reason = learner.executor, learner.reason
        params = jax.device_get(learner.result.params)
        scores = problem.validation and learner.validation_scores()
        named = params if isinstance(params, dict) else params._asdict()
        return _Trained(named, blocks, learner.state, scores)

    def _exists(self, feature: int | Forest) -> bool:
        return isinstance(feature, Forest) or self._block(feature) is not None

    def _block(self, feature: int | Forest) -> Any:
        problem, slots = self._problem, self._slots
        if isinstance(feature, Forest):  # it must not see the rows that are held out
            rows = problem.train
            at = deriving.sample_rows(rows.weights, slots, self._seed)
            constant = self._task.best_constant(rows.y, rows.weight)
            scores = np.broadcast_to(constant, (len(at), *np.shape(constant)))
            gradients = self._task.objective.losses_and_dloss(*add_offsets(scores, rows.y[at]))[1]
            gradients = gradients.reshape(len(at), -1)
            return feature.grow(self._rows[at], gradients, rows.weights[at], slots, self._seed)
        if feature not in self._crosses:
            at = deriving.sample_rows(problem.everything.weights, slots, self._seed)
            outputs = self._task.classes if self._task.kind == "multiclass" else 1
            self._crosses[feature] = deriving.choose_crosses(
                self._rows[at], slots, feature, outputs
            )
        return self._crosses[feature]

    @cached_property
    def _scores(self) -> np.ndarray:
        return np.array([trained.validation_scores for trained in self._trained], np.float64)

    @cached_property
    def _weights(self) -> list[float]:
        """By ensemble selection (Caruana et al. 2004), from an even start that steadies it."""
        if self._chosen:
            return [member["weight"] for member in self._chosen.values()]
        if (rows := self._problem.validation) is None or len(self._trained) == 1:
            return [1.0]

        def loss(votes: np.ndarray) -> float:
            scores = np.tensordot(votes / votes.sum(), self._scores, 1)
            each = self._task.objective.losses_and_dloss(*add_offsets(scores, rows.y))[0]
            return float(np.average(each, weights=rows.weight))

        singles = np.eye(len(self._trained))
        alone = np.array(list(map(loss, singles)))
        votes = FREE_VOTES * (alone <= alone.min() + GOOD * abs(alone.min())).astype(float)
        for _ in range(VOTES):
            votes += min(singles, key=lambda vote: loss(votes + vote))
        return (votes / votes.sum()).tolist()


def _averaged(members: list[Any], features: int) -> tuple[dict[str, np.ndarray], list[Block]]:
    """(the parameters whose score is the members' mean, the blocks that they use).

    Args:
        members: (a weight, a `_Trained`) for each.
        features: those of the encoder.
    """
    blocks = list(dict.fromkeys(block for _, trained in members for block in trained.blocks))
    ends = features + np.cumsum([0, *(len(block.groups) for block in blocks)])
    ids = dict(zip(blocks, map(np.arange, ends[:-1], ends[1:], strict=True), strict=True))
    tables: dict[str, list[np.ndarray]] = {"w": [], "v": [], "v3": []}
    for weight, trained in members:
        rows = np.concatenate([np.arange(features), *map(ids.__getitem__, trained.blocks)])
        for order, name in enumerate(tables, 1):
            if (own := trained.params.get(name)) is not None:
                tables[name].append(np.zeros((ends[-1], *own.shape[1:]), np.float32))
                tables[name][-1][rows] = own * weight ** (1 / order)
    w0 = np.asarray(sum(weight * trained.params["w0"] for weight, trained in members), np.float32)
    w = np.sum(tables.pop("w"), 0)
    tables["v"] = tables["v"] or [0 * w[..., None]]
    factors = {name: np.concatenate(parts, -1) for name, parts in tables.items() if parts}
    return {"w0": w0, "w": w} | factors, blocks
