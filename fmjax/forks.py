"""Refuse to run XLA in a process that was forked after JAX started, where it would hang.

A fork copies XLA's thread pools without their threads, and nothing can start them again.
"""

import os
import sys

from fmjax.errors import InputError

_had_started = _is_unusable = False


def check_jax_usable() -> None:
    """Raise InputError, with the remedy, if XLA cannot run in this process."""
    if _is_unusable:
        raise InputError(
            "JAX cannot run in a process that was forked after JAX started. Before the fork, only "
            "call fmjax.load: predict, train and call make_model in each worker. Or do not fork: "
            "run gunicorn without --preload, and multiprocessing with the start method 'spawn'"
        )


def _before() -> None:
    global _had_started
    bridge = sys.modules.get("jax._src.xla_bridge")  # each public way to ask would start JAX
    _had_started = hasattr(bridge, "backends_are_initialized") and bridge.backends_are_initialized()  # type: ignore[union-attr]


def _in_child() -> None:
    global _is_unusable
    _is_unusable = _had_started


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_child=_in_child)
