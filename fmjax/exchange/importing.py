"""Import a model of libFM, xLearn and torchfm. What a file does not record, the user states."""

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
from fmjax.files import StrPath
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
    """Read an FM that libFM, xLearn or torchfm trained.

    Args:
        source: the tool's model file; for torchfm also a state dict.
        format: which tool wrote it.
        link: for libFM and xLearn, "identity" for a regression. A libFM classifier is "logistic"
            from SGD and "probit" from ALS or MCMC, and xLearn's is "logistic".
        normalized: for xLearn, False if it was trained with `--no-norm`, and else True.
        field_sizes: for torchfm, its `field_dims`. The model then takes ids local to each field.
        clip: for a libFM regression, the least and the greatest training target.

    Returns:
        A `Fitted` model that scores as the tool does.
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

    torch = None if path.suffix in (".safetensors", ".npz") else import_torch()
    try:
        if torch:
            return torch.load(path, "cpu", weights_only=True)  # which runs no code from the file
        if path.suffix == ".npz":
            with np.load(path, allow_pickle=False) as file:
                return dict(file)
        return load_file(path)
    except Exception as error:  # each of the three has errors of its own
        raise InputError(f"{path} is not a state dict: {str(error)[:120]!r}") from None


def import_torch() -> Any:
    try:
        import torch
    except ImportError:
        raise InputError("a .pt file needs PyTorch; .safetensors and .npz do not") from None
    return torch
