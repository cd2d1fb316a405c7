"""Choosing the most concise of a run's evaluated steps whose accuracy is within a limit."""

from offleash.audits.reading import evaluated_steps
from offleash.audits.tallying import pooled_tally
from offleash.records.run import RunFolder
from offleash.records.tally import Tally

_ROUNDING = 1e-9


class Chooser:
    def __init__(self, run: RunFolder, points: float) -> None:
        self._run, self._loss = run, points / 100
        self._tallies: dict[int, Tally] = {}

    def best(self) -> int:
        """By mean tokens, over all sets. The starting model, step 0, is always within the limit."""
        for step in evaluated_steps(self._run):
            self._tallies[step] = self._tallies.get(step) or pooled_tally(self._run, step)
        if not self._tallies:
            return 0
        least = self._tallies[0].pass_at_k.get(1, 0) - self._loss - _ROUNDING
        within = [step for step, each in self._tallies.items() if each.pass_at_k.get(1, 0) >= least]
        return min(within, key=lambda step: (self._tallies[step].mean_tokens, -step))
