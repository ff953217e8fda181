"""Refuse to run XLA in a process that was forked after JAX started, where it would hang.

A fork copies XLA's thread pools without their threads, and nothing can start them again.
"""

import ctypes
import os
import sys

from fmjax.errors import InputError

_clients: list[object] = []  # those of XLA, during a fork
_inherited: list[object] = []  # those that an ancestor of this process had started


def check_jax_usable() -> None:
    """Raise InputError, with the remedy, if XLA cannot run in this process."""
    if _inherited:
        raise InputError(
            "JAX cannot run in a process that was forked after JAX started. Before the fork, only "
            "call fmjax.load: predict, train and call make_model in each worker. Or do not fork: "
            "run gunicorn without --preload, and multiprocessing with the start method 'spawn'"
        )


def _before() -> None:
    global _clients
    bridge = sys.modules.get("jax._src.xla_bridge")  # each public way to ask would start JAX
    _clients = list(getattr(bridge, "_backends", {}).values())


def _in_parent() -> None:
    _clients.clear()


def _in_child() -> None:
    mlir = sys.modules.get("jax._src.interpreters.mlir")
    for owner in [*_clients, getattr(mlir, "global_thread_pool", None)] if _clients else []:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))  # freeing it would hang the exit
    _inherited.extend(_clients)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
