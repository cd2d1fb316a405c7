"""The changes to Offleash's methods that stored runs may predate.

A run stores the key of every row here. One that lacks a key takes no further step if that change affects it, and a
study does not mix runs from both sides of it. So add a row whenever you change an algorithm, and never alter a key.
"""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from offleash.engine.families import active_experts, is_multimodal
from offleash.methods.distill.privileged import is_built_in, problems_with
from offleash.methods.expdis.novelty import Novelty
from offleash.methods.hints.cutting import SHARES
from offleash.methods.hints.stage import hint_ids
from offleash.methods.swift.penalty import Overthinking
from offleash.methods.varl.discriminator import Discriminator
from offleash.plan.recipes import has_own_recipe
from offleash.records.files import whole_rows
from offleash.records.run import RunFolder
from offleash.settings import is_address
from offleash.settings.comparing import Mismatch
from offleash.training.kl_penalty import logged_another_penalty
from offleash.training.plan import Plan
from offleash.training.task import Task

FINISH_AS_BEGUN = "Finish it with the Offleash that began it, or start anew with another --out."
READING_HAS_CHANGED = (
    "If you changed them, go back to what it had. If not, the file is now read otherwise than when the run began: "
    "a prompt gains its row's options, system message, history and passage, tests are taken from every column, and "
    "a gold that nothing can match, or that is only a placeholder, is skipped. Nor is a held-out problem trained on "
    "in other wording, as it was in the terminal and bugfix tasks, or by the starting model (--include-trained "
    f"allows that). --dry-run with a new --out shows the prompts. {FINISH_AS_BEGUN} "
    "It still opens for audit, report and export."
)

_Affects = Callable[[Plan], object]


@dataclass(frozen=True)
class Change:
    key: str
    affects: _Affects
    now: str
    """What the method does since."""


def changes_since(keys: Collection[str], plan: Plan) -> Iterator[Mismatch]:
    """Yield each change that affects the plan, and that a run which stored these keys predates."""
    for change in CHANGES:
        if change.key not in keys and change.affects(plan):
            yield Mismatch(change.key, change.now)


def _recipe(*names: str) -> _Affects:
    return lambda plan: plan.settings.recipe in names


def _reward(kind: type) -> _Affects:
    return lambda plan: any(
        isinstance(each, kind) for span in plan.timeline.stages for each in span.stage.rewards
    )


def _penalises_overthinking(plan: Plan) -> object:
    return _recipe("swift")(plan) or _reward(Overthinking)(plan)


def _any_source(affects: Callable[[Plan, Task], object]) -> _Affects:
    return lambda plan: any(affects(plan, task) for task in plan.task.sources)


def _imitates(plan: Plan) -> bool:
    return any(span.stage.needs_demonstrations for span in plan.timeline.stages)


def _tells_the_answer_by_default(plan: Plan) -> bool:
    is_default = not getattr(plan.settings, "privileged", None)
    return (
        is_default
        and list(plan.setup.privileged) == ["answer"]
        and bool(problems_with("solution", plan.task))
    )


def _starts_multimodal(plan: Plan) -> bool:
    return is_multimodal(plan.setup.model.config) and not plan.setup.model.adapter


def _adapts_a_mixture(plan: Plan) -> bool:
    model = plan.setup.model
    return bool(
        plan.settings.lora_rank and not model.adapter and active_experts(model.config.get_text_config())
    )


def _logged_another_kl(plan: Plan) -> bool:
    settings = plan.settings
    # These two settings scale the logged weights, and are newer than the change.
    if (
        settings.adaptive_sampling
        or settings.mask_truncated_completions
        or not (settings.kl and settings.out)
    ):
        return False
    log = RunFolder(settings.out.expanduser()).rollouts_file
    return has_own_recipe(settings) and logged_another_penalty(whole_rows(log), settings.kl)


def _rewrites_demonstrations(plan: Plan, task: Task) -> bool:
    """Return whether any demonstration has other tokens than its bare text and the first stop token."""
    if not _imitates(plan):
        return False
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


def _reads_composed_demonstrations(plan: Plan, task: Task) -> bool:
    is_read = plan.settings.hints or plan.setup.first_context or _imitates(plan)
    return bool(is_read) and any(problem.demonstration_is_composed for problem in task.problems)


def _templates_hints(plan: Plan, task: Task) -> bool:
    prompter, stop = task.prompter, task.prompter.stop_ids[:1]
    solved = [problem for problem in task.problems if problem.demonstration and plan.settings.hints]
    for problem, prompt in zip(solved, prompter.render_all(solved), strict=True):
        # Finding every problem's hints is slow, so the longest that one could be stands in for them.
        words = (problem.demonstration or "").split(" ")
        start = " ".join(words[: math.ceil(SHARES[-1] * len(words))]).rstrip()
        if (*prompter.encode_hint(start, prompt), *stop) != prompter.encode_reply(start, prompt):
            return True
    return False


