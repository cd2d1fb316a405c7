"""Writing Llama, Qwen2 and Qwen3 as GGUF, with their tensors under llama.cpp's names."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import MODEL_ARCH, GGMLQuantizationType, GGUFWriter, LlamaFileType
from torch import Tensor

from offleash.errors import OffleashError
from offleash.exporting.gguf_vocabulary import Vocabulary

TYPES = {
    "f16": (GGMLQuantizationType.F16, LlamaFileType.MOSTLY_F16),
    "q8_0": (GGMLQuantizationType.Q8_0, LlamaFileType.MOSTLY_Q8_0),
}
_ARCHITECTURES = {"llama": MODEL_ARCH.LLAMA, "qwen2": MODEL_ARCH.QWEN2, "qwen3": MODEL_ARCH.QWEN3}
_PLAIN_YARN = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}


def obstacle(config: Any, tokenizer: Any) -> str | None:
    """Return why this model cannot be written as GGUF, or None if it can. This needs no weights."""
    if config.model_type not in _ARCHITECTURES:
        return f"is a {config.model_type} model, and Offleash writes GGUF for Llama, Qwen2 and Qwen3"
    rope = config.rope_parameters
    supported = ["default", "linear", "yarn"]
    if config.model_type == "llama":
        supported.append("llama3")
    if rope["rope_type"] not in supported or (rope["rope_type"] == "yarn" and not rope.keys() <= _PLAIN_YARN):
        return f"has a kind of {rope['rope_type']} RoPE that Offleash does not write"
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        return "has sliding windows, which llama.cpp would ignore"
    if config.hidden_act != "silu" or (config.model_type == "qwen3" and config.attention_bias):
        return "has an activation or a bias that is unusual for its architecture"
    if (
        config.model_type == "qwen2"
        and _head_width(config) * config.num_attention_heads != config.hidden_size
    ):
        return "has heads of a width that is unusual for its architecture"
    return None if Vocabulary(tokenizer).known else "has a kind of tokenizer that Offleash does not write"


def write_gguf(
    path: Path,
    model: Any,
    tokenizer: Any,
    stop_ids: Sequence[int],
    name: str,
    dtype: str,
    working: Callable[[str, int, int], None],
) -> None:
    config, architecture = model.config, _ARCHITECTURES[model.config.model_type]
    tensors = list(_tensors(model, architecture))
    with closing(GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])) as writer:
        writer.add_name(name)
        writer.add_file_type(TYPES[dtype][1])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _write_hyperparameters(writer, config)
        Vocabulary(tokenizer).write(writer, config.vocab_size, stop_ids)
        # All sizes come first, so that each tensor can be converted, written and dropped in turn.
        kinds = [_kind(tensor, TYPES[dtype][0]) for _, tensor in tensors]
        for (key, tensor), kind in zip(tensors, kinds, strict=True):
            block, size = gguf.GGML_QUANT_SIZES[kind]
            writer.add_tensor_info(
                key, tuple(tensor.shape), np.dtype(np.float32), tensor.numel() // block * size, kind
            )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for done, ((key, tensor), kind) in enumerate(zip(tensors, kinds, strict=True)):
            working("writing", done, len(tensors))
            values = _in_llama_order(key, tensor.detach().float(), config)
            if not (values.half() if kind == GGMLQuantizationType.F16 else values).isfinite().all():
                raise OffleashError(
                    f"{key} has values that {kind.name} cannot hold. Export with --format hf."
                )
            writer.write_tensor_data(gguf.quants.quantize(values.numpy(), kind))


def _write_hyperparameters(writer: GGUFWriter, config: Any) -> None:
    rope, head = config.rope_parameters, _head_width(config)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(head)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def _tensors(model: Any, architecture: MODEL_ARCH) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors by GGUF name. A tied output layer is left out, and llama.cpp then ties it too."""
    config = model.config
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        yield str(names.get_name(name, try_suffixes=(".weight", ".bias"))), weight
    if config.rope_parameters["rope_type"] == "llama3":
        head = _head_width(config)
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, head, 2) / head)
        yield "rope_freqs.weight", plain / model.base_model.rotary_emb.inv_freq


def _kind(tensor: Tensor, wanted: GGMLQuantizationType) -> GGMLQuantizationType:
    """Return a tensor's GGUF type. Norms and biases stay float32, and Q8_0 needs rows of whole blocks."""
    if tensor.ndim == 1:
        return GGMLQuantizationType.F32
    return GGMLQuantizationType.F16 if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] else wanted


def _in_llama_order(key: str, tensor: Tensor, config: Any) -> Tensor:
    """Permute Llama's query and key rows: llama.cpp's RoPE pairs neighbours, where transformers pairs halves."""
    if config.model_type != "llama" or not (".attn_q." in key or ".attn_k." in key):
        return tensor
    return torch.unflatten(tensor, 0, (-1, 2, _head_width(config) // 2)).transpose(1, 2).flatten(0, 2)


def _head_width(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)
