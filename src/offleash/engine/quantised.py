"""QLoRA's frozen layers, which bitsandbytes keeps in 4 bits. Each product unpacks its weight and then drops it."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig

from offleash.errors import OffleashError

BYTES_OF_A_WEIGHT = 0.5 + 4 / 64
"""Each block of 64 has a scale in float32."""


def check_installed() -> None:
    if find_spec("bitsandbytes") is None:
        raise OffleashError("A model in 4 bits needs bitsandbytes: pip install 'offleash[bitsandbytes]'.")


def quantising() -> BitsAndBytesConfig:
    # Quantising the scales too would save a tenth, but make them, and so a fingerprint, depend on the device.
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=False)


def is_quantised(weight: Tensor) -> bool:
    return getattr(weight, "quant_state", None) is not None


def unpacked(weight: Any, dtype: torch.dtype) -> Tensor:
    """Return a weight's values in that dtype if it is quantised, and any other as it is."""
    if not is_quantised(weight):
        return weight  # type: ignore[no-any-return]
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(weight.data, weight.quant_state).to(dtype)


def follow_the_inputs(model: nn.Module) -> None:
    """Make each quantised layer compute in the dtype of its inputs, and leave its weight as it is."""
    for _, layer in _layers(model):
        layer.compute_dtype, layer.compute_type_is_set = None, True
        # That would repack the weight into a form without a backward pass.
        layer.support_avx512bf16_for_cpu = False


def unpack(model: Any) -> None:
    """Put ordinary layers in place of the quantised ones, with the very weights that those compute with."""
    for path, layer in _layers(model):
        plain = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
        plain.weight, plain.bias = nn.Parameter(unpacked(layer.weight, torch.float32)), layer.bias
        model.set_submodule(path, plain)
    del model.config.quantization_config
    for name in ("hf_quantizer", "quantization_method", "_weight_conversions"):
        vars(model).pop(name, None)
    model.is_quantized = model.is_loaded_in_4bit = False


def _layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    modules: list[tuple[str, Any]] = list(model.named_modules())
    return (
        (path, each) for path, each in modules if isinstance(each, nn.Linear) and is_quantised(each.weight)
    )