def _has_stops_in_hints(plan: Plan, task: Task) -> bool:
    prompter = task.prompter
    texts = prompter.stop_strings.texts if prompter.stop_strings and plan.settings.hints else ()
    suspects = (each for each in task.problems if any(text in (each.demonstration or "") for text in texts))
    hints = (ids for problem in suspects for ids in hint_ids(task, problem))
    return any(prompter.decode(ids) != prompter.decode(ids, given=len(ids)) for ids in hints)


def _passes_tool_calls(_: Plan, task: Task) -> bool:
    return any(
        function.sees_tool_calls(each) for function in task.pipeline.functions for each in task.problems
    )


CHANGES = (
    Change(
        "refill 1",
        _recipe("dapo", "expdis", "expdis-dapo"),
        "dynamic sampling now sizes its draws from the recent share of useful groups, and trains on all of those",
    ),
    Change(
        "novelty 1",
        _reward(Novelty),
        "novelty now leaves out a completion's first state and its trend with length, starts its networks from "
        "Xavier weights, and pays 0 while its memory is empty",
    ),
    Change(
        "swift 1",
        _recipe("swift"),
        "Swift now also fine-tunes on traces with their flagged spans cut out, and recovers with the mined markers",
    ),
    Change(
        "swift 2",
        _recipe("swift"),
        "Swift's cuts now keep the steps that lead to the answer, and its recovery penalises the published markers",
    ),
    Change(
        "overthinking 1",
        _any_source(lambda plan, task: task.environment.max_turns > 1 and _penalises_overthinking(plan)),
        "Swift and the overthinking penalty now read every reply of an episode, and not only its last",
    ),
    Change(
        "discriminator 1",
        _reward(Discriminator),
        "the discriminator's warm-up now counts only steps in which something passed, and holds the policy back "
        "only in varl, and its gate reads at least 32 outputs",
    ),
    Change(
        "discriminator 2",
        _reward(Discriminator),
        "the policy now waits for at most twice the warm-up, and with --discriminator-adds a failure without "
        "features scores 0",
    ),
    Change(
        "discriminator 3",
        lambda plan: _reward(Discriminator)(plan) and getattr(plan.settings, "discriminator_gate", 0) == 1,
        "with --discriminator-gate 1 the discriminator now learns even while it makes no mistake",
    ),
    Change(
        "lasting rewards 1",
        lambda plan: plan.timeline.carried_rewards(),
        "a reward that learns, such as the discriminator, now keeps its state through stages that do not use it",
    ),
    Change(
        "privileged context 1",
        lambda plan: any(map(is_built_in, plan.setup.privileged)),
        "the teacher is now asked to check its work, never gets a rollout as its own sibling, and has a "
        "--teacher-kl of 0.03 if it is told only the answer",
    ),
    Change(
        "privileged context 2",
        lambda plan: "attempts" in map(str.lower, plan.setup.privileged),
        "a success is no longer among the attempts with which the teacher scores it",
    ),
    Change(
        "privileged context 3",
        _tells_the_answer_by_default,
        "where many problems lack a solution, the teacher is now told the answer",
    ),
    Change(
        "kl of own recipes 1",
        _logged_another_kl,
        "--kl was added to each token of each term, and is now averaged as the recipe's own loss is",
    ),
    Change(
        "auto lr 1",
        lambda plan: plan.settings.lr == "auto",
        "--lr auto now has other targets, and decays from the rate that its first steps find",
    ),
    Change(
        "auto lr 2",
        lambda plan: plan.settings.lr == "auto",
        "--lr auto now has a highest rate, which follows from the model's width",
    ),
    Change(
        "bfloat16 rounding 1",
        lambda plan: plan.settings.precision == "bfloat16",
        "in bfloat16 on a CPU, weights are now rounded so that small updates show",
    ),
    Change(
        "multimodal models 1",
        _starts_multimodal,
        "a multimodal model is now loaded and saved whole, with its towers frozen",
    ),
    Change(
        "lora on experts 1", _adapts_a_mixture, "a new LoRA now leaves a mixture's experts and routers alone"
    ),
    Change(
        "endpoint judge 1",
        lambda plan: is_address(plan.settings.judge),
        "a judge at an endpoint is no longer cut off after 1,024 tokens",
    ),
    Change(
        "demonstrations 1",
        _any_source(_rewrites_demonstrations),
        "a demonstration is now written as the chat template writes a finished turn, with its reasoning block closed",
    ),
    Change(
        "demonstrations 2",
        _any_source(_reads_composed_demonstrations),
        "a demonstration now has its row's reasoning and tool calls, as the row gives them",
    ),
    Change(
        "hints 1",
        _any_source(_templates_hints),
        "a hint now begins as the chat template begins a reply's reasoning",
    ),
    Change(
        "hints 2",
        _any_source(_has_stops_in_hints),
        "a --stop string within a hint no longer cuts off the reply",
    ),
    Change(
        "tool calls 1",
        _any_source(_passes_tool_calls),
        "a TRL function now gets a reply's tool calls and reasoning apart from its content",
    ),
    Change(
        "tool calls 2",
        _any_source(lambda _, task: task.prompter.dialogue.once_had_manual),
        "Gemma 4 and gpt-oss now call tools in the formats of their own chat templates",
    ),
)
