"""XLA's persistent compilation cache. It changes global options, so only the command uses it."""

import contextlib
import re
import warnings
from typing import Any

import jax

from fmjax.files import cache_folder

_UNREADABLE = "Error reading persistent compilation cache entry for '(.*?)'"


def enable_xla_cache() -> None:
    """Keep XLA's compilations in the cache folder, unless the user has chosen a folder for JAX.

    JAX only warns of an entry that it cannot read, and never overwrites one. The warning comes
    before it compiles, so deleting that function's entries then makes it write a sound one.
    """
    if jax.config.jax_compilation_cache_dir is not None:
        return
    try:
        folder = cache_folder() / "xla"
        folder.mkdir(exist_ok=True)
    except OSError:
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    show = warnings.showwarning

    def delete_or_show(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        unreadable = re.match(_UNREADABLE, str(message))
        if not unreadable:
            return show(message, *args, **kwargs)
        for entry in folder.glob(f"{unreadable[1]}-*"):
            with contextlib.suppress(OSError):
                entry.unlink()

    warnings.showwarning = delete_or_show
    warnings.filterwarnings("always", _UNREADABLE)
    warnings.filterwarnings("ignore", "Error writing persistent compilation cache entry")
