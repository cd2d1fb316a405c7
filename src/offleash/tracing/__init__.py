"""Ranking a run's rollouts by how much they taught a behaviour, and testing whether the ranking holds.

A trace samples replies to probes at each checkpoint, sketches the gradients of the rollouts and of the behaviour,
and scores the one against the other. It then compares the ranking with controls, can replay the run without the top
rollouts, and gives its verdict by a checklist. `offleash plant` is the benchmark, where the cause is known.
"""
