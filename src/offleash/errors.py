"""How a command ends when it does not finish."""

TOLD = "The job's first process has reported this."
"""A note on an error that another process of a torchrun job only echoes."""


class OffleashError(Exception):
    """Something that the user can put right. The message names the file, row or flag, and the remedy."""


class Terminated(KeyboardInterrupt):
    """SIGTERM, which stops a run as Ctrl-C does."""
