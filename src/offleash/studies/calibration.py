"""Turning a budget of seconds or tokens into a number of steps, by pilot runs."""

from collections.abc import Callable

_CLOSE_ENOUGH = 0.25
_MOST_PILOTS, _MOST_GROWTH = 8, 8


def steps_for(budget: float, cost_of: Callable[[int], float], first: int) -> int:
    """A step's cost changes as a model learns, so pilots grow until one nearly spends the budget.

    A line through the last two then settles the rest. It allows for a cost that does not depend on the steps.
    """
    earlier, steps = (0, 0.0), first
    for _ in range(_MOST_PILOTS):
        cost = cost_of(steps)
        average = cost / steps
        # Noise may flatten the line or tilt it backwards.
        slope = min(max((cost - earlier[1]) / (steps - earlier[0]), average / 3), 3 * average)
        estimate = max(1, round(steps + (budget - cost) / slope))
        if abs(cost - budget) <= _CLOSE_ENOUGH * budget or estimate == steps or estimate <= first:
            break
        earlier, steps = (steps, cost), min(estimate, _MOST_GROWTH * steps)
    return estimate
