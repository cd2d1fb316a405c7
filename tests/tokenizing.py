"""Small tokenizers of the kinds that real models have, trained on the spot."""

import json
from functools import cache

import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

KINDS = ("gpt-2", "smollm", "qwen2", "llama-bpe", "sentencepiece")
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|turn|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_SPECIAL = ["<|end|>", "<|start|>", "<|turn|>"]
_CORPUS = [
    "So wait, the answer isn't 12345 or 2026. Wait, hold on.\nWait\nwait\nHold on: what color is it?",
    "def add(a, b):\n    return a + b  # It's 100 or  200, café über naïve\n\n\tthe line",
] * 4


@cache
def trained(kind):
    if kind == "sentencepiece":
        return _sentencepiece()
    qwen = json.loads(transformers.Qwen2Tokenizer().backend_tokenizer.to_str())["pre_tokenizer"]
    split = qwen["pretokenizers"][0]["pattern"]["Regex"]
    first = {
        "gpt-2": [],
        "smollm": [pre_tokenizers.Digits(individual_digits=True)],
        "qwen2": [pre_tokenizers.Split(Regex(split), "isolated")],
        "llama-bpe": [pre_tokenizers.Split(Regex(split.replace(r"|\p{N}|", r"|\p{N}{1,3}|")), "isolated")],
    }[kind]
    core = Tokenizer(models.BPE(ignore_merges=kind == "llama-bpe"))
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [*first, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind in ("gpt-2", "smollm"))]
    )
    core.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=_SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(_CORPUS, trainer)
    core.add_tokens(["<think>", "</think>"])
    if kind == "llama-bpe":
        core.post_processor = processors.TemplateProcessing(
            single="<|start|> $A", special_tokens=[("<|start|>", 1)]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|end|>", bos_token="<|start|>", chat_template=TEMPLATE
    )


def _sentencepiece():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Metaspace(), pre_tokenizers.Punctuation()])
    lines = [line for text in _CORPUS for line in text.replace("\t", "").splitlines()]
    core.train_from_iterator(lines, trainers.BpeTrainer(vocab_size=140, show_progress=False))
    learned = json.loads(core.to_str())["model"]
    words = ["<unk>", *_SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    return transformers.LlamaTokenizer(
        vocab={word: index for index, word in enumerate(words)},
        merges=list(map(tuple, learned["merges"])),
        bos_token="<|start|>",
        eos_token="<|end|>",
        extra_special_tokens=["<|turn|>"],
        add_bos_token=True,
        chat_template=TEMPLATE,
    )
