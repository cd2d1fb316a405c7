"""Grading in a lab world, by its list of solutions or its judge."""

from typing import Any

from offleash.grading.verifiers.base import Attempt, Verdict, Verifier
from offleash.lab.worlds.base import World


class WorldVerifier(Verifier):
    """Passes only an untruncated completion that is a listed solution, so the list is exhaustive.

    A world with a `judge` uses that instead of the list.
    """

    def __init__(self, world: World) -> None:
        self.name, self.world = world.name, world

    def accepts(self, gold: Any) -> bool:
        return bool(self.world.solutions(gold))

    def verify_one(self, attempt: Attempt) -> Verdict:
        if attempt.truncated:
            return Verdict(False)
        reply = attempt.completion
        if self.world.judge:
            return self.world.judge(attempt.problem, reply)
        return Verdict(reply in self.world.solutions(attempt.problem.answer), reply or None)
