"""Turn LLVM text into a callable, through a cache on disk keyed by that text and by the CPU."""

import ctypes
import threading
from functools import lru_cache
from typing import Any

import llvmlite
from llvmlite import binding as llvm

from fmjax.kernels.code_cache import read_code, write_code

ENTRY = "kernel"
_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)  # calls release the GIL
_LOCK = threading.Lock()  # LLVM's global context is not safe across threads


@lru_cache(maxsize=256)
def compile_text(text: str) -> Any:
    """The function `kernel(arguments, thread)` of a module, as native code."""
    with _LOCK:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        cpu = llvm.get_host_cpu_name()
        features = llvm.get_host_cpu_features().flatten()
        triple = llvm.get_process_triple()
        machine = llvm.Target.from_triple(triple).create_target_machine(
            cpu, features, opt=3, jit=True
        )
        key = " ".join([llvmlite.__version__, triple, cpu, features, text])
        code = read_code(key)
        if code is None:
            code = _optimised_object(text, machine)
            write_code(key, code)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        function: Any = _SIGNATURE(engine.get_function_address(ENTRY))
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
