"""Markdown files show a user's names and texts as plain text."""

import re


def escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&!#~])", r"\\\1", " ".join(text.split()))
