"""The settings of `offleash train varl` and of `--reward discriminator`."""

from collections.abc import Callable
from typing import Annotated, Any

from offleash.settings import ClipSettings, RecipeSettings
from offleash.settings.base import ModelOrEndpoint, about


class DiscriminatorSettings(RecipeSettings):
    discriminator: str | None = about(
        "A Hugging Face model, or `policy` for a copy of --model. Default: "
        "sentence-transformers/all-MiniLM-L6-v2, and `policy` for a lab task.",
        metavar="MODEL",
    )
    demonstrations: Any = about(
        "A file of human replies for the discriminator. Default: the problems' own.",
        on_change="content",
        takes_rows=True,
        metavar="FILE",
    )
    features: str | Callable[..., Any] | None = about(
        "What the discriminator sees of a reply: text, edit, files, summary or "
        "FILE.py:FUNCTION. Default: by the task."
    )
    summariser: Annotated[Any, ModelOrEndpoint] = about(
        "The model or endpoint that writes --features summary. Default: --judge, or else --model.",
        metavar="MODEL",
    )
    discriminator_adds: bool = about(
        "Add the discriminator's probability to every reward, in place of scaling a correct answer's.", False
    )
    discriminator_warmup: int | None = about(
        "Steps with a passing output that the discriminator learns from before it is used. "
        "Default: a quarter of the steps, and 20 at most.",
        ge=0,
    )
    discriminator_gate: float = about(
        "The discriminator learns only while its accuracy is below this. At 1 it always learns.",
        0.8,
        ge=0,
        le=1,
    )
    discriminator_lr: float = about("The discriminator's learning rate.", 5e-5, ge=0)
    discriminator_steps: int = about(
        "The discriminator's optimiser steps in one step of the run.", 2, ge=1, le=1000
    )
    discriminator_batch: int = about(
        "Texts in each of those steps, half of them demonstrations.", 32, ge=2, le=100_000
    )
    queue_size: int = about(
        "How many of the latest passing outputs the discriminator keeps to learn from.",
        256,
        ge=1,
        le=1_000_000,
    )
    reservoir_size: int = about(
        "How many more it keeps, as an even sample of the whole run.", 2048, ge=1, le=1_000_000
    )


class VarlSettings(DiscriminatorSettings, ClipSettings):
    """VARL trains against the discriminator with a clipped loss."""
