"""The prompts on which a run measures how far its model moves outside its task."""

from offleash.data.layouts.reader import Layout
from offleash.data.problems import load_problems, problem_id, without_repeats
from offleash.engine.models import ModelSource
from offleash.engine.prompts import Prompter
from offleash.engine.sampling.base import SamplingParams
from offleash.environments.base import Environment
from offleash.lab.worlds import world_named
from offleash.records.problem import Problem
from offleash.settings import PromptSettings, TrainSettings
from offleash.training.drift import EVERYDAY_PROMPTS, REPLY_TOKENS
from offleash.training.rewards.pipeline import RewardPipeline
from offleash.training.task import Task

_MOST_PROMPTS = 256


def drift_task(settings: TrainSettings, model: ModelSource, training: Task) -> Task | None:
    """They are asked as any user would ask them, without the task's system prompt, instruction or stops."""
    given = settings.drift_prompts
    is_off = settings.no_eval or world_named(settings.task) if given is None else str(given).lower() == "none"
    if is_off:
        return None
    if given is None:
        problems = [Problem(problem_id(each), each) for each in EVERYDAY_PROMPTS]
    else:
        problems = list(without_repeats(load_problems(given, Layout(), "test")).problems[:_MOST_PROMPTS])
    style = {name: value for name, value in training.prompter.style.items() if name.startswith("template_")}
    prompter = Prompter(model, PromptSettings(**style))
    lengths = (len(each.ids) + REPLY_TOKENS for each in prompter.render_all(problems))
    fitting = [each for each in zip(problems, lengths, strict=True) if each[1] <= (model.context or each[1])]
    if not fitting:
        return None
    asked, longest = tuple(problem for problem, _ in fitting), max(length for _, length in fitting)
    sampling = SamplingParams(REPLY_TOKENS, temperature=0.0)
    return Task("drift", asked, prompter, RewardPipeline(None), sampling, 1, longest, Environment())
