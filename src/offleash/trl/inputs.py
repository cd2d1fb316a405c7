"""Reading a model, rows and reward functions as TRL reads them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from peft import LoraConfig, get_peft_model

from offleash.data.problems import problem_id
from offleash.engine import families
from offleash.engine.models import find_model
from offleash.errors import OffleashError
from offleash.records.messages import as_prompt
from offleash.records.problem import Problem
from offleash.trl.config import Batches, GRPOConfig
from offleash.user_code.calling import call_with

Row = dict[str, Any]
_HOW_IT_COMPUTES = ("attn_implementation", "device_map", "use_kernels")


def load(model: Any, tokenizer: Any, peft_config: Any, args: GRPOConfig) -> tuple[Any, Any]:
    given = (args.model_init_kwargs or {}).items()
    options = {name: value for name, value in given if value is not None and name not in _HOW_IT_COMPUTES}
    source = find_model(model, getattr(tokenizer, "tokenizer", tokenizer), options.get("revision"))
    if not source.loaded:
        if source.adapter:
            raise OffleashError(f"{model} is an adapter. Load it with peft, and pass that as the model.")
        options.setdefault("dtype", options.pop("torch_dtype", torch.float32))
        model = families.model_class(source.config).from_pretrained(source.name, **options)
    if peft_config:
        if source.adapter or not isinstance(peft_config, LoraConfig):
            raise OffleashError("Give a LoraConfig as peft_config, and only for a model without an adapter.")
        model = get_peft_model(model, peft_config)
    elif not source.adapter and not all(each.requires_grad for each in families.text_weights(model)):
        raise OffleashError("Offleash would train the frozen weights too. Unfreeze them, or use a LoRA.")
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Dropout) and module.p and not args.disable_dropout:
            cause = "lora_dropout" if "lora_dropout" in name else f"the dropout of {name}"
            raise OffleashError(f"Offleash lacks {cause}. Set it to 0, or give disable_dropout=True.")
    text, coefficient = source.config.get_text_config(), args.router_aux_loss_coef
    if getattr(text, "router_aux_loss_coef", 0) if coefficient is None else coefficient:
        raise OffleashError("Offleash lacks the router's auxiliary loss. Give router_aux_loss_coef=0.")
    return model, source.tokenizer


def problems_of(dataset: Any, name: str) -> list[Problem]:
    """Return one for each row. Its `columns` nest the row, so that Offleash gives no other column a meaning."""
    if not hasattr(dataset, "__len__"):
        raise OffleashError(f"Give {name} a Dataset or a list. For a stream, give list(stream.take(N)).")
    problems = []
    for number, row in enumerate(dataset, 1):
        origin = f"{name}, row {number}"
        if not (isinstance(row, Mapping) and (prompt := as_prompt(row.get("prompt"), origin))):
            raise OffleashError(f"{origin} has no `prompt`. Give each row one.")
        if row.get("image") or row.get("images"):
            raise OffleashError(f"{origin} has images, and Offleash trains on text. Remove them.")
        own = row["prompt"] if isinstance(row["prompt"], str) else prompt  # Text may read as messages.
        if isinstance(own, list) and own[-1]["role"] == "assistant":
            raise OffleashError(f"{origin} ends with a reply. Give the prompts as text to prefill one.")
        columns = {"prompt": own, "row": dict(row)}
        problems.append(Problem(problem_id(prompt), own, columns=columns, origin=origin))
    return problems


def in_order(problems: Sequence[Problem], args: GRPOConfig) -> Iterator[list[Problem]]:
    """Yield TRL's generation batches for this seed. Each epoch drops the rows that fill no batch."""
    batches, count = Batches.of(args, len(problems)), len(problems)
    generator = torch.Generator().manual_seed(args.seed)
    while True:
        rows = torch.randperm(count, generator=generator) if args.shuffle_dataset else torch.arange(count)
        for batch in rows.split(batches.prompts)[: batches.per_epoch]:
            yield [problems[row] for row in batch.tolist()]


def call_reward(function: Callable[..., Any], rows: Sequence[Row], **arguments: Any) -> Any:
    names = dict.fromkeys(name for row in rows for name in row if name != "completion")
    columns = {name: [row.get(name) for row in rows] for name in names}
    columns["prompts"] = columns.pop("prompt")
    return call_with(function, columns | arguments)


def completion_of(ids: list[int], prompt: Any, tokenizer: Any, args: GRPOConfig) -> Any:
    text = tokenizer.decode(ids, skip_special_tokens=True)
    if isinstance(prompt, str):
        return text
    if getattr(tokenizer, "response_template", None):
        options = {"add_generation_prompt": True, "tokenize": False, **(args.chat_template_kwargs or {})}
        with suppress(ValueError, TypeError):
            message = dict(
                tokenizer.parse_response(ids, prefix=tokenizer.apply_chat_template(prompt, **options))
            )
            return [message | {"content": (message.get("content") or "").removesuffix(tokenizer.eos_token)}]
    return [{"role": "assistant", "content": text}]
