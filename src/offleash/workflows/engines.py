"""Finding a model and putting it to work, on the fast path if it can be."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from offleash.engine.draws import Sampler
from offleash.engine.models import ModelSource, find_model
from offleash.engine.plain_sampler import PlainSampler
from offleash.engine.policy import FastPolicy, Policy
from offleash.engine.sampler import FastSampler
from offleash.engine.selfcheck import make_policy
from offleash.errors import OffleashError
from offleash.lab.models import lab_source
from offleash.settings import ModelSettings
from offleash.tasks.worlds import world_named
from offleash.training.progress import Progress


def locate_model(model: Any, tokenizer: Any, revision: str | None, progress: Progress) -> ModelSource:
    if world := world_named(model):
        return lab_source(world, progress.note, progress.working)
    return find_model(model, tokenizer, revision)


def start_engine(
    model: Any, stop_ids: Collection[int], settings: ModelSettings, progress: Progress
) -> tuple[Policy, Sampler]:
    policy, obstacle = make_policy(model)
    if isinstance(policy, FastPolicy):
        gigabytes = settings.cache_gb or (1 if policy.device.type == "cpu" else 8)
        return policy, FastSampler(policy, stop_ids, gigabytes * 2**30)
    progress.note(f"This model takes the plain path, which is exact but slower, because {obstacle}.")
    return policy, PlainSampler(policy, stop_ids)


@contextmanager
def explaining_engine_errors() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise OffleashError(
            "The device ran out of memory. Lower --cache-gb or --batch-tokens, "
            "or train with --activation-checkpointing or --lora-rank."
        ) from error
    except FloatingPointError as error:
        raise OffleashError(f"Sampling stopped, as {error}. If training led to this, lower --lr.") from error
