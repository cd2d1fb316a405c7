import json
import os

import gguf
import llama
import peft
import pytest
import tiny
import tokenizing
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import offleash
from offleash import OffleashError

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "So wait, the answer isn't 12345 or 2026.",
    "def f(x):\n    return x  # IT'S 100 or  200\n\n\tcafé 🙂 等等 ",
    "a <think>b</think> c",
]
CHAT = [{"role": "user", "content": "What is 12 + 30?"}]
_THETA = {"rope_theta": 500.0}
_SCALED = {**_THETA, "factor": 4.0, "original_max_position_embeddings": 16}
_FULL = {"use_sliding_window": False, "layer_types": ["full_attention"] * 2}
MODELS = {
    "qwen2": ("qwen2", "qwen2", {**_FULL, "head_dim": 16, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", "qwen2", {"head_dim": 32}),
    "qwen3 with yarn": (
        "qwen3",
        "qwen2",
        {"rope_parameters": {**_SCALED, "rope_type": "yarn"}, "max_position_embeddings": 64},
    ),
    "llama 3": (
        "llama",
        "llama-bpe",
        {
            "rope_parameters": {
                **_SCALED,
                "rope_type": "llama3",
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
            }
        },
    ),
    "llama 2": (
        "llama",
        "sentencepiece",
        {"rope_parameters": {**_THETA, "rope_type": "linear", "factor": 2.0}},
    ),
    "llama with biases": ("llama", "smollm", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
}


def save(folder, architecture, kind, changes):
    """Save a model with unused rows in its embedding, as Qwen has, and with norms and biases that matter."""
    tokenizer = tokenizing.trained(kind)
    ends = {"eos_token_id": tokenizer.eos_token_id, "vocab_size": len(tokenizer) + 5}
    model = tiny.model(architecture, **{"hidden_size": 64, "initializer_range": 0.15, **ends, **changes})
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += 0.3 * torch.randn_like(weight)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def assert_agrees(client, folder, within):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chat = tokenizer.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True)
    rendered = client.post("/apply-template", json={"messages": CHAT}).json()["prompt"]
    assert rendered in (chat, chat.removeprefix(tokenizer.bos_token))  # It adds a start token as an id.
    for text in TEXTS:
        assert llama.tokens(client, text) == tokenizer.encode(text), text
    distances = [llama.distance(client, model, tokenizer.encode(text)) for text in (*TEXTS[:2], chat)]
    print(f"Largest distance: {max(distances):.2g}")
    assert max(distances) < within


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, "f16") for name in MODELS), ("qwen2", "Q8_0"), ("qwen3", "q8_0")]
)
def test_llama_cpp_agrees_with_the_original(llama_server, tmp_path, name, dtype):
    folder = save(tmp_path / "model", *MODELS[name])
    file = offleash.export(folder, format="gguf", dtype=dtype, out=tmp_path / "model.gguf").out
    kinds = {each.name: each.tensor_type.name for each in gguf.GGUFReader(file).tensors}
    assert (kinds["blk.0.attn_q.weight"], kinds["blk.0.ffn_down.weight"], kinds["output_norm.weight"]) == (
        dtype.upper(),
        "F16",  # Its rows are not whole blocks.
        "F32",
    )
    with llama_server(file) as client:
        assert_agrees(client, folder, 0.003 if dtype == "f16" else 0.06)


@pytest.mark.slow
def test_a_trained_smollm_agrees_and_can_be_evaluated_as_it_is_shipped(llama_server, hub_model, tmp_path):
    problems = {"task": "arithmetic", "task_size": 8, "max_new_tokens": 8, "device": "cpu"}
    problems["precision"] = "float32"  # In bfloat16, the default on some processors, a near tie may turn.
    training = {"steps": 2, "prompts_per_step": 2, "lora_rank": 4, "lr": 3e-3, "no_eval": True}
    run = offleash.train("sft", model=hub_model(SMOLLM), **problems, **training, out=tmp_path / "run").run
    merged = offleash.export(run, format="hf", out=tmp_path / "merged").out
    file = offleash.export(run, format="gguf", out=tmp_path / "model.gguf").out
    greedy = {"model": run, **problems, "limit": 4, "temperature": 0}
    with llama_server(file) as client:
        assert_agrees(client, merged, 0.01)
        base = AutoModelForCausalLM.from_pretrained(hub_model(SMOLLM), dtype=torch.float32)
        chat = AutoTokenizer.from_pretrained(merged).apply_chat_template(CHAT, add_generation_prompt=True)
        assert llama.distance(client, base, chat["input_ids"]) > 0.1
        served = offleash.evaluate(**greedy, server=str(client.base_url), out=tmp_path / "served.jsonl").out
    here = offleash.evaluate(**greedy, out=tmp_path / "here.jsonl").out
    theirs, ours = (
        [(row["completion"], row["tokens"], row["outcome"]) for row in tiny.rows(each)]
        for each in (served, here)
    )
    assert theirs == ours


