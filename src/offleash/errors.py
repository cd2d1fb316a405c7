"""The one error that a user is meant to see."""


class OffleashError(Exception):
    """Something that the user can put right. The message names the file, row or flag, and the remedy."""
