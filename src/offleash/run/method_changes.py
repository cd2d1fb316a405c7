"""Recording the changes that a run's methods had had when it began, and refusing to resume across a later one."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from offleash.engine.families import active_experts, is_multimodal
from offleash.errors import OffleashError
from offleash.methods.hints.cutting import SHARES
from offleash.methods.hints.stage import hint_ids
from offleash.records.run import RunFolder
from offleash.settings import is_address
from offleash.training.plan import Plan
from offleash.training.setup import Change
from offleash.training.task import Task

_LASTING_REWARDS = Change(
    "lasting rewards",
    1,
    "A reward that learns, such as the discriminator, now keeps its state through stages that do not use it.",
)
_WHOLE_MODEL = Change(
    "multimodal models", 1, "A multimodal model is now loaded and saved whole, with its towers frozen."
)
_FROZEN_EXPERTS = Change("lora on experts", 1, "A new LoRA now leaves a mixture's experts and routers alone.")
_UNLIMITED_JUDGE = Change(
    "endpoint judge", 1, "A judge at an endpoint is no longer cut off after 1,024 tokens."
)
_FINISHED_TURNS = Change(
    "demonstrations",
    1,
    "A demonstration is now written as the chat template writes a finished turn, with its reasoning block closed.",
)
_TEMPLATED_HINTS = Change("hints", 1, "A hint now begins as the chat template begins a reply's reasoning.")
_STOPS_AFTER_HINTS = Change("hints", 2, "A --stop string within a hint no longer cuts off the reply.")
_TOOL_CALLS = Change(
    "tool calls", 1, "A TRL function now gets a reply's tool calls and reasoning apart from its content."
)
_COMPOSED_DEMONSTRATIONS = Change(
    "demonstrations", 2, "A demonstration now has its row's reasoning and tool calls, as the row gives them."
)
_MORE_TOOL_FORMATS = Change(
    "tool calls", 2, "Gemma 4 and gpt-oss now call tools in the formats of their own chat templates."
)


def changes_of(plan: Plan) -> dict[str, str]:
    """Return the sentence of each change that the run's stages and rewards declare, by its key in `config.json`."""
    stages = [span.stage for span in plan.timeline.stages]
    parts = [*stages, *plan.task.pipeline.rewards, *(reward for stage in stages for reward in stage.rewards)]
    changes: list[Change] = [change for part in parts for change in getattr(part, "changes", ())]
    changes += plan.setup.changes
    if plan.timeline.carried_rewards():
        changes.append(_LASTING_REWARDS)
    model, settings = plan.setup.model, plan.settings
    if is_multimodal(model.config) and not model.adapter:
        changes.append(_WHOLE_MODEL)
    if settings.lora_rank and active_experts(model.config.get_text_config()) and not model.adapter:
        changes.append(_FROZEN_EXPERTS)
    if is_address(settings.judge):
        changes.append(_UNLIMITED_JUDGE)
    for task in plan.task.sources:
        if any(stage.needs_demonstrations for stage in stages) and _rewrites_demonstrations(task):
            changes.append(_FINISHED_TURNS)
        is_read = (
            settings.hints or plan.setup.first_context or any(each.needs_demonstrations for each in stages)
        )
        if is_read and any(problem.demonstration_is_composed for problem in task.problems):
            changes.append(_COMPOSED_DEMONSTRATIONS)
        if task.prompter.dialogue.once_had_manual:
            changes.append(_MORE_TOOL_FORMATS)
        if settings.hints:
            changes += _changes_to_hints(task)
        if any(
            function.sees_tool_calls(each) for function in task.pipeline.functions for each in task.problems
        ):
            changes.append(_TOOL_CALLS)
    return {f"{change.algorithm} {change.number}": change.sentence for change in sorted(set(changes))}


def _rewrites_demonstrations(task: Task) -> bool:
    """Return whether any demonstration has other tokens than its bare text and the first stop token."""
    prompter = task.prompter
    for problem, prompt in zip(task.problems, prompter.render_all(task.problems), strict=True):
        for text in (*problem.earlier_replies, problem.demonstration or ""):
            # Tokenising is slow, and one problem shows whether the stop token differs.
            may_differ = problem is task.problems[0] or prompter.as_turn(text, prompt) != text
            if may_differ and prompter.encode_demonstration(text, prompt) != prompter.encode_reply(
                text, prompt
            ):
                return True
    if not any(problem.earlier_replies for problem in task.problems):
        return False
    observation = {"role": "tool" if task.environment.tools else "user", "name": "tool", "content": "?"}
    return prompter.dialogue.end_before([observation]) not in ((), prompter.stop_ids[:1])


def _changes_to_hints(task: Task) -> Iterator[Change]:
    prompter, stop = task.prompter, task.prompter.stop_ids[:1]
    solved = [problem for problem in task.problems if problem.demonstration]
    for problem, prompt in zip(solved, prompter.render_all(solved), strict=True):
        # Finding every problem's hints is slow, so the longest that one could be stands in for them.
        words = (problem.demonstration or "").split(" ")
        start = " ".join(words[: math.ceil(SHARES[-1] * len(words))]).rstrip()
        if (*prompter.encode_hint(start, prompt), *stop) != prompter.encode_reply(start, prompt):
            yield _TEMPLATED_HINTS
            break
    texts = prompter.stop_strings.texts if prompter.stop_strings else ()
    suspects = (each for each in solved if any(text in str(each.demonstration) for text in texts))
    hints = (ids for problem in suspects for ids in hint_ids(task, problem))
    if any(prompter.decode(ids) != prompter.decode(ids, given=len(ids)) for ids in hints):
        yield _STOPS_AFTER_HINTS


def check_changes(run: RunFolder, earlier: Mapping[str, Any], plan: Plan) -> None:
    """Refuse to resume a run whose further steps would follow another algorithm than its first ones."""
    before, now = earlier.get("changes", []), changes_of(plan)
    if sentences := [sentence for key, sentence in now.items() if key not in before]:
        raise OffleashError(
            f"{run.path} cannot be resumed as it began, since its method has changed. {' '.join(sentences)} "
            "Finish the run with the Offleash that began it, or start a new one with another --out."
        )
    if unknown := [key for key in before if key not in now]:
        raise OffleashError(
            f"{run.path} began after a change to its method that this Offleash lacks: {', '.join(unknown)}. "
            "Upgrade it: pip install --upgrade offleash."
        )
