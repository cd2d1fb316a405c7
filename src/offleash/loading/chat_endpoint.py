"""Telling a chat endpoint from a server that takes token ids, and preparing an evaluation on one."""

import re
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from offleash.connections import api_key_from_env
from offleash.engine.chat_prompts import ChatPrompter
from offleash.engine.models import ModelSource
from offleash.engine.sampling.base import SamplingParams
from offleash.environments.base import PosedProblems
from offleash.errors import OffleashError
from offleash.loading.locating import locate_model
from offleash.records.seeds import derive_seed
from offleash.servers.chat_client import KEY, ChatClient
from offleash.servers.client import SERVER_KEY, listed_models
from offleash.settings import EvalSettings, flag, is_address
from offleash.settings.redaction import redacted_url
from offleash.training.chat_sampling import ChatSampler
from offleash.training.progress import Progress
from offleash.training.rewards.pipeline import RewardPipeline
from offleash.training.task import Task

_TAKE_TOKEN_IDS = {"vllm", "llamacpp"}
_NEED_A_TOKENIZER = (
    "raw_prompts",
    "stop_token",
    "max_prompt_tokens",
    "logit_penalty",
    "template_date",
    "revision",
)


def model_unless_chat(settings: EvalSettings, tokenizer: object, progress: Progress) -> ModelSource | None:
    """Return the model, or None if it is only a name at a chat endpoint."""
    name = settings.model
    if not (settings.server and isinstance(name, str)):
        return locate_model(name, tokenizer, settings.revision, progress, in_4bit=settings.load_in_4bit)
    listed, is_a_folder = _listed(settings), Path(name).expanduser().is_dir()
    takes_ids = any(card.get("owned_by") in _TAKE_TOKEN_IDS for card in listed)
    # The client of vLLM says what is wrong with a server that lists nothing, where a model of ours is meant.
    if takes_ids or (is_a_folder and not listed):
        try:
            return locate_model(name, tokenizer, settings.revision, progress, in_4bit=settings.load_in_4bit)
        except OffleashError:
            if name not in (card.get("id") for card in listed):
                raise
    elif is_a_folder and name not in (card.get("id") for card in listed):
        raise OffleashError(
            f"{name} is a folder on this machine, and the server is a chat endpoint that does not list it. "
            "Give --model the name under which it is served."
        )
    progress.note(f"The server is used as a chat endpoint, which applies its own template for {name}.")
    return None


def _listed(settings: EvalSettings) -> list[dict[str, Any]]:
    """Return the server's model cards. It is sent a key only if it lists nothing without one."""
    url = settings.server[0]
    listed = listed_models(url, "")
    if listed is None:
        raise OffleashError(
            f"The server {redacted_url(url)} does not answer. Check --server, or wait until it has started."
        )
    return listed or listed_models(url, api_key_from_env(_key_variable(settings))) or []


def _key_variable(settings: EvalSettings) -> str:
    """Return the variable with this server's key. A key that may be another server's is never tried."""
    if is_address(settings.judge) or Path(settings.model).expanduser().is_dir():
        return SERVER_KEY
    general, of_vllm = api_key_from_env(KEY), api_key_from_env(SERVER_KEY)
    if general and of_vllm and general != of_vllm:
        raise OffleashError(
            f"Both {KEY} and {SERVER_KEY} are set. Unset the one that is not for this --server."
        )
    return SERVER_KEY if of_vllm else KEY


def chat_task(
    name: str,
    problems: PosedProblems,
    pipeline: RewardPipeline,
    settings: EvalSettings,
    sampling: SamplingParams,
) -> Task:
    for setting in _NEED_A_TOKENIZER:
        if getattr(settings, setting):
            source = "Leave it out" if setting in settings.given() else "Give --no-task-defaults"
            raise OffleashError(
                f"A chat endpoint takes only messages, so {flag(setting)} cannot apply. {source}."
            )
    environment = problems.environment
    if environment.max_turns > 1 or environment.opens or environment.tools:
        raise OffleashError(
            "A chat endpoint is evaluated on single replies, and runs no tool or environment. "
            "For code, give --max-turns 1."
        )
    prompter = ChatPrompter(settings, problems.instruction)
    return Task(name, problems.problems, prompter, pipeline, sampling, settings.samples, 0, environment)


def chat_sampler(settings: EvalSettings, stack: ExitStack) -> ChatSampler:
    if len(settings.server) > 1:
        raise OffleashError("Give --server one chat endpoint.")
    # The setting has lost any /v1 at its end. Some providers have their version elsewhere in the path.
    [url] = settings.server
    url += "" if re.search(r"/v\d", urlsplit(url).path) else "/v1"
    client = ChatClient(
        url, settings.server_timeout, "--server-timeout", settings.server_retries, _key_variable(settings)
    )
    # The seed derives from the name too, since an audit takes two models' samples for independent.
    seed = derive_seed(settings.seed, settings.model)
    return ChatSampler(stack.enter_context(closing(client)), settings.model, seed)
