"""Reward functions, in TRL's form and in verl's."""

import re


def brevity(completions, **columns):
    """TRL's form: a score for each completion, which is text where the prompt is."""
    return [-len(text) / 100 for text in completions]


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    """verl's form: one completion at a time."""
    return float(re.findall(r"\d+", solution_str)[-1:] == [ground_truth])
