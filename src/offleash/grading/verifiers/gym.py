"""Grading answers with reasoning-gym's own scorers."""

from offleash.answers import text_answer
from offleash.data.generators.gym import reasoning_gym
from offleash.grading.verifiers.base import Attempt, Verdict, Verifier


class GymVerifier(Verifier):
    """Only a full score is correct, since the scorers give partial credit, even for a substring."""

    rules_version = 3

    def __init__(self, task: str) -> None:
        self.name = f"gym:{task}"
        self._score = reasoning_gym(task).get_score_answer_fn(task)

    def verify_one(self, attempt: Attempt) -> Verdict:
        answer = text_answer(attempt.reply, attempt.truncated, attempt.question)
        if answer is None:
            return Verdict(False)
        # Some tasks have many solutions, and their scorer reads the metadata instead of the gold.
        entry = {**attempt.problem.columns, "answer": attempt.problem.answer}
        try:
            return Verdict(bool(self._score(answer, entry) >= 1), answer)
        except Exception:
            return Verdict(None, answer)
