"""Models to and from libFM, xLearn and torchfm. What a file does not record, the user states."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fmjax.arrays import finite_floats
from fmjax.config import Config, ModelConfig
from fmjax.data.categories import Category
from fmjax.data.encoder import TableEncoder
from fmjax.data.sparse import SparseEncoder
from fmjax.data.target import Target
from fmjax.errors import InputError
from fmjax.files import StrPath, atomic
from fmjax.fitted.model import Fitted
from fmjax.fitted.record import Encoder, Record, to_arrays
from fmjax.io.locations import DataFile
from fmjax.io.streams import open_text
from fmjax.io.table import positions
from fmjax.models.forms import Params

Link = Literal["logistic", "probit", "identity"]
LIBFM_HEADINGS = ["#global bias W0", "#unary interactions Wj", "#pairwise interactions Vj,f"]
TORCHFM_KEYS = ["linear.bias", "linear.fc.weight", "embedding.embedding.weight"]


def import_model(
    source: StrPath | Mapping[str, Any],
    format: Literal["libfm", "xlearn", "torchfm"],
    *,
    link: Link | None = None,
    normalized: bool | None = None,
    field_sizes: Sequence[int] | None = None,
    clip: tuple[float, float] | None = None,
) -> Fitted:
    """Read another tool's FM.

    Args:
        source: its file; for torchfm also a state dict.
        link: for libFM and xLearn: "identity" for regression. A libFM classifier is "logistic"
            from SGD and "probit" from ALS or MCMC; xLearn's is "logistic".
        normalized: for xLearn: False if it was trained with `--no-norm`.
        field_sizes: for torchfm: its `field_dims`. The model then takes ids local to each field.
        clip: for a libFM regression, the least and the greatest training target.
    """
    if format not in ("libfm", "xlearn", "torchfm"):
        raise InputError(f"the format must be libfm, xlearn or torchfm, not {format!r}")
    link = link or ("logistic" if format == "torchfm" else None)
    if link not in ("logistic", "probit", "identity"):
        raise InputError("the file does not record its link: state logistic, probit or identity")
    if format == "xlearn" and normalized is None:
        raise InputError("the file does not record whether xLearn normalised rows: state it")
    if format == "torchfm" and not field_sizes:
        raise InputError("torchfm does not save its field sizes: state them")
    readers: dict[str, Any] = {
        "libfm": _read_libfm,
        "xlearn": _read_xlearn,
        "torchfm": _read_torchfm,
    }
    w0, w, v = (finite_floats(array, str(format)) for array in readers[format](source))
    if w0.size != 1 or v.ndim != 2 or w.shape != v.shape[:1] or not v.size:
        raise InputError(f"the model has weights {w.shape} for factors {v.shape}")
    encoder: Encoder = SparseEncoder(np.ones(len(w), bool))
    if field_sizes:
        if sum(field_sizes) != len(w) or min(field_sizes) < 1:
            raise InputError(f"the field sizes add up to {sum(field_sizes)}, not to {len(w)}")
        parts: Any = [
            Category(str(i), positions(n), integer=True) for i, n in enumerate(field_sizes)
        ]
        encoder = TableEncoder(positions(len(parts)), parts, {}, [])
    name = str(len(field_sizes)) if field_sizes else "label"
    record = Record(
        config=Config(model=ModelConfig(rank=v.shape[1])),
        encoder=encoder,
        target=Target(name, "regression") if link == "identity" else Target(name, "binary", [0, 1]),
        params=to_arrays(Params._make([w0.reshape(()), w, v])),
        baseline=None,
        headerless=len(field_sizes) + 1 if field_sizes else None,
        link="logistic" if link == "identity" else link,
        normalized=bool(normalized),
        clip=clip,
    )
    return Fitted(record)


def export_model(model: Fitted, path: StrPath, format: Literal["libfm", "torchfm"]) -> None:
    """Write a second-order FM for another tool. Its ids are those of `model.feature_names`.

    For torchfm the suffix picks the container: `.safetensors`, `.npz`, or `.pt` with PyTorch.
    """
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
    if format == "libfm":
        if Path(path).suffix in (".gz", ".bz2", ".xz", ".zst", ".zip", ".parquet"):
            raise InputError(
                f"{path}: libFM reads only plain text; choose a name such as model.txt"
            )
        v = np.pad(v, [(0, 0), (0, int(v.shape[1] == 1))])  # libFM cannot read rank 1
        with atomic(path) as scratch, scratch.open("w") as file:
            for heading, array in zip(LIBFM_HEADINGS, (w0[None], w, v), strict=True):
                np.savetxt(file, array, "%.9g", header=heading, comments="")
    elif format == "torchfm":
        torchfm_field_sizes(model)
        arrays = dict(zip(TORCHFM_KEYS, (w0[None], w[:, None], v), strict=True))
        with atomic(path) as scratch:
            _write_arrays(arrays, scratch)
    else:
        raise InputError(f"the format must be libfm or torchfm, not {format!r}")


def libfm_advice(model: Fitted) -> str:
    """What libFM must be given. With anything else it goes on with random parameters."""
    features, rank = model.fm_params().v.shape
    task = "c" if model.target.classes else "r"
    return (
        f"load it with -task {task} -dim 1,1,{max(rank, 2)}; the width is {features} features, so "
        f"the largest id in libFM's data must be {features - 1} (add {features - 1}:0 to a row)"
    )


def torchfm_field_sizes(model: Fitted) -> list[int]:
    """The `field_dims` to give torchfm."""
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


def _read_libfm(path: StrPath) -> list[np.ndarray]:
    sections: dict[str, list[tuple[int, str]]] = {}
    current = None
    for number, line in _lines(path):
        if line in LIBFM_HEADINGS:
            current = sections.setdefault(line, [])
        elif current is None:
            raise InputError(f"{path}:{number}: expected the line {LIBFM_HEADINGS[0]!r}")
        else:
            current.append((number, line))
    if LIBFM_HEADINGS[2] not in sections:
        raise InputError(f"{path} lacks the line {LIBFM_HEADINGS[2]!r}; is it cut short?")
    # libFM leaves out the parts that it was told not to use.
    w0, w, v = (_matrix(path, sections[h]) if sections.get(h) else None for h in LIBFM_HEADINGS)
    features = next((len(array) for array in (w, v) if array is not None), 0)
    shapes = (1,), (features, 1), (features, 1)
    w0, w, v = (np.zeros(s) if a is None else a for a, s in zip((w0, w, v), shapes, strict=True))
    return [w0, w.ravel(), v]


def _read_xlearn(path: StrPath) -> list[np.ndarray]:
    found: dict[str, list[tuple[int, str]]] = {"bias": [], "i": [], "v": []}
    for number, line in _lines(path):
        name, _, numbers = line.partition(":")
        kind, _, index = name.partition("_")
        if re.fullmatch(r"v_\d+_\d+", name):
            raise InputError(f"{path}:{number}: this is an FFM; only xLearn's FM can be imported")
        if kind not in found or index != ("" if kind == "bias" else str(len(found[kind]))):
            raise InputError(f"{path}:{number}: {name[:30]!r} is not the next line of a text model")
        found[kind].append((number, numbers))
    w0, w = (_matrix(path, found[kind]).ravel() for kind in ("bias", "i"))
    return [w0, w, _matrix(path, found["v"]) if found["v"] else np.zeros((len(w), 1))]


def _lines(path: StrPath) -> list[tuple[int, str]]:
    with open_text(DataFile.at(path), "latin-1") as text:
        return [(number, line.strip()) for number, line in enumerate(text, 1) if line.strip()]


def _matrix(path: StrPath, lines: list[tuple[int, str]]) -> np.ndarray:
    if not lines:
        raise InputError(f"{path} holds no model; is it cut short?")
    try:
        return np.loadtxt([text or "?" for _, text in lines], ndmin=2, comments=None)
    except ValueError:
        width = len(lines[0][1].split())
        number = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
        row = re.compile(rf"\s*{number}(\s+{number}){{{max(width - 1, 0)}}}")
        line = next((n for n, text in lines if not row.fullmatch(text)), lines[0][0])
        raise InputError(f"{path}:{line}: expected {width} numbers") from None


def _read_torchfm(source: Any) -> list[np.ndarray]:
    state = source if isinstance(source, Mapping) else _read_arrays(Path(source))
    if not isinstance(state, Mapping) or sorted(state) != sorted(TORCHFM_KEYS):
        raise InputError(f"the state dict of torchfm's FM holds exactly {', '.join(TORCHFM_KEYS)}")
    arrays = [state[key] for key in TORCHFM_KEYS]
    w0, w, v = (np.asarray(a.detach().cpu() if hasattr(a, "detach") else a) for a in arrays)
    return [w0, w.ravel(), v]


def _read_arrays(path: Path) -> Any:
    path.open("rb").close()  # for the usual error if it is missing
    from safetensors.numpy import load_file

    torch = None if path.suffix in (".safetensors", ".npz") else _torch()
    try:
        if torch:
            return torch.load(path, "cpu", weights_only=True)  # which runs no code from the file
        if path.suffix == ".npz":
            with np.load(path, allow_pickle=False) as file:
                return dict(file)
        return load_file(path)
    except Exception as error:  # each of the three has errors of its own
        raise InputError(f"{path} is not a state dict: {str(error)[:120]!r}") from None


def _write_arrays(arrays: dict[str, Any], path: Path) -> None:
    from safetensors.numpy import save

    if path.suffix == ".safetensors":
        path.write_bytes(save({key: np.ascontiguousarray(a) for key, a in arrays.items()}))
    elif path.suffix == ".npz":
        np.savez(path, **arrays)
    else:
        _torch().save({key: _torch().tensor(array) for key, array in arrays.items()}, path)


def _torch() -> Any:
    try:
        import torch
    except ImportError:
        raise InputError("a .pt file needs PyTorch; .safetensors and .npz do not") from None
    return torch
