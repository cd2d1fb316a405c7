"""Estimating the memory that a command's settings will take."""

import math
from contextlib import suppress

import torch

from offleash.engine.devices import GB, default_cache_bytes
from offleash.engine.kernels import matmul
from offleash.engine.memory import Memory, Shape, Training, estimate, tokens_in_a_pass
from offleash.engine.models import ModelSource
from offleash.loading.assistants import assistant_bytes
from offleash.loading.engines import batch_tokens
from offleash.processes import process_count
from offleash.settings import EvalSettings, TrainSettings
from offleash.training.plan import Plan
from offleash.training.task import Task


def training_memory(plan: Plan, source: ModelSource, device: torch.device) -> Memory | None:
    settings, longest = plan.settings, plan.task.longest
    if (shape := _shape_of(source)) is None:
        return None
    sizes, reply = (settings.prompts_per_step, settings.group_size), min(longest, settings.max_new_tokens)
    training = Training(
        lora_rank=getattr(source.adapter, "r", settings.lora_rank),
        shards=process_count() if settings.sharded else 1,
        has_reference=plan.timeline.needs_reference,
        has_average=any(each.stage.average_rate is not None for each in plan.timeline.stages),
        optimiser_numbers=2 * (settings.optim == "adamw") + settings.average_weights,
        teacher_config=plan.setup.teacher.config if plan.setup.teacher else None,
        other_bytes=plan.setup.other_bytes + assistant_bytes(settings.judge),
        tokens=tokens_in_a_pass(shape, batch_tokens(settings, device), *sizes, longest - reply, reply),
        checkpoints_activations=settings.activation_checkpointing,
    )
    sampled_at_once = max([math.prod(sizes) * longest, *map(_tokens, plan.eval_sets)])
    return _memory(settings, shape, device, training, sampled_at_once)


def evaluation_memory(
    settings: EvalSettings, task: Task, source: ModelSource, device: torch.device
) -> Memory | None:
    shape = None if settings.uses_servers else _shape_of(source)
    return None if shape is None else _memory(settings, shape, device, None, _tokens(task))


def _tokens(task: Task) -> int:
    return len(task.problems) * task.samples * task.longest


def _shape_of(source: ModelSource) -> Shape | None:
    """Return the model's shape, or None if its config does not give the layers' sizes in the usual way."""
    with suppress(AttributeError, TypeError):
        return Shape.of(source.config)
    return None


def _memory(
    settings: TrainSettings | EvalSettings,
    shape: Shape,
    device: torch.device,
    training: Training | None,
    sampled_at_once: int,
) -> Memory:
    dtype = getattr(torch, str(settings.precision))
    has_a_copy = settings.vllm or matmul.prepacks_weights(device) or bool(training and training.shards > 1)
    copy = has_a_copy * shape.parameters * dtype.itemsize
    taken = estimate(shape, dtype, training, 0).resident * GB + copy
    room = settings.cache_gb * GB if settings.cache_gb else default_cache_bytes(device, taken)
    cache = min(room, sampled_at_once * shape.cached_by_a_token * dtype.itemsize)
    return estimate(shape, dtype, training, 0 if settings.server else cache + copy)
