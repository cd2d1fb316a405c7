"""Estimating a run's device memory from the model's configuration."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from offleash.engine import families
from offleash.engine.devices import GB
from offleash.engine.kernels.head import LOGITS_IN_A_GPU_SLICE, LOGITS_KEPT
from offleash.engine.quantised import BYTES_OF_A_WEIGHT
from offleash.engine.swapping import LLAMA_FAMILY

# This is traced: linear attention in plain torch keeps many float32 copies of its values.
_KEPT_BY_LINEAR_ATTENTION = 40
_LOGITS_ON_A_GPU = 4 * LOGITS_KEPT + 10 * LOGITS_IN_A_GPU_SLICE
_ALLOCATOR = 1.15


@dataclass(frozen=True)
class Shape:
    parameters: int
    text_parameters: int
    """Without any vision or audio tower, which is not trained."""
    outside_layers: int
    """The parameters of the embedding and the output layer."""
    in_linear_layers: int
    """The parameters that 4 bits would hold."""
    linear_sides: int
    """The summed input and output widths of the layers that LoRA adapts: its parameters per unit of rank."""
    kept_by_layers: tuple[int, ...]
    """The activations that each layer saves per token for the backward pass."""
    kept_in_float32: int
    """How many of those stay in float32 in any precision, as the inputs of our own layer's norms do."""
    width: int
    cached_by_a_token: int
    """The values that one token adds to the KV cache."""
    shares_prompts: bool
    """The update computes a group's prompt once, and packs rollouts into micro-batches."""

    @classmethod
    def of(cls, config: Any) -> "Shape":
        model, text = families.skeleton(config), config.get_text_config()
        ends = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
        linear = families.adaptable_layers(model).values()
        has_head_norms = any(name.endswith("q_norm") for name, _ in model.get_decoder().named_modules())
        kinds = getattr(text, "layer_types", None) or ["full_attention"] * text.num_hidden_layers
        layers = [
            _Layer(text.per_layer_config[index], kind, has_head_norms) for index, kind in enumerate(kinds)
        ]
        return cls(
            parameters=model.num_parameters(),
            text_parameters=sum(weight.numel() for weight in families.text_weights(model)),
            outside_layers=sum(weight.numel() for weight in ends),
            in_linear_layers=sum(layer.weight.numel() for layer in linear),
            linear_sides=sum(sum(layer.weight.shape) for layer in linear),
            kept_by_layers=tuple(layer.kept for layer in layers),
            kept_in_float32=layers[0].normed if text.model_type in map(str.lower, LLAMA_FAMILY) else 0,
            width=text.hidden_size,
            cached_by_a_token=sum(2 * layer.keys for layer in layers),
            shares_prompts=not families.unpackable_layers(text),
        )


class _Layer:
    """Counts of the values that a token has in one decoder layer."""

    def __init__(self, config: Any, kind: str, has_head_norms: bool) -> None:
        width, heads = config.hidden_size, getattr(config, "num_attention_heads", 1)
        head_width = getattr(config, "head_dim", None) or width // heads
        self.normed = 2 * width
        if kind == "linear_attention":
            self.keys = 0
            mixing = _KEPT_BY_LINEAR_ATTENTION * config.linear_num_value_heads * config.linear_value_head_dim
        else:
            queries = heads * head_width
            self.keys = (getattr(config, "num_key_value_heads", None) or heads) * head_width
            mixing = 3 * queries + 2 * self.keys + has_head_norms * (queries + self.keys)
            self.normed += has_head_norms * (queries + self.keys)
        inner = getattr(config, "intermediate_size", None) or 4 * width
        if experts := families.active_experts(config):
            inner = getattr(config, "moe_intermediate_size", None) or inner
            self.kept = 4 * width + mixing + experts * (4 * inner + 2 * width)
        else:
            self.kept = 4 * width + mixing + 2 * inner


