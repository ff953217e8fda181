"""Turn LLVM text into a callable, through a cache on disk keyed by that text and by the CPU."""

import contextlib
import ctypes
import hashlib
import threading
from functools import lru_cache
from typing import Any

import llvmlite
from llvmlite import binding as llvm

from fmjax.files import atomic, cache_folder

ENTRY = "kernel"
_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)  # calls release the GIL
_LOCK = threading.Lock()  # LLVM's global context is not safe across threads


@lru_cache(maxsize=256)
def compile_text(text: str) -> Any:
    """The function `kernel(arguments, thread)` of a module, as native code."""
    with _LOCK:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        cpu, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
        triple = llvm.get_process_triple()
        machine = llvm.Target.from_triple(triple).create_target_machine(
            cpu, features, opt=3, jit=True
        )
        key = hashlib.sha256(" ".join([llvmlite.__version__, triple, cpu, features, text]).encode())
        code = _cached_object(key.hexdigest(), text, machine)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        function: Any = _SIGNATURE(engine.get_function_address(ENTRY))
        function.engine = engine  # owns the code
        return function


def _cached_object(key: str, text: str, machine: Any) -> bytes:
    """A cache that is damaged or cannot be written only costs a compilation."""
    path = cache_folder() / "kernels" / key
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
    code = _optimised_object(text, machine)
    with contextlib.suppress(OSError), atomic(path) as scratch:
        scratch.write_bytes(hashlib.sha256(code).digest() + code)
    return code


def _optimised_object(text: str, machine: Any) -> bytes:
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    # The code is in vectors already, and its inner loops are short.
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)
