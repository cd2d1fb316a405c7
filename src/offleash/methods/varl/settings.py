"""The settings of `offleash train varl` and of `--reward discriminator`."""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

from offleash.settings import ClipSettings, RecipeSettings
from offleash.settings.base import ModelOrEndpoint, about


class Training(NamedTuple):
    """How the discriminator learns. Without a learning rate, it is a linear probe."""

    lr: float | None
    gate: float
    steps: int
    batch: int
    longest_warmup: int


_PROBING = Training(lr=None, gate=1, steps=1, batch=1024, longest_warmup=5)
_FINE_TUNING = Training(lr=5e-5, gate=0.8, steps=2, batch=32, longest_warmup=20)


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
        "Default: a quarter of the steps, and at most 5, or 20 if it is fine-tuned.",
        ge=0,
    )
    discriminator_lr: float | None = about(
        "Fine-tune the discriminator at this rate, as the paper does. The next three fine-tune it too, at 5e-5. "
        "Default: it stays frozen, under a linear probe.",
        ge=0,
        keep_stored=True,
    )
    discriminator_gate: float | None = about(
        "It is fine-tuned only while its accuracy is below this, or always at 1. Default: 0.8.",
        ge=0,
        le=1,
        keep_stored=True,
    )
    discriminator_steps: int | None = about(
        "Its steps of fine-tuning in one step of the run. Default: 2.", ge=1, le=1000, keep_stored=True
    )
    discriminator_batch: int | None = about(
        "Texts in each of those steps, half of them demonstrations. Default: 32.",
        ge=2,
        le=100_000,
        keep_stored=True,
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


def training_of(settings: DiscriminatorSettings) -> Training:
    given = {
        name: value
        for name in ("lr", "gate", "steps", "batch")
        if (value := getattr(settings, f"discriminator_{name}")) is not None
    }
    return (_FINE_TUNING if given else _PROBING)._replace(**given)
