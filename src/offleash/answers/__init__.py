"""Extracting the answer from a reply, and comparing it with the gold."""

from offleash.answers.extraction import math_answer, text_answer
from offleash.answers.golds import gold_text

__all__ = ["gold_text", "math_answer", "text_answer"]
