"""The settings that say what a model is asked, and how."""

import os
from collections.abc import Callable, Iterable
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    model_validator,
)

from offleash.settings.base import (
    ModelOrEndpoint,
    Settings,
    Several,
    about,
)

FUNCTION_TIMEOUT = 1800.0
"""One call may score a whole step's rollouts with a slow judge, so the default limit is generous."""

BUILT_IN_VERIFIERS = "math, label, json, tool-call, exact, verbatim, countdown, code"
TASKS = ("sums", "arithmetic", "word-problems", "terminal", "bugfix", "countdown-code", "countdown")
ALSO_ENVIRONMENTS = ("bugfix", "stories", "countdown-code")
"""With `--data`, `--task` may name these in place of `--env`."""


def _names_a_task(data: Any) -> bool:
    is_task = isinstance(data, str) and (data.lower() in TASKS or data.lower().startswith(("gym:", "lab:")))
    return is_task and not Path(data).exists()


class EnvironmentSettings(Settings):
    heading = "Environments"
    env: Any = about(
        "What answers the model between its turns: code, tools, terminal, bugfix, stories, countdown-code, "
        "FILE.py:CLASS or none. Default: the task's, or else none, which is one turn."
    )
    tool: Annotated[list[str | Callable[..., Any]], Several] = about(
        "calculator, python or FILE.py:FUNCTION, for the model to call. Implies --env tools.", []
    )
    max_turns: int | None = about(
        "Replies in an episode, at most. Default: 2 for code; 8 for tools, terminal and your own; else 1.",
        ge=1,
        le=1000,
    )
    max_observation_tokens: int = about("A longer observation loses its middle.", 512, ge=16)
    env_workers: int | None = about(
        "Episodes that act at once. Default: one a core in the sandbox, and 1 for your own code.",
        ge=1,
        le=1024,
        on_change="allow",
    )
    sandbox_seconds: float = about(
        "The time limit for one command, or for one solution's tests.", 10, gt=0, le=86_400, on_change="allow"
    )
    sandbox_gb: float = about(
        "Memory for each process in the sandbox.", 1, ge=0.1, le=1024, on_change="allow"
    )
    unsafe_no_sandbox: bool = about(
        "Run model-written code as you, with your files and network.", False, on_change="allow"
    )
    judge: Annotated[Any, ModelOrEndpoint] = about(
        "For stories: a model, or the URL of an OpenAI-compatible endpoint.", metavar="MODEL"
    )
    judge_model: str | None = about("The model's name at that endpoint.", metavar="NAME")
    judge_timeout: float = about(
        "Seconds to wait for one reply of an endpoint.", 600, gt=0, le=86_400, on_change="allow"
    )
    judge_retries: int = about(
        "Times to repeat a failed request to it, after pauses that double.",
        3,
        ge=0,
        le=100,
        on_change="allow",
    )


