"""Read a config from TOML and overrides, and write it back."""

import json
import os
import tomllib
from collections.abc import Iterable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import msgspec
import tomli_w

from fmjax.config import (
    Config,
    DataConfig,
    ModelConfig,
    SweepConfig,
    TrainConfig,
    convert,
    with_keys,
)
from fmjax.errors import InputError
from fmjax.files import StrPath
from fmjax.io import bundled
from fmjax.io.locations import STDIN

ConfigLike = StrPath | Mapping[str, Any] | Config
_TABLES: dict[str, Any] = {
    "data": DataConfig,
    "model": ModelConfig,
    "train": TrainConfig,
    "sweep": SweepConfig,
}
_PATHS = ("train", "validation", "test", "groups")


def load_config(source: ConfigLike, overrides: Mapping[str, Any] | None = None) -> Config:
    """From a file, the name of a bundled task, a dict or a `Config`.

    An override's key is a dotted path, such as `model.rank`, or `model__rank`, or only `rank`.
    A path in a file is relative to that file, and one in an override to the working folder.
    """
    values, name = raw_values(source)
    for key, value in (overrides or {}).items():
        _override(values, key, value)
    _resolve_paths(values, Path())
    config = convert(values, Config, "" if overrides else name)
    chooses = config.data.task == "ranking" and config.train.loss is None
    return (
        with_keys(config, rank="auto")
        if chooses and "rank" not in values.get("model", ())
        else config
    )


def raw_values(source: ConfigLike) -> tuple[dict[str, Any], str]:
    """(the values of a config, unchecked; the name of its file)."""
    if isinstance(source, Config):
        return plain(source), ""
    if isinstance(source, Mapping):
        return deepcopy(dict(source)), ""
    path = Path(source)
    if str(source) in bundled.TARGETS and not path.is_file():
        return {"data": bundled.data_settings(str(source))}, ""
    try:
        values = tomllib.loads(path.read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    _resolve_paths(values, path.parent)
    return values, str(path)


def config_path(source: ConfigLike) -> StrPath | None:
    """The config's file, if it is one."""
    return None if isinstance(source, Config | Mapping) else source


def parse_overrides(arguments: Iterable[str]) -> dict[str, Any]:
    """`key.path=value`. A value is TOML, or else text; a list may be written `a,b`."""
    overrides = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals:
            raise InputError(f"{argument!r} is not an override, such as train.epochs=5")
        expected = type_of(key)
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            value = {"true": True, "false": False, "none": None}.get(text.lower(), text)
            if isinstance(value, str) and "FloatType" in expected and text.startswith("."):
                value = parse_overrides([f"{key}=0{text}"])[key]
        is_single = "IntType" in expected and isinstance(value, int)
        if "VarTupleType" in expected and not (is_single or isinstance(value, list | None)):
            value = [part.strip(" \"'") for part in text.strip("[]").split(",") if part]
            if full_key(key)[0] != "data" or "IntType" in expected:
                value = [int(part) if part.isdecimal() else part for part in value]
        elif "StrType" in expected and not isinstance(value, str | None):
            value = text
        overrides[key] = value
    return overrides


def type_of(key: str) -> set[str]:
    """The names of the msgspec types that a key may have; none for an unknown key."""
    table, *rest = full_key(key)
    info: Any = msgspec.inspect.type_info(_TABLES.get(table, Any))
    for part in rest:
        info = next((f.type for f in getattr(info, "fields", ()) if f.name == part), None)
    return {type(option).__name__ for option in getattr(info, "types", [info])}


def full_key(key: str) -> list[str]:
    parts = key.strip().replace("__", ".").split(".")
    if parts[0] not in _TABLES and (len(parts) == 1 or parts[0].endswith("options")):
        homes = [name for name, kind in _TABLES.items() if parts[0] in kind.__struct_fields__]
        parts = homes[:1] + parts
    if parts[:2] == ["sweep", "space"]:
        parts[2:] = [".".join(parts[2:])] * (len(parts) > 2)
    return parts


def plain(config: Config) -> dict[str, Any]:
    """The config as dicts and lists. TOML has no null, so unset keys are left out."""

    def pruned(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: pruned(item) for key, item in value.items() if item is not None}
        return [pruned(item) for item in value] if isinstance(value, list | tuple) else value

    return pruned(msgspec.to_builtins(config))


def flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """`plain` values by their dotted keys, each a number, a bool or text. A list becomes JSON."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = (
                value if isinstance(value, int | float | str) else json.dumps(value)
            )
    return flat


def to_toml(config: Config) -> str:
    return tomli_w.dumps(plain(config))


def _override(values: dict[str, Any], key: str, value: Any) -> None:
    *tables, last = full_key(key)
    if isinstance(value, Mapping) and not tables:
        for inner, item in value.items():
            _override(values, f"{last}.{inner}", item)
        return
    for table in tables:
        values = values.setdefault(table, {})
        if not isinstance(values, dict):
            raise InputError(f"{key}: {table} is not a table")
    values[last] = value.tolist() if hasattr(value, "tolist") else value


def _resolve_paths(values: dict[str, Any], folder: Path) -> None:
    data = values.get("data")
    joins = data.get("join") if isinstance(data, dict) else None
    places = [(data, key) for key in _PATHS] + [(values.get("train"), "start")]
    places += [(join, "path") for join in joins] if isinstance(joins, list | tuple) else []
    for table, key in places:
        if isinstance(table, dict) and isinstance(path := table.get(key), str | os.PathLike):
            table[key] = _resolved(os.fspath(path), folder)


def _resolved(path: str, folder: Path) -> str:
    if path in ("", STDIN) or path.startswith(bundled.PREFIX):
        return path
    expanded = os.path.expanduser(os.path.expandvars(path))
    if expanded.startswith("$") and not (folder / expanded).exists():
        raise InputError(f"{path}: that environment variable is not set")
    return os.path.abspath(folder / expanded)
