"""`offleash chat` tries a model on a prompt, or in a conversation, beside the model that its run began from."""

import os
import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from offleash.engine.distributed.worker_group import WorkerGroup
from offleash.engine.models import ModelSource
from offleash.engine.prompts import Prompter
from offleash.engine.sampling.base import Request, SamplingParams
from offleash.errors import OffleashError
from offleash.loading.engines import run_once, start_engine
from offleash.loading.locating import locate_model
from offleash.plan.defaults import of_machine
from offleash.records.display import Displayed
from offleash.records.problem import Message, Problem
from offleash.records.run import run_of
from offleash.records.seeds import derive_seed
from offleash.replies.reasoning import reply_of
from offleash.reports.progress import TerminalProgress
from offleash.reports.terminal import console, text
from offleash.settings import EvalSettings, layer, read_settings, resolve

_TOKENS, _CLEAR = 256, "/clear"


@dataclass(frozen=True)
class ChatTurn:
    prompt: str
    reply: str
    before: str | None
    """The starting model's reply, if that was asked for."""


@dataclass(frozen=True, repr=False)
class ChatResult(Displayed):
    turns: list[ChatTurn] = field(default_factory=list)

    def summary(self) -> list[tuple[str, object]]:
        return [item for turn in self.turns for item in vars(turn).items()]


def chat(
    model: Any,
    *,
    prompt: str | None = None,
    before: bool = False,
    system_prompt: str | None = None,
    temperature: float = 0.0,
    max_new_tokens: int | None = None,
    seed: int | None = None,
    device: str | None = None,
    quiet: bool = False,
) -> ChatResult:
    """Print a model's reply to the `prompt`, or without one, to each line that is typed.

    A run or a checkpoint is asked as in its training, and with `before` the model that it began from replies too.

    Example:
        result = offleash.chat("runs/sums", prompt="What is 19 + 17?", before=True)
        print(result.turns[0].before, result.turns[0].reply)
    """
    if prompt is not None and not prompt.strip():
        raise OffleashError("--prompt is empty. Give some text, or leave it out to type prompts one by one.")
    options = {"system_prompt": system_prompt, "temperature": temperature, "max_new_tokens": max_new_tokens}
    options |= {"model": model, "seed": seed, "device": device}
    # `eval`'s settings check these values. They insist on problems and a file, which are never opened.
    given = read_settings(EvalSettings, None, options | {"data": os.devnull, "out": os.devnull})
    return run_once(lambda workers: _chat(workers, given, prompt, before, quiet))


class _Speaker:
    """One model, with its own side of the conversation."""

    def __init__(
        self, workers: WorkerGroup, source: ModelSource, settings: EvalSettings, progress: TerminalProgress
    ) -> None:
        settings = resolve(EvalSettings, settings.layer(), of_machine(settings, source))
        self.history: list[Message] = []
        self._source, self._settings, self._prompter = source, settings, Prompter(source, settings)
        self._sampler = start_engine(workers, source, settings, progress).sampler

    def reply_to(self, prompt: str, turn: int) -> tuple[str, bool]:
        """Return the reply, and whether it was cut off."""
        settings, prompter = self._settings, self._prompter
        messages = [*self.history, {"role": "user", "content": prompt}]
        asked = prompter.render(Problem("", messages, origin="The prompt"))
        room = (self._source.context or float("inf")) - len(asked.ids)
        if room < 1:
            raise OffleashError(
                f"That makes {len(asked.ids):,} tokens, and {self._source.name} reads {self._source.context:,}. "
                f"Give a shorter prompt, or {_CLEAR} the conversation."
            )
        limit = int(min(settings.max_new_tokens, room))
        request = Request(asked.ids, derive_seed(settings.seed, turn), stop_ids=prompter.stop_ids)
        sampling = SamplingParams(limit, settings.temperature, stop=prompter.stop_strings)
        with closing(self._sampler.sample([request], sampling)) as completions:
            completion = next(completions)
        reply = prompter.decode(completion.ids)
        if asked.starts_turn:  # Without a chat template there are no turns, so each prompt stands alone.
            self.history = [*messages, {"role": "assistant", "content": reply_of(reply, asked.in_reasoning)}]
        return reply, completion.stop == "length"


def _chat(
    workers: WorkerGroup, given: EvalSettings, prompt: str | None, before: bool, quiet: bool
) -> ChatResult:
    with TerminalProgress(quiet) as progress:
        speakers = _speakers(workers, given, before, progress)
    shown, result = console(quiet=quiet), ChatResult()
    for line in _typed_lines() if prompt is None else [prompt]:
        if prompt is None and line.strip() == _CLEAR:
            for speaker in speakers.values():
                speaker.history = []
            continue
        replies = {}
        try:
            for name, speaker in speakers.items():
                replies[name], is_cut = speaker.reply_to(line, len(result.turns))
                label, cut = text(f"{name}: " * before, "bold"), text(" [cut off]" * is_cut, "dim")
                shown.print(label + text(replies[name]) + cut, soft_wrap=True)
        except OffleashError as error:
            if prompt is not None:
                raise
            console(stderr=True).print(text(error, "red"))
        else:
            result.turns.append(ChatTurn(line, replies["after"], replies.get("before")))
    return result


def _speakers(
    workers: WorkerGroup, given: EvalSettings, before: bool, progress: TerminalProgress
) -> dict[str, _Speaker]:
    sources = {"after": locate_model(given.model, None, None, progress)}
    run = run_of(Path(given.model).expanduser()) if isinstance(given.model, str | os.PathLike) else None
    if before and not run:
        raise OffleashError(
            f"--before needs a run or its checkpoint, and {sources['after'].name} is neither."
        )
    of_run: dict[str, Any] = {"max_new_tokens": _TOKENS}
    if run:
        config = run.config()
        of_run = {**config.prompt_style, "max_new_tokens": max(_TOKENS, config.training.max_new_tokens)}
        if before:
            start, in_4bit = run.starting_model(), config.settings["load_in_4bit"]
            sources = {
                "before": locate_model(start, None, config.model.revision, progress, in_4bit=in_4bit),
                **sources,
            }
    settings = resolve(EvalSettings, given.layer(), layer("the run", of_run))
    return {name: _Speaker(workers, source, settings, progress) for name, source in sources.items()}


def _typed_lines() -> Iterator[str]:
    console(stderr=True).print(
        text(f"Type a prompt. {_CLEAR} forgets the conversation, and Ctrl-D ends it.", "dim")
    )
    while True:
        try:
            line = input("> " * sys.stdin.isatty())
        except (EOFError, KeyboardInterrupt):
            return
        if line.strip():
            yield line