@dataclass(frozen=True)
class Memory:
    """An estimate for one rank, in GB."""

    weights: float
    optimiser: float
    """AdamW's state and, in bfloat16, the float32 master weights."""
    reference: float
    """The KL penalty's reference policy, and any teacher, judge or discriminator."""
    update: float
    """Gradients and activations, which are freed before sampling."""
    sampling: float
    """The KV cache and any copy of the weights for the sampler, which are freed before the update."""
    peak: float

    @property
    def resident(self) -> float:
        return self.weights + self.optimiser + self.reference


@dataclass(frozen=True)
class Training:
    lora_rank: int = 0
    shards: int = 1
    has_reference: bool = False
    has_average: bool = False
    """The run keeps a moving average of the trained weights."""
    optimiser_numbers: int = 2
    """For each trained weight. AdamW keeps two."""
    tokens: int = 0
    """In the largest micro-batch."""
    checkpoints_activations: bool = False
    compares_gradients: bool = False
    """It holds two gradients at once, for their cosine."""
    teacher_config: Any = None
    other_bytes: float = 0
    """Any other model on the device, such as a judge or a discriminator."""


def estimate(
    shape: Shape,
    precision: torch.dtype,
    training: Training | None,
    sampling_bytes: float,
    *,
    in_4bit: bool = False,
) -> Memory:
    """Count the tensors that grow with the model or the batch. `with_headroom` adds all else."""
    size = precision.itemsize
    saved = in_4bit * (size - BYTES_OF_A_WEIGHT) * shape.in_linear_layers
    weights, optimiser, reference, update = size * shape.parameters - saved, 0.0, 0.0, 0.0
    if training:
        trained = training.lora_rank * shape.linear_sides or shape.text_parameters
        frozen = shape.parameters - (0 if training.lora_rank else trained)
        # FSDP keeps only the float32 weights, and casts a layer's weights as it gathers them.
        working = 4 if training.shards > 1 else size
        weights = (size * frozen - saved + working * trained) / training.shards
        optimiser = (4 * training.optimiser_numbers + 4 * (working != 4)) * trained / training.shards
        reference = training.other_bytes + training.has_reference * size * trained / training.shards
        reference += training.has_average * (4 + size * (working != 4)) * trained / training.shards
        reference += (
            size * Shape.of(training.teacher_config).parameters / training.shards
            if training.teacher_config
            else 0
        )
        update = 4 * (1 + training.compares_gradients) * trained / training.shards
        update += training.tokens * _kept_by_a_token(shape, training, size)
        if training.shards > 1:
            # The embedding, the output layer and two layers are unsharded at once, as are their gradients.
            update += _gathered(shape) * (size if training.lora_rank else 2 * size + 4)
    peak = weights + optimiser + reference + max(update, sampling_bytes)
    return Memory(*(each / GB for each in (weights, optimiser, reference, update, sampling_bytes, peak)))


def with_headroom(memory: Memory, shape: Shape, loading_bytes: float) -> Memory:
    """Make the peak on a GPU an upper bound, with the logits, the largest passing copies and the allocator's gaps."""
    passing = _LOGITS_ON_A_GPU + 2 * shape.outside_layers  # The last is the embedding's gradient, or a copy.
    return replace(memory, peak=_ALLOCATOR * (max(memory.peak, loading_bytes / GB) + passing / GB))


def _kept_by_a_token(shape: Shape, training: Training, size: int) -> int:
    """Count the bytes of a token's activations. The layer that the backward pass is in counts twice."""
    layers = [size * each + (4 - size) * shape.kept_in_float32 for each in shape.kept_by_layers]
    if training.checkpoints_activations:
        return len(layers) * shape.width * (4 if shape.kept_in_float32 else size) + 2 * max(layers)
    return sum(layers) + max(layers)


def _gathered(shape: Shape) -> float:
    return shape.outside_layers + 2 * (shape.text_parameters - shape.outside_layers) / len(
        shape.kept_by_layers
    )


def tokens_in_a_pass(shape: Shape, budget: int, prompts: int, group: int, prompt: int, reply: int) -> int:
    """Return the most tokens whose activations the update holds at once, as `micro_batches` packs them."""
    if not shape.shares_prompts:
        return prompt + reply
    # Shorter replies fill a micro-batch more tightly.
    return min(prompts * (prompt + group * reply), prompt + max(budget, reply))