def test_eval_on_llama_cpp_draws_from_the_model_and_not_by_the_servers_settings(
    llama_server, options, tmp_path
):
    folder = save(tmp_path / "model", *MODELS["qwen3"])
    file = offleash.export(folder, format="gguf", out=tmp_path / "model.gguf").out
    asked = {
        "model": folder,
        "data": [{"prompt": "1+1", "answer": "2"}],
        "max_new_tokens": 1,
        "temperature": 0.3,
        "server_retries": 0,
    }
    tokenizer = tokenizing.trained("qwen2")
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "1+1"}], add_generation_prompt=True)[
        "input_ids"
    ]
    chances = (AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([ids])).logits[0, -1] / 0.3).softmax(
        0
    )
    text = tokenizer.decode([chances.argmax()], skip_special_tokens=True)
    expected = sum(
        chance
        for token, chance in enumerate(chances.tolist())
        if tokenizer.decode([token], skip_special_tokens=True) == text
    )

    def sampled(name, **changes):
        return tiny.rows(
            offleash.evaluate(**asked | changes, server=str(client.base_url), out=tmp_path / name).out
        )

    with llama_server(file, "--top-k", 1, "--min-p", 0.9, "--repeat-penalty", 9) as client:
        rows = sampled("a.jsonl", samples=400)
        assert 0.1 < expected < 0.8
        assert sum(row["completion"] == text for row in rows) / 400 == pytest.approx(expected, abs=0.08)
        assert (rows[0]["served_file"], rows[0]["entropy"]) == ("model.gguf", None)
        assert sampled("b.jsonl", samples=9) == rows[:9]
        os.utime(file, (0, 0))
        again = sampled("again.jsonl", samples=40)
        assert [row["completion"] for row in again] == [row["completion"] for row in rows[:40]]
        long = sampled("c.jsonl", samples=30, max_new_tokens=200, temperature=1.5)
        assert {row["truncated"] for row in long} == {True, False}
        assert [row["truncated"] for row in long] == [row["tokens"] == 200 for row in long]
        assert max(row["tokens"] for row in long) == 200
        for changes, message in [
            ({"max_new_tokens": 300}, "--ctx-size 3"),
            ({"model": options["model"]}, "another vocabulary"),
            ({"model": file}, "is a GGUF file"),
        ]:
            with pytest.raises(OffleashError, match=message):
                sampled("d.jsonl", **changes)
        with pytest.raises(OffleashError, match="cannot follow training"):
            offleash.train("grpo", **options, server=str(client.base_url))
    other = offleash.export(folder, format="gguf", dtype="q8_0", out=tmp_path / "other.gguf").out
    with llama_server(other) as client, pytest.raises(OffleashError, match="another file on the server"):
        sampled("a.jsonl", samples=401)


def test_an_adapter_ships_alone_or_merged(options, cli, tmp_path):
    run = offleash.train("grpo", **options, lora_rank=2, no_eval=True).run
    status, out, _ = cli("export", run, "--format", "HF", "--out", tmp_path / "merged", "--json")
    assert (
        status == 0
        and json.loads(out)["dtype"] == "float32"
        and not list((tmp_path / "merged").glob("adapter*"))
    )
    offleash.export(run, format="peft", out=tmp_path / "adapter")
    offleash.export(run, format="hf", dtype="bf16", out=tmp_path / "small")

    def logits(model):
        return model(input_ids=torch.tensor([[7, 8, 9]])).logits

    trained = logits(peft.AutoPeftModelForCausalLM.from_pretrained(run / "model"))
    assert not torch.allclose(trained, logits(tiny.model()), atol=1e-2)
    assert torch.equal(logits(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")), trained)
    torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "merged")), trained)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "small").dtype == torch.bfloat16
    assert AutoTokenizer.from_pretrained(tmp_path / "merged").chat_template == tiny.TEMPLATE


@pytest.mark.parametrize(
    ("architecture", "arguments", "message"),
    [
        ("gpt2", ["gguf", "x.gguf"], "convert_hf_to_gguf.py"),
        ("qwen2", ["gguf", "x.gguf"], "sliding windows"),
        ("llama", ["gguf", "x.gguf"], "kind of tokenizer"),
        ("llama", ["gguf", "x.gguf", "--dtype", "Q4_K_M"], "llama-quantize"),
        ("llama", ["gguf", "x"], "ends in .gguf"),
        ("llama", ["peft", "x"], "no adapter"),
        ("llama", ["onnx", "x"], "hf, peft, gguf"),
        ("llama", ["hf", "model"], "exists"),
    ],
)
def test_what_cannot_be_exported_is_said_and_nothing_is_written(
    cli, tmp_path, architecture, arguments, message
):
    folder, (format, out, *more) = tiny.save(tmp_path / "model", architecture), arguments
    before = sorted(tmp_path.rglob("*"))
    status, _, error = cli("export", folder, "--format", format, "--out", tmp_path / out, *more)
    assert status == 2 and message in error and sorted(tmp_path.rglob("*")) == before


def test_a_weight_too_large_for_f16_is_refused(tmp_path):
    model = tiny.model(vocab_size=len(tokenizing.trained("gpt-2")))
    model.lm_head.weight.data[0, 0] = 1e6
    with pytest.raises(OffleashError, match=r"output\.weight has values"):
        offleash.export(model, tokenizer=tokenizing.trained("gpt-2"), format="gguf", out=tmp_path / "x.gguf")
    assert not list(tmp_path.iterdir())
