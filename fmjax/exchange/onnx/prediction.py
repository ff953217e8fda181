"""The graph of a classifier or a regressor: the encoder, the model's own score, and its link."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from fmjax.blocks import pooled
from fmjax.data.encoder import TableEncoder
from fmjax.errors import InputError, Unsupported
from fmjax.exchange.onnx.derived import with_derived, with_hashed_pairs
from fmjax.exchange.onnx.encoding import TableGraph, sparse_entries
from fmjax.exchange.onnx.entries import Entries, side_by_side
from fmjax.exchange.onnx.graph import DOUBLE, FLOAT, Graph, Value
from fmjax.exchange.onnx.lowering import convert
from fmjax.fitted.model import Fitted
from fmjax.fitted.predictors import normalized_scores
from fmjax.models.interface import Tree, constant_fields, join, split
from fmjax.models.registry import BUILT_IN

LONG_ROWS = 32  # entries on average, from which an FM's side table is summed before the export


def prediction_graph(fitted: Fitted) -> Graph:
    """A graph with the outputs "prediction", or "probability" and "score"."""
    graph, encoder, target = Graph(), fitted.encoder, fitted.target
    params, offsets, _ = fitted.params, [], fitted.task  # which cannot be made while tracing
    if isinstance(encoder, TableEncoder):
        columns = TableGraph(graph, encoder)
        rows, params = _table_entries(columns, fitted)
        if name := target.offset_column:
            offset = columns.inputs.get(name, "number") / target.scale
            offsets.append((offset, ("rows",)))
            graph.refuse(~(graph.op("Abs", offset) < np.inf), f"{name}: the offset is missing")
    else:
        rows, given = sparse_entries(graph, encoder)
    if fitted.crosses:
        rows = with_hashed_pairs(rows, fitted.crosses, encoder.features)
    rows = with_derived(rows, fitted.derived, encoder.features)
    raw, shape = row_function(fitted.model.score, fitted, params, rows)
    raw = raw.astype(DOUBLE)
    if fitted.record.normalized:
        linear = (rows.values * graph.take(params.w, rows.ids)).astype(DOUBLE).sum(1)
        squares = (given.astype(DOUBLE) * given.astype(DOUBLE)).sum(1)
        parts = ((each, ("rows",)) for each in (raw, linear, squares))
        raw = convert(lambda s, *more: normalized_scores(s, params.w0, *more), *parts, x64=True)

    def outputs(raw: Any, offsets: Any = None) -> dict[str, Any]:
        found = fitted.predictor.linked(
            raw, offsets, ["probability" if target.classes else "prediction"]
        )
        if target.task == "binary":
            found["probability"] = found["probability"][:, 1]
        return {name: array.astype(DOUBLE) for name, array in found.items()}

    with _refusing("link"):
        found = convert(outputs, (raw, shape), *offsets, x64=True)
    if not target.classes:
        graph.output("prediction", found["prediction"], ["rows"], f"of {target.column}")
        return graph
    classes = graph.metadata["classes"] = json.dumps(target.classes, default=str)
    shape, form = ("rows", len(target.classes)), f"of each class, in the order {classes[:200]}"
    if target.task == "binary":
        shape, form = ("rows",), f"of the class {target.classes[1]}"
    graph.output("probability", found["probability"], shape, form)
    graph.output("score", found["score"], shape, "the raw score, before the link")
    return graph


def row_function(
    function: Callable[..., Any], fitted: Fitted, params: Tree, rows: Entries
) -> tuple[Value, tuple[Any, ...]]:
    """(`function(params, x, fields)` of each row as the model's score is called, its shape)."""
    model, fields = fitted.model, fitted.encoder.fields
    if fitted.config.model.name not in BUILT_IN and not model.pool:
        rows = rows.in_id_order()
    shared, tables = split(model.tables, params)
    leaves, structure = jax.tree.flatten(tables)
    shapes = []

    def traced(rows: Entries, shape: tuple[Any, ...]) -> Value:
        def one(x: Any, of_entries: Any, *gathered: Any) -> Any:
            own = join(model.tables, shared, jax.tree.unflatten(structure, gathered))
            own = jax.tree.map(jax.numpy.asarray, own)
            result = function(
                own, x, of_entries if rows.fields is None else constant_fields(rows.fields)
            )
            shapes.append(result.shape)
            return result

        padded = np.pad(fields, (0, len(leaves[0]) - len(fields)))
        gathered = [(rows.of_features(t), (*shape, *t.shape[1:])) for t in (padded, *leaves)]
        return convert(jax.vmap(one), (rows.values, shape), *gathered)

    with _refusing("model"):
        try:
            result = traced(rows, rows.shape)
        except TypeError, ValueError, IndexError, Unsupported:
            if rows.fields is not None:
                raise
            result = traced(rows.compacted(), ("rows", rows.most))  # such as AFM, with its pairs
    return result, ("rows", *shapes[-1])


def _table_entries(columns: TableGraph, fitted: Fitted) -> tuple[Entries, Tree]:
    """With their parameters. As in `Collapsed`, a long row of a side table is one feature."""
    blocks, params = columns.own_entries(), fitted.params
    for at, rows in columns.side_rows():
        if fitted.is_fm and rows.ids.size > LONG_ROWS * len(rows):
            w0, w, v = params
            blocks.append(Entries.of_ids((at + len(w)).expand_dims(1), [0]))
            own, total = pooled(rows.to_sparse(), *fitted.params[1:])
            params = type(params)(
                w0, *(np.concatenate(t, dtype=FLOAT) for t in [(w, own), (v, total)])
            )
        else:
            blocks.append(columns.gathered(at, rows))
    if not blocks:
        raise InputError("the model uses no column, so a graph would have no input")
    return side_by_side(blocks), params


@contextmanager
def _refusing(what: str) -> Iterator[None]:
    try:
        yield
    except Unsupported as obstacle:
        raise InputError(f"the {what} cannot be exported: {obstacle}") from None
    except jax.errors.JAXTypeError:
        raise InputError(f"the {what} cannot be exported, as it is not written in JAX") from None
