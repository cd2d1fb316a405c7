"""Extracting the answer from a reply, and comparing it with the gold."""

from offleash.answers.extraction import find_answer, math_answer, text_answer
from offleash.answers.golds import gold_text

__all__ = ["find_answer", "gold_text", "math_answer", "text_answer"]
