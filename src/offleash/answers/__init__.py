"""This package extracts the answer from a reply, and compares it with the gold answer.

`golds` gives the gold's type, `extraction` says where an answer is looked for,
and `equality` says when two answers are the same.
"""

from offleash.answers.extraction import find_answer, math_answer, text_answer
from offleash.answers.golds import gold_text

__all__ = ["find_answer", "gold_text", "math_answer", "text_answer"]
