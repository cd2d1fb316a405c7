"""Comparing methods over seeds at an equal budget: the file, the measures and the statistics."""
