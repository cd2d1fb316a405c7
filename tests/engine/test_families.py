"""Today's model families, each as a tiny random model of its published class, go through every command."""

import json

import families
import pytest
import tiny
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from stock import assert_gradients_match, assert_samples_match
from transformers import AutoModelForCausalLM

import offleash
from offleash import OffleashError
from offleash.engine.families import adaptable_layers, skeleton
from offleash.engine.kernels import attention
from offleash.engine.models import find_model, load_model
from offleash.engine.policy import ChunkedPolicy, FastPolicy
from offleash.engine.selfcheck import make_policy

each_family = pytest.mark.parametrize("family", families.TINY)
CPU, PROMPT, REPLY = torch.device("cpu"), (9, 20, 31), (42, 53, 64, 75)


def logprobs(model):
    return tiny.ordinary_logprobs(model, PROMPT, REPLY).tolist()


@each_family
def test_gradients_and_samples_are_those_of_the_stock_model(family):
    policy, plain_path_reason = make_policy(families.model(family))
    assert type(policy) is (ChunkedPolicy if family == "qwen3_5" else FastPolicy), plain_path_reason
    assert_samples_match(policy, families.model(family))
    assert_gradients_match(policy, families.model(family))


@pytest.mark.parametrize("family", ["gemma4", "gpt_oss", "gemma2", "llama"])
@pytest.mark.parametrize("batch_tokens", [30, 10_000])
def test_attention_in_pieces_that_are_recomputed(family, batch_tokens, monkeypatch):
    for name, value in {"QUERIES_IN_A_PIECE": 6, "KEYS_IN_A_BLOCK": 50, "KEYS_KEPT_ON_A_CPU": 0}.items():
        monkeypatch.setattr(attention, name, value)
    make = families.model if family in families.TINY else tiny.model
    assert_gradients_match(make_policy(make(family))[0], make(family), batch_tokens)


@each_family
@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_dry_run_a_step_an_evaluation_and_an_export(family, lora_rank, options, tmp_path):
    base = families.save(tmp_path / "base", family)
    options |= {
        "model": base,
        "lora_rank": lora_rank,
        "steps": 1,
        "activation_checkpointing": bool(lora_rank),
    }
    assert offleash.train("grpo", **options, dry_run=True).memory.peak > 0
    run = offleash.train("grpo", **options)
    asked = {name: options[name] for name in ("data", "verifier", "max_new_tokens", "device")}
    evaluated = offleash.evaluate(
        model=run.model, **asked, samples=2, limit=3, out=tmp_path / "samples.jsonl"
    )
    assert len(tiny.rows(evaluated.out)) >= 6
    exported = offleash.export(run.model, format="hf", dtype="float32", out=tmp_path / "export").out

    kind = families.class_of(family)
    before, after = kind.from_pretrained(base), kind.from_pretrained(exported)
    assert (type(after), after.config.model_type) == (type(before), family)
    assert load_file(exported / "model.safetensors").keys() == load_file(base / "model.safetensors").keys()
    assert (exported / "processor_config.json").exists() == (base / "processor_config.json").exists()
    changed = [
        name for name, weight in after.named_parameters() if not weight.equal(before.get_parameter(name))
    ]
    frozen = ("vis", "multi_modal", *(("experts", "router", "mlp.gate.", "lm_head") if lora_rank else ()))
    assert changed and not [name for name in changed if any(part in name for part in frozen)]
    saved = PeftModel.from_pretrained(before, run.model) if lora_rank else kind.from_pretrained(run.model)
    assert logprobs(saved) == pytest.approx(logprobs(after), abs=1e-4)


@each_family
def test_a_model_stored_in_bfloat16_is_loaded_so_and_saved_in_full(family, options, tmp_path):
    base = families.save(tmp_path / "base", family, torch.bfloat16)
    config = json.loads((base / "config.json").read_text())
    if "text_config" in config:  # Qwen3.5's own file gives the dtype only there.
        config["text_config"]["dtype"] = config.pop("dtype")
        (base / "config.json").write_text(json.dumps(config))
    assert load_model(find_model(base), CPU, torch.bfloat16).dtype == torch.bfloat16
    run = offleash.train("grpo", **options | {"model": base, "steps": 1, "precision": "bfloat16"})
    saved = families.class_of(family).from_pretrained(run.model)
    assert {weight.dtype for weight in saved.parameters()} == {torch.float32}
    assert any(not weight.equal(weight.bfloat16().float()) for weight in saved.parameters())


def test_a_lora_on_a_real_size_mixture_adapts_only_its_attention():
    config = families.real_config("Qwen3-MoE")
    keys = config.hidden_size // config.num_attention_heads * config.num_key_value_heads
    sides = sum(sum(layer.weight.shape) for layer in adaptable_layers(skeleton(config)).values())
    assert sides == config.num_hidden_layers * (6 * config.hidden_size + 2 * keys)


