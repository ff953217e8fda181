"""Keep numba's compilations in fmjax's own cache.

numba's `cache=True` raises if it finds no folder to write, and loads a damaged file unchecked.
It has no public hook for another store, so this takes the place of a dispatcher's cache object.
"""

import inspect
import pickle
import sys
from collections.abc import Callable
from typing import Any

import numba
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps
from numba.extending import is_jitted

from fmjax.kernels.code_cache import read_code, write_code


def cached_njit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator like `numba.njit(cache=True, **options)`."""

    def decorate(function: Callable[..., Any]) -> Any:
        dispatcher: Any = numba.njit(**options)(function)
        dispatcher._cache = _Cache(function)
        return dispatcher

    return decorate


class _Cache(NullCache):
    """One checksummed file for each signature of a function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()  # registers the runtime symbols that the stored code calls
        stored = read_code(self._key(signature, context))
        return None if stored is None else CompileResult._rebuild(context, *pickle.loads(stored))

    def save_overload(self, signature: Any, result: Any) -> None:
        if not result.library.has_dynamic_globals:  # addresses are of no use to another process
            write_code(self._key(signature, result.target_context), dumps(result._reduce()))

    def _key(self, signature: Any, context: Any) -> str:
        """Name all that the code depends on, including the source of what it may inline."""
        function = self._function
        callees = [value.py_func for value in function.__globals__.values() if is_jitted(value)]
        modules = sorted({f.__module__ for f in [function, *callees]})
        sources = [inspect.getsource(sys.modules[name]) for name in modules]
        platform = [numba.__version__, sys.version, context.codegen().magic_tuple()]
        return repr([function.__qualname__, [str(kind) for kind in signature], platform, sources])
