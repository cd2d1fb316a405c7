"""How model families differ: in their class, their experts and how their weights are stored."""

import copy
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.pytorch_utils import Conv1D
from transformers.utils.quantization_config import FineGrainedFP8Config, Mxfp4Config

from offleash.errors import OffleashError

_PARTS_OF_A_MIXTURE = {"experts", "router", "gate", "shared_expert_gate"}
# Ministral 3 and gpt-oss are published in these formats, which `transformers` can unpack as it loads them.
_DEQUANTISED = {"fp8": FineGrainedFP8Config, "mxfp4": Mxfp4Config}


def is_multimodal(config: Any) -> bool:
    return (
        type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        and hasattr(config, "text_config")
        and not config.is_encoder_decoder
    )


def has_text_only_class(config: Any) -> bool:
    return type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING


def model_class(config: Any) -> Any:
    """Return the class that holds all of the model's weights, so that it is saved as the type that it came as."""
    return AutoModelForImageTextToText if is_multimodal(config) else AutoModelForCausalLM


def skeleton(config: Any) -> Any:
    """Return the model with tensors that have a shape but no values, which takes no memory."""
    with torch.device("meta"):
        return model_class(config).from_config(copy.deepcopy(config))


def text_weights(model: Any) -> set[nn.Parameter]:
    """Return the weights that text passes through, which leaves out any vision or audio tower."""
    parts = (model.get_decoder(), model.get_output_embeddings()) if is_multimodal(model.config) else (model,)
    return {weight for part in parts for weight in part.parameters()}


def adaptable_layers(model: Any) -> dict[str, Any]:
    """Return the linear layers that LoRA adapts, by path. Towers, experts, routers and the output layer stay."""
    of_text, head = text_weights(model), model.get_output_embeddings()
    return {
        path: module
        for path, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D)
        and module is not head
        and module.weight in of_text
        and _PARTS_OF_A_MIXTURE.isdisjoint(path.split("."))
    }


def active_experts(text_config: Any) -> int:
    """Return how many experts a token passes through in each layer, or 0 for a dense model."""
    return (
        getattr(text_config, "num_experts_per_tok", None) or getattr(text_config, "top_k_experts", None) or 0
    )


def unpackable_layers(text_config: Any) -> set[str]:
    """Return the kinds of the model's layers, such as recurrent ones, that cannot run on a packed row."""
    return set(getattr(text_config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}


def positions_depend_on_batch(text_config: Any) -> bool:
    """Return whether the position encoding depends on a batch's longest sequence, which no short trial shows."""
    return "longrope" in str(getattr(text_config, "rope_parameters", None))


def stored_dtype(config: Any) -> torch.dtype | None:
    """Return the dtype of the model's weights, which a multimodal config may give only for its language model."""
    unpacked = torch.bfloat16 if quantisation(config) else None
    return config.dtype or config.get_text_config().dtype or unpacked


def quantisation(config: Any) -> str | None:
    for holder in (config, config.get_text_config()):
        if found := getattr(holder, "quantization_config", None):
            method = dict(found).get("quant_method", "bitsandbytes")
            return str(getattr(method, "value", method))
    return None


def is_stored_in_4bit(config: Any) -> bool:
    stored = getattr(config, "quantization_config", None)
    return quantisation(config) == "bitsandbytes" and bool(dict(stored or {}).get("load_in_4bit"))


def dequantising(name: str, config: Any) -> dict[str, Any]:
    """Return the options with which `from_pretrained` gives weights to compute with, or refuse the format."""
    method = quantisation(config)
    if method is None or is_stored_in_4bit(config):
        return {}
    if method not in _DEQUANTISED:
        raise OffleashError(
            f"{name} is quantised with {method}, and of such formats Offleash takes only bitsandbytes' 4 bits. Give "
            "the model that it was quantised from, with --load-in-4bit if memory is short."
        )
    return {"quantization_config": _DEQUANTISED[method](dequantize=True)}
