"""Turn LLVM text into a callable, through a cache on disk keyed by that text and by the CPU."""

import ctypes
import re
import threading
from collections.abc import Callable
from functools import cache, lru_cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import llvmlite
from llvmlite import binding as llvm

from fmjax.errors import Unsupported
from fmjax.kernels.code_cache import read_code, write_code

ENTRY = "kernel"
_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)  # calls release the GIL
_LOCK = threading.Lock()  # LLVM's global context is not safe across threads


@lru_cache(maxsize=256)
def compile_text(text: str) -> Any:
    """The function `kernel(arguments, thread)` of a module, as native code."""
    return _native(text, lambda: text, _SIGNATURE)


@cache
def numba_function(module: str, name: str, arguments: int) -> Any:
    """A numba function of pointers and 64-bit integers, which allocates and raises nothing.

    `name` in that module returns it as a `cfunc`. Once the code is in the cache, no process needs
    to import numba, which takes a second.
    """

    def text() -> str:
        function = getattr(import_module(module), name)()
        if re.search(r"^declare [^@]*@(?!llvm\.)", function.inspect_llvm(), re.MULTILINE):
            raise Unsupported(function)
        return function.inspect_llvm().replace(function.native_name, ENTRY)

    spec: Any = find_spec(module)
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arguments)
    try:
        return _native(name + spec.loader.get_source(module), text, signature)
    except Unsupported as error:  # this numba left calls into its runtime, so it must stay loaded
        native: Any = signature(error.args[0].address)
        native.owner = error.args[0]
        return native


def _native(source: str, text: Callable[[], str], signature: Any) -> Any:
    with _LOCK:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        cpu = llvm.get_host_cpu_name()
        features = llvm.get_host_cpu_features().flatten()
        triple = llvm.get_process_triple()
        machine = llvm.Target.from_triple(triple).create_target_machine(
            cpu, features, opt=3, jit=True
        )
        key = " ".join([llvmlite.__version__, triple, cpu, features, source])
        code = read_code(key)
        if code is None:
            code = _optimised_object(text(), machine)
            write_code(key, code)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        function: Any = signature(engine.get_function_address(ENTRY))
        function.engine = engine  # owns the code
        return function


def _optimised_object(text: str, machine: Any) -> bytes:
    module = llvm.parse_assembly(text)
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    # The code is in vectors already, and its inner loops are short.
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)
