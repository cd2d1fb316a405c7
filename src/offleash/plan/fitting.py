"""Choosing a run's micro-batch and checkpointing so that it fits its GPU, or saying what would."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from offleash.engine.devices import GB, device_name, free_bytes
from offleash.engine.memory import Memory
from offleash.errors import OffleashError
from offleash.loading.memory import training_memory
from offleash.methods.registry import AllSettings
from offleash.settings import GIVEN, as_flags, layer, resolve
from offleash.training.plan import Plan

_LORA_RANK = 16
_FASTEST_FIRST = (
    *((tokens, False) for tokens in (8192, 4096, 2048)),
    *((tokens, True) for tokens in (8192, 4096, 2048, 1024, 512)),
)
"""Micro-batches, and whether to recompute activations, which costs a third more than a smaller one does."""


def fitted(plan: Plan, device: torch.device) -> Plan:
    """Whoever gives `--batch-tokens` is trusted over the estimate, unless not even the weights and optimiser fit."""
    if (free := free_bytes(device)) is None or _least(plan, device) is None:
        return plan
    if found := _first_that_fits(plan, device, free):
        return found
    smallest = list(_choices(plan))[-1]
    least = _least(smallest, device)
    assert least
    if plan.settings.batch_tokens and least.resident * GB < free:
        return smallest
    fitting = (each for each in _savings(plan) if _first_that_fits(_with(plan, each), device, free))
    remedy = (
        f"It would fit with {as_flags(flags)}" if (flags := next(fitting, None)) else "Take a smaller model"
    )
    raise OffleashError(
        f"This run needs up to {least.peak:,.1f} GB, and {device_name(device)} has {free / GB:,.1f} free. "
        f"{remedy}, or spread it over several GPUs with --sharded."
    )


def _least(plan: Plan, device: torch.device) -> Memory | None:
    return training_memory(plan, plan.setup.model, device, least_cache=True)


def _first_that_fits(plan: Plan, device: torch.device, free: float) -> Plan | None:
    return next(
        (each for each in _choices(plan) if (need := _least(each, device)) and need.peak * GB <= free), None
    )


def _choices(plan: Plan) -> Iterator[Plan]:
    for tokens, recomputes in _FASTEST_FIRST:
        chosen = layer("the GPU's memory", {"batch_tokens": tokens, "activation_checkpointing": recomputes})
        yield replace(plan, settings=resolve(AllSettings, plan.settings.layer(), chosen))


def _savings(plan: Plan) -> Iterator[dict[str, Any]]:
    """Yield flags that save memory, those that change the run least first."""
    settings, source = plan.settings, plan.setup.model
    flags: dict[str, Any] = {}
    if settings.cache_gb:
        yield (flags := {"cache_gb": 1})
    if not (settings.lora_rank or source.adapter):
        yield (flags := flags | {"lora_rank": _LORA_RANK})
    if not (source.in_4bit or settings.uses_servers or settings.sharded):
        yield (flags := flags | {"load_in_4bit": True})
    limit = settings.max_new_tokens
    while (limit := limit // 2) >= 256:
        yield flags | {"max_new_tokens": limit}


def _with(plan: Plan, flags: dict[str, Any]) -> Plan:
    """Return the plan as far as those flags would change its memory."""
    settings = resolve(AllSettings, layer(GIVEN, flags), plan.settings.layer())
    task = replace(
        plan.task, longest=plan.task.longest - plan.settings.max_new_tokens + settings.max_new_tokens
    )
    source = replace(plan.setup.model, in_4bit=plan.setup.model.in_4bit or settings.load_in_4bit)
    return replace(plan, settings=settings, task=task, setup=replace(plan.setup, model=source))
