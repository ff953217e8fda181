"""The model file: safetensors, with JSON for all that is not an array. Loading runs no code.

docs/model-file.md describes the format.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any
from zlib import crc32

import msgspec
import numpy as np
import safetensors
from safetensors.numpy import load, save, save_file

from fmjax.arrays import all_finite
from fmjax.config import with_keys
from fmjax.errors import InputError
from fmjax.files import StrPath, atomic
from fmjax.fitted.record import Record
from fmjax.io.manifest import MODEL_FILE

FORMAT, VERSION = "fmjax", 2
RECORD = "record.json"  # a tensor of bytes, as vocabularies outgrow the header's limit


def write(record: Record, path: StrPath) -> None:
    """Write a model file, atomically."""
    tensors, metadata = _contents(record)
    with atomic(path) as scratch:
        scratch.touch()
        mode = scratch.stat().st_mode  # safetensors makes its files private
        scratch.unlink()  # some file systems flush a file that replaces another
        try:
            save_file(tensors, scratch, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"{path} cannot be written: {error}") from None
        scratch.chmod(mode)


def to_bytes(record: Record) -> bytes:
    """The bytes of a model file, which is what a pickle holds."""
    return save(*_contents(record))


def from_bytes(content: bytes) -> Record:
    header = content[8 : 8 + int.from_bytes(content[:8], "little")]
    return _decoded(
        "the pickle", msgspec.json.decode(header)["__metadata__"], lambda: load(content)
    )


def _contents(record: Record) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    if not all(map(all_finite, record.params.values())):
        raise InputError("the parameters are not all finite, so the model is not saved")
    names = {id(array): f"params.{name}" for name, array in record.params.items()}
    tensors: dict[str, np.ndarray] = {}

    def store(array: Any) -> str:
        name = names.get(id(array), f"array.{len(tensors)}")
        tensors[name] = np.asarray(array, order="C")  # safetensors scrambles any other order
        return name

    tensors[RECORD] = np.frombuffer(msgspec.json.encode(record, enc_hook=store), np.uint8)
    return tensors, {"format": FORMAT, "version": str(VERSION), "crc32": _checksum(tensors)}


def read(path: StrPath) -> Record:
    """From a model file, or the folder of a run."""
    path = Path(path) / MODEL_FILE if Path(path).is_dir() else Path(path)
    path.open("rb").close()  # for the usual error if it is missing
    try:
        with safetensors.safe_open(path, "numpy") as file:
            names = file.keys()
            return _decoded(
                path, file.metadata() or {}, lambda: {n: file.get_tensor(n) for n in names}
            )
    except (safetensors.SafetensorError, msgspec.MsgspecError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged, or is not a model file: {error}") from None


def _decoded(
    name: StrPath, metadata: dict[str, str], load_tensors: Callable[[], dict[str, np.ndarray]]
) -> Record:
    """Version 2 only adds fields to version 1, and their defaults keep its behaviour."""
    if metadata.get("format") != FORMAT:
        raise InputError(f"{name} is not an fmjax model; `fmjax import` reads other kinds")
    if (version := metadata.get("version")) not in [str(n) for n in range(1, VERSION + 1)]:
        raise InputError(f"{name} has format version {version}; upgrade fmjax to open it")
    tensors = load_tensors()
    if _checksum(tensors) != metadata.get("crc32"):
        raise InputError(f"{name} is damaged: its checksum does not match")
    text = tensors[RECORD].tobytes()
    record = msgspec.json.decode(text, type=Record, dec_hook=lambda _, key: tensors[key])
    return migrated(record) if version == "1" else record


def migrated(record: Record) -> Record:
    """Version 1 did not name a regression's own loss. Its target is the one left unscaled."""
    target = record.target
    unscaled = (target.task, target.offset, target.scale) == ("regression", 0, 1)
    if unscaled and record.progress and abs((record.baseline or [0])[0]) > 1e-6:
        record.config = with_keys(record.config, loss="custom")
    return record


def _checksum(tensors: dict[str, np.ndarray]) -> str:
    crc = 0
    for name, array in sorted(tensors.items()):
        crc = crc32(f"{name} {array.dtype} {array.shape}".encode(), crc)
        crc = crc32(array.reshape(-1).view(np.uint8).data, crc)
    return str(crc)
