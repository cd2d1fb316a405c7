"""Finding a model and putting it to work on every process, on the fast path if it can be."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, TypeVar, cast

import torch

from offleash.engine.devices import (
    GB,
    choose_device,
    default_precision,
    is_out_of_memory,
    predictable_kernels,
)
from offleash.engine.distributed.placement import Placement, Replicas
from offleash.engine.distributed.sampler import DistributedSampler
from offleash.engine.distributed.sharding import Shards
from offleash.engine.distributed.worker_group import WorkerGroup, in_worker_group
from offleash.engine.learner import Learner
from offleash.engine.malloc import keeping_freed_memory
from offleash.engine.models import ModelSource, fingerprint, load_model
from offleash.engine.policy import FastPolicy
from offleash.engine.sampling.base import Sampler
from offleash.engine.sampling.selfcheck import choose_sampler, ordinary_sampler
from offleash.engine.selfcheck import compile_update, make_policy
from offleash.engine.trainable import checkpoint_activations, make_trainable
from offleash.errors import OffleashError
from offleash.loading.locating import locate_model
from offleash.reports.progress import TerminalProgress
from offleash.settings import (
    EvalSettings,
    ModelSettings,
    OptimiserSettings,
    ScaleSettings,
    ServerSettings,
    TrainSettings,
)
from offleash.training.progress import Progress

_Result = TypeVar("_Result")

# The other settings may hold functions and data, which only the first process needs.
_OF_THE_ENGINE = {
    "temperature",
    *(
        name
        for group in (ModelSettings, OptimiserSettings, ScaleSettings, ServerSettings)
        for name in group.model_fields
    ),
}


@dataclass(frozen=True)
class Engine:
    learner: Learner
    sampler: Sampler
    """Samples with the learner's own weights."""
    weights: str
    """The fingerprint of the starting weights."""
    plain_path_reason: str | None
    """Why the model takes the plain path, if it does."""
    notes: Sequence[str] = ()
    """Why the sampler or the update is slower than it could be."""


def precision_for(settings: TrainSettings | EvalSettings, source: ModelSource) -> str:
    on_fast_path = not (settings.uses_servers or getattr(settings, "sharded", False))
    return default_precision(choose_device(settings.device), source.config, on_fast_path=on_fast_path)


def batch_tokens(settings: TrainSettings, device: torch.device) -> int:
    # Each pass adds to every weight's gradient, which is slow beside products in bfloat16.
    on_a_cpu = 1280 if settings.precision == "bfloat16" else 512
    return settings.batch_tokens or (on_a_cpu if device.type == "cpu" else 8192)


def start_engine(
    workers: WorkerGroup,
    source: ModelSource,
    settings: TrainSettings | EvalSettings,
    progress: Progress,
    *,
    frozen: bool = False,
) -> Engine:
    progress.working(
        "loading the model" + " and compiling it" * bool(settings.torch_compile and not frozen), 0, 0
    )
    values = {name: value for name, value in settings if name in _OF_THE_ENGINE}
    values |= {
        "model": source.loaded or source.name,
        "revision": source.revision,
        "load_in_4bit": source.in_4bit,
    }
    sent = type(settings).model_construct(**values)
    others = [(None, source.tokenizer, sent, frozen)] * (workers.count - 1)
    engine = workers.first(workers, _start, [(source, None, settings, frozen), *others])
    for rank, weights in enumerate(workers.all(engine, attrgetter("weights"))):
        if weights != engine.weights:
            raise OffleashError(
                f"Process {rank} found other weights under {source.name}. Give every machine the same files."
            )
    if engine.plain_path_reason:
        progress.note(
            f"This model takes the plain path, which is exact but slower, because {engine.plain_path_reason}."
        )
    for note in engine.notes:
        progress.note(note)
    return engine


def _start(
    workers: WorkerGroup,
    source: ModelSource | None,
    tokenizer: Any,
    settings: TrainSettings | EvalSettings,
    frozen: bool,
) -> Engine:
    source = source or locate_model(
        settings.model,
        tokenizer,
        settings.revision,
        TerminalProgress(quiet=True),
        in_4bit=settings.load_in_4bit,
    )
    device, precision = choose_device(settings.device), getattr(torch, str(settings.precision))
    sharded = isinstance(settings, TrainSettings) and settings.sharded and workers.count > 1
    model = load_model(source, torch.device("cpu") if sharded else device, precision)
    weights = fingerprint(model)
    if isinstance(settings, TrainSettings) and not frozen:
        model = make_trainable(model, source, settings, settings.seed)
        policy, plain_path_reason = make_policy(model, precision)
        if settings.activation_checkpointing:
            checkpoint_activations(policy.language_model)
    else:
        policy, plain_path_reason = make_policy(model.requires_grad_(False), precision)
    placement = (
        Shards(policy, workers, precision, device) if sharded else Replicas(policy, workers, precision)
    )
    learner = (
        _trainer(placement, settings, device) if isinstance(settings, TrainSettings) else Learner(placement)
    )
    cache_bytes = settings.cache_gb and settings.cache_gb * GB
    can_compile = isinstance(policy, FastPolicy) and policy.fuses and not source.in_4bit
    compiles = bool(settings.torch_compile) and not frozen and can_compile
    if frozen or settings.uses_servers:  # No trial is needed for a sampler that is seldom or never used.
        sampler_of, note = ordinary_sampler(policy, source.end_ids, cache_bytes), None
    else:
        sampler_of, note = choose_sampler(
            placement.whole_policy(), source.end_ids, cache_bytes, compiles=compiles
        )
    notes = [note] if note else []
    # On a CPU the update's time is in products and attention, and compiling it gains nothing.
    if (
        compiles
        and learner.trained
        and device.type == "cuda"
        and not sharded
        and (obstacle := compile_update(cast(FastPolicy, policy)))
    ):
        notes.append(f"The update is not compiled, because {obstacle}.")
    sampler = DistributedSampler(learner.placement, sampler_of) if workers.count > 1 else sampler_of(policy)
    engine = Engine(learner, sampler, weights, plain_path_reason, notes)
    workers.register(engine)
    return engine


def _trainer(placement: Placement, settings: TrainSettings, device: torch.device) -> Learner:
    samples_exactly = placement.precision == torch.float32 and not settings.uses_servers
    return Learner(
        placement,
        temperature=settings.temperature,
        batch_tokens=batch_tokens(settings, device),
        max_grad_norm=settings.max_grad_norm,
        optim=settings.optim,
        weight_decay=settings.weight_decay,
        beta2=settings.adam_beta2,
        importance_cap=None if samples_exactly else settings.importance_cap,
        sketches_steps=settings.sketch,
        averages_weights=settings.average_weights,
    )


def run_once(program: Callable[[WorkerGroup], _Result]) -> _Result:
    """Run a program on the first of torchrun's processes, or on this one if there are no others."""
    try:
        with keeping_freed_memory(), predictable_kernels():
            return in_worker_group(program)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        usual = "The device ran out of memory. Train with --lora-rank or, on several GPUs, --sharded."
        advice = getattr(error, "__notes__", [usual])[0]
        raise OffleashError(f"{advice} --dry-run estimates what each setting needs.") from error
    except FloatingPointError as error:
        raise OffleashError(
            f"Sampling stopped, as {error}. If training led to this, lower --lr. In float16, try --precision float32."
        ) from error
