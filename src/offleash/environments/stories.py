"""In `--env stories`, the model writes a story, and wins if a judge prefers it to a human's."""

from dataclasses import replace

from offleash.data.problems import filter_problems, problem_id
from offleash.environments.base import Environment
from offleash.grading.verifiers.stories import StoryVerifier
from offleash.records.columns import Columns, cell
from offleash.records.messages import as_reply, as_text
from offleash.records.problem import Problem, ProblemSet


class Stories(Environment):
    """Each row's human story is both the gold and the demonstration."""

    name, default_features, other_prompts = "stories", "summary", ("title",)
    own_columns = ("story", "text")

    def pose(self, problems: ProblemSet) -> ProblemSet:
        posed = replace(problems, problems=tuple(map(_posed, problems.problems)), verifier=StoryVerifier.name)
        remedy = "Call that column `story`, or name it with --demonstration-column."
        return filter_problems(posed, lambda each: each.answer is not None, "a human story", remedy)


def _posed(problem: Problem) -> Problem:
    columns = Columns("", [problem.columns])
    story = problem.demonstration or as_reply(
        cell(problem.columns, columns.find([["story"], ["human_story"], ["text"]])), problem.origin
    )
    prompt = problem.prompt
    if prompt == as_text(cell(problem.columns, columns.find([["title"]]))):
        prompt = f'Write a short story called "{prompt}".'
    return replace(
        problem, id=problem_id(prompt), prompt=prompt, answer=story, ground_truth=None, demonstration=story
    )