def text_only_adapter(tmp_path):
    base = families.save(tmp_path / "base", "qwen3_5")
    config = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    adapted.save_pretrained(tmp_path / "adapter")
    return adapted, tmp_path / "adapter"


def test_an_adapter_that_was_made_on_the_text_only_class_still_acts(tmp_path):
    adapted, folder = text_only_adapter(tmp_path)
    assert logprobs(load_model(find_model(folder), CPU)) == pytest.approx(logprobs(adapted), abs=1e-5)


def test_an_adapter_that_lacks_weights_is_refused(tmp_path):
    _, folder = text_only_adapter(tmp_path)
    tensors = load_file(folder / "adapter_model.safetensors")
    save_file(dict(list(tensors.items())[1:]), folder / "adapter_model.safetensors")
    with pytest.raises(OffleashError, match="lacks weights for layers that it adapts"):
        load_model(find_model(folder), CPU)


def quantised(folder, tensors, **quantisation):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantisation}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def assert_unpacks_to(expected, folder, options, tmp_path):
    exported = offleash.export(folder, format="hf", dtype="float32", out=tmp_path / "unpacked").out
    assert "quantization_config" not in json.loads((exported / "config.json").read_text())
    torch.testing.assert_close(load_file(exported / "model.safetensors"), expected, atol=0, rtol=0)
    options |= {"model": folder, "steps": 1}
    for rank in (0, 2):
        run = offleash.train("grpo", **options | {"lora_rank": rank, "out": tmp_path / f"run-{rank}"})
        assert logprobs(load_model(find_model(run.model), CPU)) != logprobs(
            load_model(find_model(folder), CPU)
        )
    with pytest.raises(OffleashError, match="offleash export"):
        offleash.train("grpo", **options, vllm=True)


def test_fp8_weights_are_unpacked(options, tmp_path):
    folder = families.save(tmp_path / "base", "mistral3")
    expected = load_file(folder / "model.safetensors")
    tensors = dict(expected)
    for name in [name for name in expected if "language_model" in name and name.endswith("_proj.weight")]:
        tensors[name] = (expected[name] * 64).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.tensor(1 / 64)
        tensors[name.replace(".weight", ".activation_scale")] = torch.tensor(1.0)
        expected[name] = tensors[name].float() / 64
    unconverted = ["model.vision_tower", "model.multi_modal_projector", "lm_head"]
    scheme = {"activation_scheme": "static", "weight_block_size": None, "modules_to_not_convert": unconverted}
    assert_unpacks_to(expected, quantised(folder, tensors, quant_method="fp8", **scheme), options, tmp_path)


def test_mxfp4_experts_are_unpacked(options, tmp_path):
    folder = families.save(tmp_path / "base", "gpt_oss", torch.bfloat16)
    tensors = load_file(folder / "model.safetensors")
    expected = {name: tensor.float() for name, tensor in tensors.items()}
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in [name for name in expected if "experts" in name and name.endswith("_proj")]:
        experts, _, outputs = tensors.pop(name).shape
        codes = torch.randint(16, (experts, outputs, 32), dtype=torch.uint8)
        tensors[f"{name}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4)[:, :, None]
        tensors[f"{name}_scales"] = torch.full((experts, outputs, 1), 127 - 4, dtype=torch.uint8)
        expected[name] = (torch.cat([magnitudes, -magnitudes])[codes.long()] / 2**4).mT
    assert_unpacks_to(expected, quantised(folder, tensors, quant_method="mxfp4"), options, tmp_path)


@pytest.mark.parametrize("method", ["bitsandbytes", "awq", "gptq", "compressed-tensors"])
def test_other_quantised_checkpoints_are_refused_with_the_reason(method, options, tmp_path):
    folder = tiny.save(tmp_path / "base")
    options["model"] = quantised(folder, load_file(folder / "model.safetensors"), quant_method=method)
    with pytest.raises(OffleashError, match=f"quantised with {method}"):
        offleash.train("grpo", **options, lora_rank=2, dry_run=True)
    with pytest.raises(OffleashError, match=f"quantised with {method}"):
        offleash.export(folder, format="hf", out=tmp_path / "export")


@pytest.mark.parametrize(
    ("family", "lora_rank", "named"), [("qwen3_moe", 2, "experts"), ("gemma4", 0, "towers")]
)
def test_a_run_from_before_these_changes_is_not_resumed_in_silence(
    family, lora_rank, named, options, tmp_path
):
    options |= {"model": families.save(tmp_path / "base", family), "lora_rank": lora_rank, "no_eval": True}
    config = offleash.train("grpo", **options | {"steps": 1}).run / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"changes": []}))
    with pytest.raises(OffleashError, match=f"cannot be resumed.*{named}"):
        offleash.train("grpo", **options)
