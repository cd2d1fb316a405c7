"""Tiny models with random weights, a tokenizer of single characters, and rollouts made by hand."""

import json
import string

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from offleash.engine.selfcheck import make_policy
from offleash.methods.registry import RECIPES
from offleash.records.problem import Problem
from offleash.records.rollout import Rollout, Turn

SPECIAL = ["<end>", "<start>", "<turn>", "<think>", "</think>"]
VOCABULARY = [*SPECIAL, *string.printable[:97]]
END, START, TURN = 0, 1, 2
TEMPLATE = (
    "<start>{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<turn>{% endfor %}"
    "{% if add_generation_prompt %}a:{% if enable_thinking %}<think>{% endif %}{% endif %}"
)

_COMMON = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 8}
FAST = {
    "llama": _COMMON,
    "qwen2": {**_COMMON, **_MIXED, "use_sliding_window": True},
    "qwen3": {**_COMMON, "head_dim": 16},
    "gemma": {**_COMMON, "head_dim": 8},
    "gemma2": {**_COMMON, **_MIXED, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 0.5},
    "gemma3_text": {**_COMMON, **_MIXED},
    "mistral": {**_COMMON, "sliding_window": 6},
    "granite": {**_COMMON, "logits_scaling": 3.0, "attention_multiplier": 0.7, "embedding_multiplier": 2.0},
    "cohere": {**_COMMON, "logit_scale": 0.3},
    "phi": _COMMON,
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4},
}
PLAIN = {
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "lfm2": {**_COMMON, "layer_types": ["conv", "full_attention"]},
}


def model(architecture="llama", seed=0, **changes):
    """Its weights are large enough for attention and position to matter."""
    usual = {
        "vocab_size": len(VOCABULARY),
        "initializer_range": 0.2,
        "bos_token_id": START,
        "eos_token_id": END,
        "pad_token_id": END,
    }
    config = transformers.AutoConfig.for_model(
        architecture, **{**(FAST | PLAIN)[architecture], **usual, **changes}
    )
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def policy(architecture="llama", **changes):
    return make_policy(model(architecture, **changes))[0]


def tokenizer(template=TEMPLATE):
    """Like many real ones it adds a start token, and pads with its end token."""
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(VOCABULARY)}, unk_token="?"))
    core.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    core.decoder = decoders.Fuse()
    core.add_special_tokens(SPECIAL)
    core.post_processor = processors.TemplateProcessing(
        single="<start> $A", special_tokens=[("<start>", START)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<end>",
        pad_token="<end>",
        bos_token="<start>",
        chat_template=template,
    )


def save(folder, architecture="llama", template=TEMPLATE, **changes):
    model(architecture, **changes).save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return folder


def ordinary_logprobs(language_model, prompt, ids, temperature=1.0):
    """The independent truth: one unpadded sequence through the stock forward pass."""
    logits = language_model(torch.tensor([[*prompt, *ids]]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(ids)), list(ids)]


def words(count, generator):
    return tuple(generator.randrange(len(SPECIAL), len(VOCABULARY)) for _ in range(count))


def rollout(key="0", prompt=(5,), ids=(6,), text="", answer="1", **fields):
    fields = {"turns": (Turn(tuple(ids)),), "stop": "end", **fields}
    return Rollout(
        key=key, problem=Problem(str(prompt), "Q", answer), sample=0, prompt_ids=prompt, text=text, **fields
    )


def gradients(language_model):
    return {
        name: torch.zeros_like(w) if w.grad is None else w.grad
        for name, w in language_model.named_parameters()
    }


def bytes_in(*caches):
    return sum(store.nbytes for cache in caches for store in cache._stores.values())


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_rows(path, values):
    path.write_text("".join(json.dumps(row) + "\n" for row in values))
    return path


def has_digit(completions, **_):
    """A verifier that a random model passes about half of the time."""
    return [float(any(character.isdigit() for character in text)) for text in completions]


def ends_in_a_digit(completions, **_):
    """A verifier that a random model passes about a tenth of the time."""
    return [float(text[-1:].isdigit()) for text in completions]


HINTED = {
    "hints": True,
    "data": [{"prompt": f"{n}+1", "answer": str(n + 1), "completion": f"a b c d {n + 1}"} for n in range(20)],
    "verifier": f"{__file__}:ends_in_a_digit",
    "max_new_tokens": 8,
}
"""With these options many problems get the hints "a", "a b" or "a b c"."""


class Quiet(list):
    """Progress that only keeps its notes."""

    def note(self, text):
        self.append(text)

    def working(self, *_):
        pass


class Echo:
    """An environment of three turns, which a random model wins about half of the time."""

    def reset(self, seed):
        self.replies = []
        return f"#{seed}"

    def step(self, reply):
        self.replies.append(reply)
        return f"{len(reply)}!" if len(self.replies) < 3 else None

    def score(self):
        return has_digit(["".join(self.replies)])[0]


TRAINING_RECIPES = [name for name in RECIPES if name != "check-teacher"]
UNREWARDED = ("sft", "opd", "sdpo", "check-teacher")


def needs_of(recipe, model_folder):
    """The options without which a recipe does not run, or has nothing to learn."""
    return {
        "opd": {"teacher": str(model_folder), "privileged": "answer"},
        "varl": {"discriminator": "policy"},
        "swift": {"markers": ["a", "xy"], "pattern": "letter=[a-m]"},
    }.get(recipe, {})


def write_config(folder, **keys):
    """Make a folder a run, for tests that write its logs by hand."""
    config = {
        **dict.fromkeys(("settings", "origins", "data", "files", "prompt_style", "rules", "versions"), {}),  # noqa: RUF024
        **dict.fromkeys(("planned_steps", "reference_step", "processes", "threads"), 1),
        "format_version": 2,
        "id": "0",
        "model": {"name": "model", "revision": None},
        "stages": [],
        "changes": [],
        "verifier": "math",
        "shortens": False,
        "device": "cpu",
    }
    (folder / "config.json").write_text(json.dumps(config | keys))
