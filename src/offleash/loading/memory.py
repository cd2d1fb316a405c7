"""Estimating the memory that a command's settings will take."""

import math
from contextlib import suppress
from functools import partial

import torch

from offleash.engine.devices import GB, default_cache_bytes
from offleash.engine.kernels import matmul
from offleash.engine.memory import Memory, Shape, Training, estimate, tokens_in_a_pass, with_headroom
from offleash.engine.models import ModelSource, loaded_dtype
from offleash.loading.assistants import assistant_bytes
from offleash.loading.engines import batch_tokens
from offleash.processes import process_count
from offleash.settings import EvalSettings, TrainSettings
from offleash.training.plan import Plan
from offleash.training.task import Task


def training_memory(
    plan: Plan, source: ModelSource, device: torch.device, *, least_cache: bool = False
) -> Memory | None:
    """With `least_cache`, the KV cache holds only two of the longest rollouts."""
    settings, longest = plan.settings, plan.task.longest
    if (shape := _shape_of(source)) is None:
        return None
    # A recipe may train on a teacher's groups too, or on all those that a refill found.
    sizes, reply = (2 * settings.prompts_per_step, settings.group_size), min(longest, settings.max_new_tokens)
    training = Training(
        lora_rank=getattr(source.adapter, "r", settings.lora_rank),
        shards=process_count() if settings.sharded else 1,
        has_reference=plan.timeline.needs_reference,
        has_average=any(each.stage.average_rate is not None for each in plan.timeline.stages),
        optimiser_numbers=2 * (settings.optim == "adamw") + settings.average_weights,
        teacher_config=plan.setup.teacher.config if plan.setup.teacher else None,
        other_bytes=plan.setup.other_bytes + assistant_bytes(settings.judge),
        tokens=tokens_in_a_pass(shape, batch_tokens(settings, device), *sizes, longest - reply, reply),
        checkpoints_activations=bool(settings.activation_checkpointing),
        compares_gradients=plan.setup.compares_gradients,
    )
    sampled_at_once = max([math.prod(sizes) // 2 * longest, *map(_tokens, plan.eval_sets)])
    if least_cache and not settings.cache_gb:
        sampled_at_once = 2 * max(each.longest for each in (plan.task, *plan.eval_sets))
    return _memory(settings, source, shape, device, training, sampled_at_once)


def evaluation_memory(
    settings: EvalSettings, task: Task, source: ModelSource, device: torch.device
) -> Memory | None:
    shape = None if settings.uses_servers else _shape_of(source)
    return None if shape is None else _memory(settings, source, shape, device, None, _tokens(task))


def _tokens(task: Task) -> int:
    return len(task.problems) * task.samples * task.longest


def _shape_of(source: ModelSource) -> Shape | None:
    """Return the model's shape, or None if its config does not give the layers' sizes in the usual way."""
    with suppress(AttributeError, TypeError):
        return Shape.of(source.config)
    return None


def _memory(
    settings: TrainSettings | EvalSettings,
    source: ModelSource,
    shape: Shape,
    device: torch.device,
    training: Training | None,
    sampled_at_once: int,
) -> Memory:
    dtype = getattr(torch, str(settings.precision))
    is_prepacked = matmul.prepacks_weights(device) and not source.in_4bit
    has_a_copy = settings.vllm or is_prepacked or bool(training and training.shards > 1)
    copy = has_a_copy * shape.parameters * dtype.itemsize
    estimated = partial(estimate, shape, dtype, training, in_4bit=source.in_4bit)
    taken = estimated(0).resident * GB + copy
    room = settings.cache_gb * GB if settings.cache_gb else default_cache_bytes(device, taken)
    cache = min(room, sampled_at_once * shape.cached_by_a_token * dtype.itemsize)
    memory = estimated(0 if settings.server else cache + copy)
    is_loaded_whole = not (source.in_4bit or (training and training.shards > 1))
    loading = is_loaded_whole * shape.parameters * loaded_dtype(source, dtype).itemsize
    return with_headroom(memory, shape, loading) if device.type == "cuda" else memory
