"""Pickle a user's code, and open what another version of Python pickled.

Models and optax transformations are closures, which cloudpickle stores as bytecode. Running the
bytecode of another Python crashes the process. So such a function opens as a placeholder that
raises an error, and the data around it opens whole.
"""

import io
import pickle
import re
import sys
from collections.abc import Callable
from functools import partial
from types import CodeType
from typing import Any

from fmjax.errors import InputError

_PYTHON = b"%d.%d" % sys.version_info[:2]
# What pickles of release 0.2.0 call things that have since been renamed.
_RENAMED = {
    ("fmjax.models.starts", "Start"): ("fmjax.models.initializers", "FactorInit"),
    ("fmjax.models.starts", "linear_start"): ("fmjax.models.initializers", "linear_init"),
}


def dumps(code: Any) -> bytes:
    """Return a line with the version of Python, and then the pickle."""
    import cloudpickle

    return _PYTHON + b"\n" + cloudpickle.dumps(code)


def loads(content: bytes) -> Any:
    """Open what `dumps` gave, or the bare pickle that release 0.2.0 stored."""
    file = io.BytesIO(content)
    python = None if content.startswith(pickle.PROTO) else file.readline().strip()
    return _Unpickler(file, python).load()


class _ForeignFunction:
    """Stands in for a function that another version of Python compiled."""

    def __init__(self, name: str, is_tuple_constructor: bool) -> None:
        self.__name__, self._is_tuple_constructor = name, is_tuple_constructor

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_tuple_constructor:  # the parameters of a user's model may be a NamedTuple
            return tuple.__new__(args[0], args[1:])
        raise InputError(
            f"the function {self.__name__} was pickled by another version of Python, so it cannot "
            "run. The weights are intact: call save, and pass your model= or loss= to load. Pass "
            "an optimizer= or a callback= to set_params"
        )


class _Unpickler(pickle.Unpickler):
    """Takes over the three steps in which cloudpickle rebuilds a function."""

    def __init__(self, file: io.BytesIO, python: bytes | None) -> None:
        super().__init__(file)
        self._python = python

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(*_RENAMED.get((module, name), (module, name)))
        match module, name:
            case "cloudpickle.cloudpickle", "_builtin_type":
                make_code = partial(_code, self._python)
                return lambda kind: make_code if kind == "CodeType" else found(kind)
            case "cloudpickle.cloudpickle", "_make_function" | "_function_setstate":
                return partial(_unless_foreign, found)
        return found


def _code(python: bytes | None, *fields: Any) -> CodeType | _ForeignFunction:
    """`fields` are the arguments of `CodeType`."""
    bytecode, global_names, name = fields[6], fields[8], fields[12]
    if (python or _python_of(bytecode)) == _PYTHON:
        return CodeType(*fields)
    return _ForeignFunction(name, global_names == ("_tuple_new",))


def _unless_foreign(step: Callable[..., Any], function: Any, *rest: Any) -> Any:
    return function if isinstance(function, _ForeignFunction) else step(function, *rest)


def _python_of(bytecode: bytes) -> bytes | None:
    """Tell the Python of a pickle that does not state it, or None for one before 3.14.

    An instruction is two bytes, and every function's body begins with RESUME 0. Its opcode is 0x97
    or 0x95 before 3.14, and 0x80 from then on. From 3.15 on, an empty cache entry follows it.
    """
    resume = re.match(rb"(?:[^\x95\x97].)*?\x80\x00(.)", bytecode, re.DOTALL)
    return resume and (b"3.15" if resume[1] == b"\0" else b"3.14")
