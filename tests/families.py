"""Today's model families in their published classes: tiny with random weights, and as configs of real sizes."""

import json

import tiny
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

_TEXT = {
    "vocab_size": len(tiny.VOCABULARY),
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,
    "bos_token_id": tiny.START,
    "eos_token_id": tiny.END,
    "pad_token_id": tiny.END,
}
_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "head_dim": 8,
}
_ALTERNATING = ["sliding_attention", "full_attention"]
TINY = {
    "qwen3_5": {
        "text_config": _TEXT
        | {
            "layer_types": ["linear_attention", "full_attention"],
            "head_dim": 32,
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
        },
        "vision_config": {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": 32,
        },
    },
    "gemma4": {
        "text_config": _TEXT
        | {
            "num_hidden_layers": 4,
            "layer_types": _ALTERNATING * 2,
            "num_kv_shared_layers": 2,
            "sliding_window": 5,
            "global_head_dim": 16,
            "vocab_size_per_layer_input": len(tiny.VOCABULARY),
            "hidden_size_per_layer_input": 4,
            "final_logit_softcapping": 3.0,
        },
        "vision_config": _TOWER | {"num_key_value_heads": 2, "position_embedding_size": 16},
    },
    "mistral3": {"text_config": _TEXT | {"model_type": "ministral3"}, "vision_config": _TOWER},
    "gpt_oss": _TEXT
    | {
        "layer_types": _ALTERNATING,
        "sliding_window": 5,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "intermediate_size": 32,
    },
    "qwen3_moe": _TEXT | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}
# Qwen3's sizes are from its config files. The others are the defaults of `transformers`, which are of real models.
REAL = {
    **{
        f"Qwen3-{size}": (
            "qwen3",
            {"hidden_size": width, "intermediate_size": wide, "num_hidden_layers": layers}
            | {"num_attention_heads": heads, "num_key_value_heads": 8, "head_dim": 128}
            | {"tie_word_embeddings": size != "8B", "dtype": "bfloat16"},
        )
        for size, width, wide, layers, heads in [
            ("0.6B", 1024, 3072, 28, 16),
            ("1.7B", 2048, 6144, 28, 16),
            ("4B", 2560, 9728, 36, 32),
            ("8B", 4096, 12288, 36, 32),
        ]
    },
    "Qwen3.5": ("qwen3_5", {}),
    "Gemma 4": ("gemma4", {}),
    "Ministral 3": ("mistral3", {"text_config": {"model_type": "ministral3"}}),
    "gpt-oss-20b": ("gpt_oss", {"num_hidden_layers": 24, "num_local_experts": 32}),
    "Qwen3-MoE": ("qwen3_moe", {}),
}


def real_config(name):
    kind, sizes = REAL[name]
    return AutoConfig.for_model(kind, **json.loads(json.dumps(sizes)))


def class_of(family):
    return AutoModelForImageTextToText if "text_config" in TINY[family] else AutoModelForCausalLM


def model(family):
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(TINY[family])))
    torch.manual_seed(0)
    return class_of(family).from_config(config, attn_implementation="eager").eval()


def qwen2_with_large_biases():
    """As in the real ones, they lie in the dimensions that hardly rotate, and add thousands to every score."""
    made = tiny.model(
        "qwen2",
        hidden_size=256,
        rope_parameters={"rope_type": "default", "rope_theta": 1e12},
        head_dim=64,
        initializer_range=0.07,
    )
    for layer in made.model.layers:
        layer.self_attn.q_proj.bias.data.view(-1, 64)[:, -1] = 60
        layer.self_attn.k_proj.bias.data.view(-1, 64)[:, -1] = 170
        for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj):
            projection.weight.data.view(-1, 64, 256)[:, -1] = 0
    return made.bfloat16().float()


def save(folder, family, dtype=torch.float32):
    model(family).to(dtype).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    if "vision_config" in TINY[family]:
        (folder / "processor_config.json").write_text('{"patch_size": 14}')
    return folder
