"""The errors that a user can mend. The command prints them as one line."""


class InputError(ValueError):
    """A file, config or argument is wrong; the message names the place and the cause."""


class DivergenceError(FloatingPointError):
    """Training diverged. The message gives the step and a remedy."""


class Unsupported(Exception):
    """The fused executor cannot run something, so XLA will. The message says what."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, after a checkpoint has been written. The message says how to go on."""
