"""The graph of a ranker: from a user, a context or a history to the best items."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fmjax.exchange.onnx.encoding import TableGraph, category_lookup
from fmjax.exchange.onnx.entries import csr_rows, side_by_side
from fmjax.exchange.onnx.graph import FLOAT, INTEGER, TEXT, Graph, Value
from fmjax.exchange.onnx.lowering import convert
from fmjax.exchange.onnx.prediction import row_function
from fmjax.executors.implicit import LEAST_WEIGHT, SOLVING_STEPS, UserSolver, confidence
from fmjax.fitted.model import Fitted
from fmjax.fitted.recommend import Recommender
from fmjax.kernels.implicit import cg_start, cg_step, gram_term, pair_term
from fmjax.models.sides import Sides


def top_k_graph(fitted: Fitted, k: int) -> Graph:
    """A graph whose outputs "top_items" and "top_scores" are those of `recommend`."""
    graph, finder, encoder = Graph(), fitted.recommender(), fitted.encoder
    columns = TableGraph(graph, encoder, without=[finder.item])  # type: ignore[arg-type]
    users = columns.inputs.ids(category_lookup(finder.user_part, 0))
    users = graph.where(users < int(finder.user_part.rare), -1, users)
    own, vectors = _queries(fitted, columns, users)
    [skipped] = csr_rows(graph, finder.seen_or_rejected[0], users, finder.seen_or_rejected[1])
    items, added = finder.catalogue_side, None

    if finder.takes_history:
        form = "the items of a visit, oldest first; padded with empty text"
        texts = columns.inputs.get("history", "items", (TEXT, ["rows", "visit"], form))
        lookup = category_lookup(finder.catalogue_finder, 0)
        given = graph.op("Pad", columns.inputs.text_ids(texts, lookup), [0, 0, 0, 1], -1)
        skipped = graph.concatenate([skipped, given], 1)
        has_items, recent, recency, solved = _with_history(finder, users, given)
        is_visit = graph.op("Pad", ~columns.inputs.is_among(texts, [""]), [0, 0, 0, 1])
        is_visit = is_visit.astype(FLOAT).sum(1, keepdims=True) > 0
        vectors = graph.where(is_visit & has_items, solved, vectors)
        own = graph.where(is_visit, 0, own)
        if (term := fitted.record.neighbours) and term.mix:
            added = _neighbours_term(term.arrays, recent, recency, len(items))

    # A last column, which never wins, takes all padding.
    factors = np.ascontiguousarray(np.pad(items[:, :-1], [(0, 1), (0, 0)]).T)
    scores = graph.op("MatMul", vectors, factors) + np.append(items[:, -1], -np.inf)
    scores = scores + added if added else scores
    scores = graph.op(
        "ScatterElements", scores, skipped, skipped.astype(FLOAT) * 0 - np.inf, axis=1
    )
    k = min(k, len(items))
    scores, best = graph.top_k(scores, [k])
    names = graph.take(np.array([*finder.items, ""], TEXT), graph.where(scores < -3e38, -1, best))
    graph.output(
        "top_items", names, ["rows", k], f"each {finder.item}, best first; empty if too few"
    )
    graph.output("top_scores", scores + own, ["rows", k], "their scores; -inf if too few")
    return graph


def _queries(fitted: Fitted, columns: TableGraph, users: Value) -> tuple[Value, Value]:
    """([rows, 1] the query's own score, [rows, rank] its vector)."""
    graph, finder, model = users.graph, fitted.recommender(), fitted.model
    sides = [columns.gathered(*each) for each in columns.side_rows()]
    rows = side_by_side(columns.own_entries() + sides)

    def query(params: Any, x: Array, fields: Array) -> Array:
        if fitted.is_fm:
            return jnp.append(params.w0 + x @ params.w, x @ params.v)
        return jnp.append(0.0, Sides(model, finder.item_fields).query(params, x, fields))

    both = row_function(query, fitted, fitted.params, rows)[0]
    stand_in = (users < 0).astype(FLOAT).expand_dims(1) * finder.average_user
    return both.slice(1, 0, 1), graph.op("Add", both.slice(1, 1), stand_in)


def _with_history(finder: Recommender, users: Value, given: Value) -> tuple[Value, ...]:
    """(whether a row has any item, its items, their recency, its vector solved from them)."""
    graph, solver = users.graph, finder.user_solver
    starts, *arrays, _ = finder.histories
    earlier, weights = csr_rows(graph, starts, users, *arrays)
    given = graph.where(given < len(solver.items), given, graph.value(-1))
    shapes = ("rows", "earlier"), ("rows", "earlier"), ("rows", "given")
    merge = jax.vmap(partial(_followed_by, finder.decay))
    items, weights, recency = convert(merge, *zip((earlier, weights, given), shapes, strict=True))
    is_real, shape = (items >= 0).astype(FLOAT), ("rows", "items")
    taken = graph.take(solver.items, items) * is_real.expand_dims(2)
    solved = convert(
        jax.vmap(partial(_solved, solver)),
        (taken, (*shape, solver.items.shape[1])),
        (weights * recency, shape),
        (is_real, shape),
    )
    return is_real.sum(1, keepdims=True) > 0, items.astype(INTEGER), recency, solved


def _followed_by(decay: float, earlier: Array, weights: Array, given: Array) -> tuple[Array, ...]:
    """As `Histories.followed_by` and `recency`, with −1 in place of an item that comes again."""
    items = jnp.concatenate([earlier, given])
    is_same = items[:, None] == given[None]
    places = jnp.arange(items.shape[0])
    is_later = places[:, None] < earlier.shape[0] + jnp.arange(given.shape[0])[None]
    is_kept = (items >= 0) & ~jnp.any(is_same & is_later, 1)
    each = jnp.concatenate([weights, jnp.ones(given.shape, weights.dtype)])
    totals = jnp.concatenate([weights, each @ is_same.astype(each.dtype)])
    later = jax.lax.cumsum(is_kept.astype(each.dtype), reverse=True) - 1
    return jnp.where(is_kept, items, -1), totals, jnp.where(is_kept, decay**later, 0)


def _solved(solver: UserSolver, taken: Array, weights: Array, is_real: Array) -> Array:
    """The conjugate gradients of `fmjax.kernels.implicit`, for one user."""
    c, (a, l2) = confidence(jnp.maximum(weights, LEAST_WEIGHT)), solver.scales(is_real.sum())

    def product(x: Array, target: float) -> Array:
        terms = jax.vmap(lambda q, c: pair_term(q, x, c, a, 1.0, target))(taken, c)
        return gram_term(a, x @ solver.gram, l2, x) + terms @ taken

    zeros = jnp.zeros(len(solver.gram))
    state = cg_start(zeros, product(zeros, 1))
    for _ in range(SOLVING_STEPS):
        vector, residual, direction, size = state
        state = cg_step(vector, residual, direction, size, product(direction, 0))
    return state[0]


def _neighbours_term(arrays: Any, items: Value, recency: Value, count: int) -> Value:
    """[rows, count + 1]: Σ recency · S[item], over each row's items without their padding."""
    graph, (starts, *entries) = items.graph, arrays
    places = graph.op("NonZero", items >= 0, dtype=INTEGER)
    at = graph.op("Transpose", places)
    others, strengths = csr_rows(graph, starts, graph.op("GatherND", items, at), *entries)
    cells = at.slice(1, 0, 1) * (count + 1) + graph.where(others < 0, count, others)
    amounts = strengths * graph.op("GatherND", recency, at).expand_dims(1)
    zeros = graph.op("ConstantOfShape", items.size(0) * (count + 1), dtype=FLOAT)
    flat = (graph.op("Reshape", each, [-1]) for each in (cells, amounts))
    return graph.op(
        "Reshape", graph.op("ScatterElements", zeros, *flat, reduction="add"), [-1, count + 1]
    )