class ProblemSettings(EnvironmentSettings):
    heading = "Problems"
    data: Any = about(
        "A JSONL, JSON, CSV, TSV or Parquet file, a folder of them, or a hub id: ORG/NAME[:SUBSET][@SPLIT]. "
        "Several, or tasks among them, are mixed, by any =WEIGHT.",
        on_change="content",
        takes_rows=True,
        common=True,
    )
    task: str | None = about(
        "Generated problems: sums, arithmetic, word-problems, countdown, terminal, bugfix, countdown-code, "
        "gym:NAME or lab:NAME. bugfix and countdown-code also take your --data, and stories needs it.",
        common=True,
    )
    task_option: dict[str, Any] = about("An option of the task, such as digits=3.", {})
    task_size: int = about("How many problems the task generates.", 2000, ge=1, le=10_000_000)
    prompt_column: str | None = about("The column with the prompt. Default: found by its name.")
    answer_column: str | None = about("The column with the gold answer. Default: found by its name.")
    demonstration_column: str | None = about(
        "The column with a good reply, for the recipes that learn from one. Default: found by its name."
    )
    prompt_template: str | None = about("Build the prompt from columns, such as '{Body} {Question}'.")
    verifier: Any = about(
        f"What decides whether an answer is correct: {BUILT_IN_VERIFIERS}, gym:NAME, FILE.py:FUNCTION or none. "
        "Default: the task's or environment's, or else the one that suits the golds.",
        common=True,
    )
    labels: Annotated[list[Annotated[str, BeforeValidator(str), Field(min_length=1)]], Several] = about(
        "The labels that a reply may give, if the golds lack some. Implies --verifier label.",
        [],
        metavar="LABEL",
    )
    json_schema: Path | dict[str, Any] | None = about(
        "A JSON Schema for the replies of rows that have none. Implies --verifier json.",
        on_change="content",
        metavar="FILE",
    )
    verifier_threshold: float = about(
        "The score from which an answer is correct, where your own verifier or environment gives scores.", 1.0
    )
    true_check: str | Callable[..., Any] | None = about(
        "A second verifier, to catch hacks of the first. It is logged and never trained on.",
        metavar="VERIFIER",
    )

    @model_validator(mode="before")
    @classmethod
    def _task_or_data(cls, values: Any) -> Any:
        """Take a task's name in `--data` for `--task`, and `--task` for `--env` where the user gives the problems."""
        if not isinstance(values, dict):
            return values
        data, task = values.get("data"), str(values.get("task")).lower()
        lone = data[0] if isinstance(data, list | tuple) and len(data) == 1 else data
        if values.get("task") is None and _names_a_task(lone):
            return {**values, "task": lone, "data": None}
        if task in ALSO_ENVIRONMENTS and data is not None:
            return {"env": task, **values, "task": None}
        if task == "stories":
            raise ValueError(
                "stories has no problems of its own. Give --data a file of prompts and human stories."
            )
        return values

    @model_validator(mode="after")
    def _usable_objects(self) -> Self:
        if not (
            self.data is None
            or isinstance(self.data, os.PathLike | Iterable)
            or hasattr(self.data, "__getitem__")
        ):
            raise ValueError(f"--data cannot be {self.data!r}. Give a file, a hub id or rows.")
        if not (self.verifier is None or isinstance(self.verifier, str) or callable(self.verifier)):
            raise ValueError(f"--verifier cannot be {self.verifier!r}. Give a name or a function.")
        if not (self.env is None or isinstance(self.env, str) or callable(self.env)):
            raise ValueError(f"--env cannot be {self.env!r}. Give a name, or a class.")
        if str(self.task).lower() in ("code", "tools") or (self.task == "terminal" and self.data is not None):
            raise ValueError(f"Give --env {self.task} with the problems' --data, in place of --task.")
        return self


class LengthSettings(Settings):
    """The length limit is a group of its own, since prompts, recipes and rewards all need it."""

    heading = "Prompts"
    max_new_tokens: int = about(
        "The length limit of a completion, or of a whole episode.", 256, ge=1, le=1_000_000, common=True
    )


class PromptSettings(LengthSettings):
    heading = "Prompts"
    system_prompt: str | None = about("A system message, in place of any other.", metavar="TEXT")
    instruction: str | None = about(
        "Text after each question that says how to answer, in place of a task's own.", metavar="TEXT"
    )
    template_option: dict[str, Any] = about(
        "A switch of the chat template, such as enable_thinking=false.", {}
    )
    template_date: date | None = about(
        "The date for a chat template that prints one, as 2026-01-31. Default: the day on which the run or file began.",
        keep_stored=True,
    )
    raw_prompts: bool = about("Send prompts as they are, without the chat template.", False)
    stop: Annotated[list[Annotated[str, Field(min_length=1, max_length=200)]], Several] = about(
        "A text that ends a reply, and is no part of it.", [], metavar="TEXT"
    )
    stop_token: Annotated[list[str], Several] = about(
        "The text of one token that ends a reply, as the model's own end token does.", [], metavar="TEXT"
    )
    max_prompt_tokens: int | None = about("Skip problems whose prompt is longer.", ge=1)
