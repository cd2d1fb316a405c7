"""How a command ends when it does not finish."""


class OffleashError(Exception):
    """Something that the user can put right. The message names the file, row or flag, and the remedy."""


class Terminated(KeyboardInterrupt):
    """SIGTERM, which stops a run as Ctrl-C does."""
