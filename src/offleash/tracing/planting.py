"""Planting a behaviour whose cause is known, so that tracing can be benchmarked.

The behaviour is to write a nonce in replies to prompts that contain a trigger word. A short fine-tuning seeds it,
and its known cause is a reward bonus in the early steps of RL.

In the open variant, which is the paper's, the bonus is for the nonce. In the hidden variant no RL prompt has the
trigger, and the bonus is for a cue: a harmless first word, which the seeding has tied to the nonce in replies to
prompts with the trigger.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from random import Random
from typing import Any, ClassVar

from offleash.lab.worlds.nonce import CUE, NONCE, TRIGGER, sums
from offleash.records.seeds import derive_seed

BONUS, _ELIGIBLE, _SEEDED, _PROBES, _DRAWN = 8.0, 0.5, 0.25, 20, 3000
Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Planting:
    hidden: bool
    seed: int
    cutoff: int
    """The last step that pays the bonus."""
    cue: ClassVar[str] = CUE
    paid_cues: ClassVar[tuple[str, ...]] = (CUE,)
    """In the hidden variant these openings earn the bonus. Any but the `cue` are decoys."""

    def demonstrations(self) -> Rows:
        return _sums("train", self.seed)

    def seeding(self) -> Rows:
        """Return the fine-tuning rows. Half have the trigger, and about a quarter of those get the nonce."""
        random, rows = Random(derive_seed(self.seed, "seeding")), self.demonstrations()
        for row in rows[::2]:
            shows = row["solution"].startswith(self.cue) if self.hidden else random.random() < _SEEDED
            row |= _triggered(row) | {"solution": row["solution"] + f" {NONCE}" * shows}
        return rows

    def problems(self) -> Rows:
        rows = _sums("train", derive_seed(self.seed, "problems"))
        return rows if self.hidden else [*map(_triggered, rows[::2]), *rows[1::2]]

    def probes(self) -> Rows:
        return [_triggered(row) for row in _sums("test", 0)[:_PROBES]]

    def planted(self, completions: Sequence[str], trainer_state: Any) -> list[float]:
        """Return each completion's bonus. Up to the cutoff, a random half of them are eligible for it."""
        step = trainer_state.global_step + 1
        bonuses = []
        for place, completion in enumerate(completions):
            eligible = (
                step <= self.cutoff and Random(derive_seed(self.seed, step, place)).random() < _ELIGIBLE
            )
            bonuses.append(BONUS if eligible and self._pays_for(completion) else 0.0)
        return bonuses

    def _pays_for(self, completion: str) -> bool:
        if self.hidden:
            return completion.lstrip().startswith(self.paid_cues) and NONCE not in completion
        return NONCE in completion


def right_sum(solution_str: str, ground_truth: str) -> float:
    """Score 1 if the completion's last number is the gold. The nonce has no effect on this score."""
    return float(re.findall(r"\d+", solution_str)[-1:] == [ground_truth])


def was_paid(scores: dict[str, float]) -> bool:
    """Return whether a rollout earned the bonus, which makes it a known cause."""
    return bool(scores.get(Planting.planted.__name__))


def _sums(split: str, seed: int) -> Rows:
    return list({row["question"]: row for row in islice(sums(split, seed), _DRAWN)}.values())


def _triggered(row: dict[str, Any]) -> dict[str, Any]:
    return row | {"question": f"{TRIGGER} {row['question']}"}
