"""Each built-in task's rows, from a seed. `data/generated.py` names the tasks."""
