"""Export a model to ONNX, libFM or torchfm."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fmjax.data.categories import Category
from fmjax.data.sparse import SparseEncoder
from fmjax.errors import InputError
from fmjax.exchange.importing import LIBFM_HEADINGS, TORCHFM_KEYS, import_torch
from fmjax.files import StrPath, atomic
from fmjax.fitted.model import Fitted
from fmjax.forks import check_jax_usable


def export_model(
    model: Fitted,
    path: StrPath,
    format: Literal["onnx", "libfm", "torchfm"],
    *,
    k: int | None = None,
) -> str:
    """Write a model for another tool.

    Args:
        model: a `Fitted`, such as an estimator's `model_`.
        path: the file to write. For torchfm its suffix picks the container: `.safetensors`,
            `.npz`, or `.pt` if PyTorch is installed.
        format: "onnx" is a graph from the raw columns to the prediction, for any model. "libfm"
            and "torchfm" hold the parameters of a second-order FM, in the order of
            `model.feature_names`, and no encoder.
        k: the number of items that a ranker's ONNX graph returns; 10 by default.

    Returns:
        Text that says how to use the file: the graph's inputs and outputs, or the settings that
        the other tool must be given.

    Raises:
        InputError: if the format cannot express the model. The message gives the reason.
    """
    if format not in ("onnx", "libfm", "torchfm"):
        raise InputError(f"the format must be onnx, libfm or torchfm, not {format!r}")
    if not isinstance(model, Fitted):
        raise InputError("export_model takes a Fitted, such as an estimator's model_")
    is_top_k = format == "onnx" and model.target.task == "ranking"
    if k is not None and not (is_top_k and isinstance(k, int | np.integer) and k > 0):
        raise InputError("k must be a positive integer, and is only for a ranker's ONNX graph")
    if format != "onnx":
        write = _write_libfm if format == "libfm" else _write_torchfm
        link = "identity" if model.target.task == "regression" else model.record.link
        advice = write(model, Path(path), *_plain_fm(model, format))
        return f"it does not record: link {link}{advice}"
    check_jax_usable()
    if find_spec("onnx") is None:
        raise InputError("exporting to ONNX needs the package onnx: pip install onnx")
    from fmjax.exchange.onnx import prediction, ranking

    graph = ranking.top_k_graph(model, k or 10) if is_top_k else prediction.prediction_graph(model)
    graph.save(Path(path))
    return graph.describe()


def _plain_fm(model: Fitted, format: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(w0, w, v), if they alone give the model's scores."""
    w0, w, v = (np.asarray(array, np.float32) for array in model.fm_params())
    encoder = model.encoder
    if model.target.task == "ranking" and len(encoder.columns) > 2:
        raise InputError(f"{format} would add pairs that a ranker with features leaves out")
    if model.record.normalized:
        raise InputError(f"{format} cannot normalise rows as this model from xLearn does")
    if isinstance(encoder, SparseEncoder) and encoder.scale is not None:
        w, v = w * encoder.scale, v * encoder.scale[:, None]
    if model.target.offset_column or (model.target.task != "ranking" and model.task.objective.link):
        raise InputError(f"{format} has no place for this model's offset or link; use fm_params()")
    return w0, w, v


def _write_libfm(model: Fitted, path: Path, w0: np.ndarray, w: np.ndarray, v: np.ndarray) -> str:
    """Returns what libFM must be given. With anything else it goes on with random parameters."""
    if path.suffix in (".gz", ".bz2", ".xz", ".zst", ".zip", ".parquet"):
        raise InputError(f"{path}: libFM reads only plain text; choose a name such as model.txt")
    v = np.pad(v, [(0, 0), (0, int(v.shape[1] == 1))])  # libFM cannot read rank 1
    with atomic(path) as scratch, scratch.open("w") as file:
        for heading, array in zip(LIBFM_HEADINGS, (w0[None], w, v), strict=True):
            np.savetxt(file, array, "%.9g", header=heading, comments="")
    features, rank = v.shape
    task = "c" if model.target.classes else "r"
    return (
        f"\nload it with -task {task} -dim 1,1,{rank}; the width is {features} features, so "
        f"the largest id in libFM's data must be {features - 1} (add {features - 1}:0 to a row)"
    )


def _write_torchfm(model: Fitted, path: Path, w0: np.ndarray, w: np.ndarray, v: np.ndarray) -> str:
    """Returns the `field_dims` that torchfm must be given."""
    sizes = _field_sizes(model)
    with atomic(path) as scratch:
        _write_arrays(dict(zip(TORCHFM_KEYS, (w0[None], w[:, None], v), strict=True)), scratch)
    return f", field sizes {sizes}"


def _field_sizes(model: Fitted) -> list[int]:
    encoder = model.encoder
    if isinstance(encoder, SparseEncoder):
        if encoder.field_of is None or (np.diff(encoder.field_of) < 0).any():
            raise InputError("torchfm needs one id a field, and this model's rows show no fields")
        return np.bincount(encoder.field_of).tolist()
    for part in encoder.parts:
        if not isinstance(part, Category) or part.delimiter:
            raise InputError(
                f"torchfm takes one id a field, but {part.column} is a {part.describe()}"
            )
    return [part.size for part in encoder.parts]


def _write_arrays(arrays: dict[str, Any], path: Path) -> None:
    from safetensors.numpy import save

    if path.suffix == ".safetensors":
        path.write_bytes(save({key: np.ascontiguousarray(a) for key, a in arrays.items()}))
    elif path.suffix == ".npz":
        np.savez(path, **arrays)
    else:
        import_torch().save(
            {key: import_torch().tensor(array) for key, array in arrays.items()}, path
        )
