"""From settings to a checked plan of a run or an evaluation, before any weights load."""
