"""Which of a model's weights are trained, and how their activations are kept."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from transformers.modeling_layers import GradientCheckpointingLayer

from offleash.engine import families
from offleash.engine.models import ModelSource
from offleash.errors import OffleashError
from offleash.records.seeds import derive_seed
from offleash.settings import OptimiserSettings


def check_lora_targets(source: ModelSource, names: Sequence[str]) -> None:
    """Refuse a name that ends the path of no linear layer in the model's body. peft would pass over it."""
    if not names:
        return
    if source.adapter:
        raise OffleashError(
            f"{source.name} is an adapter, and keeps its layers. Leave out --lora-target-modules."
        )
    paths = families.adaptable_layers(families.skeleton(source.config))
    for name in names:
        if not _named(paths, [name]):
            known = ", ".join(dict.fromkeys(path.rpartition(".")[2] for path in paths))
            raise OffleashError(
                f"--lora-target-modules cannot be {name!r} for {source.name}. Choose from {known}."
            )


def _named(paths: Iterable[str], names: Sequence[str]) -> list[str]:
    """Return the paths that end in one of the names, or all of them if there are no names."""
    return [path for path in paths if not names or any(f".{path}".endswith(f".{name}") for name in names)]


def make_trainable(model: Any, source: ModelSource, settings: OptimiserSettings, seed: int) -> Any:
    """Make the text weights or a new LoRA adapter trainable. An existing adapter trains on, and is never merged."""
    if source.adapter:
        model.set_requires_grad(model.active_adapters, True)
        return model
    if not settings.lora_rank:
        of_text = families.text_weights(model)
        for weight in model.parameters():
            weight.requires_grad_(weight in of_text)
        return model
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha or 2 * settings.lora_rank,  # type: ignore[arg-type]  # Any number works.
        target_modules=_named(families.adaptable_layers(model), settings.lora_target_modules),
        task_type="CAUSAL_LM",
    )
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects it for GPT-2's layers by itself.
        torch.default_generator.manual_seed(derive_seed(seed, "lora"))
        return get_peft_model(model, config, revision=source.revision)


def checkpoint_activations(model: Any) -> None:
    try:
        model.activation_checkpointing_enable({"use_reentrant": False, "preserve_rng_state": False})
    except ValueError as error:
        raise OffleashError(f"{error} Leave out --activation-checkpointing.") from None
    for module in model.modules():
        if isinstance(module, GradientCheckpointingLayer):
            # A layer checkpoints only in training mode. Its children, and so dropout, stay in eval mode.
            module.training = True
            for name in ("dropout", "hidden_dropout"):
                if isinstance(getattr(module, name, None), float):
                    setattr(module, name, 0.0)
