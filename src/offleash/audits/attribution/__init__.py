"""BehaviorTrace (arXiv 2610.10422): ranking rollouts by their sketches, and judging a ranking."""
