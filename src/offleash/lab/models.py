"""A world's model is a tiny Llama with one token for each word. It is pretrained on first use and cached."""

from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from random import Random
from typing import Any

import torch
from filelock import FileLock
from huggingface_hub import cached_assets_path
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from offleash.engine.models import ModelSource, quiet_progress_bars
from offleash.lab.worlds.base import World
from offleash.records.files import explaining_disk_errors, replacing_folder
from offleash.records.seeds import digest

Note = Callable[[str], None]
Working = Callable[[str, int, int], None]

_END, _REPLY, _UNKNOWN = "<end>", "<reply>", "<unknown>"
_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'assistant' %}<reply>{{ message.content }}"
    "{% for call in message.tool_calls %}{{ call.function | tojson }}{% endfor %}<end>"
    "{% else %}{{ message.content }} {% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<reply>{% endif %}"
)
_IGNORED = -100


def vocabulary(world: World) -> list[str]:
    return [_END, _REPLY, _UNKNOWN, *world.words]


def lab_source(world: World, note: Note, working: Working) -> ModelSource:
    """Return the source of a world's model. Pretraining waits until the weights are needed."""
    fetch = partial(cached_model, world, note, working)
    return ModelSource(world.name, _config(world), _tokenizer(world), (0,), fetch=fetch)


def cached_model(world: World, note: Note, working: Working) -> Path:
    """Return the folder of the world's model, pretraining it if need be.

    The folder's name has a digest of the vocabulary, plan and corpus, so a changed world is pretrained again.
    """
    version = digest(world.words, world.pretraining, list(islice(world.corpus(Random(0)), 200)))
    name = f"{world.name.removeprefix('lab:')}-{version}"
    with explaining_disk_errors(Path(name)):
        folder = Path(cached_assets_path("offleash", "lab", "models")) / name
        with FileLock(folder.with_suffix(".lock")):
            if not folder.is_dir():
                note(f"Pretraining the model of {world.name}. That takes a few minutes, once.")
                model = _pretrain(world, working)
                with replacing_folder(folder) as draft, quiet_progress_bars():
                    model.save_pretrained(draft)
                    _tokenizer(world).save_pretrained(draft)
    return folder


def _tokenizer(world: World) -> Any:
    ids = {word: index for index, word in enumerate(vocabulary(world))}
    core = Tokenizer(models.WordLevel(ids, unk_token=_UNKNOWN))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens([_END, _REPLY, _UNKNOWN])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=_END, pad_token=_END, unk_token=_UNKNOWN, chat_template=_TEMPLATE
    )


def _config(world: World) -> Any:
    return LlamaConfig(
        vocab_size=len(vocabulary(world)),
        hidden_size=world.pretraining.width,
        intermediate_size=2 * world.pretraining.width,
        num_hidden_layers=world.pretraining.layers,
        num_attention_heads=4,
        max_position_embeddings=2048,
        bos_token_id=None,
        eos_token_id=0,
    )


def _pretrain(world: World, working: Working) -> Any:
    plan = world.pretraining
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = AutoModelForCausalLM.from_config(_config(world))
    optimiser = torch.optim.AdamW(model.parameters(), plan.lr, betas=(0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, plan.lr, total_steps=plan.steps, pct_start=0.05, cycle_momentum=False
    )
    ids = {word: index for index, word in enumerate(vocabulary(world))}
    corpus = world.corpus(Random(0))
    for step in range(plan.steps):
        working("pretraining", step, plan.steps)
        texts = [
            (
                [ids[word] for word in (*prompt.split(), _REPLY)],
                [ids[word] for word in (*reply.split(), _END)],
            )
            for prompt, reply in islice(corpus, plan.batch)
        ]
        inputs = _padded([prompt + reply for prompt, reply in texts], 0)
        labels = _padded([[_IGNORED] * len(prompt) + reply for prompt, reply in texts], _IGNORED)
        model(input_ids=inputs, labels=labels, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    return model


def _padded(rows: list[list[int]], filler: int) -> torch.Tensor:
    width = max(map(len, rows))
    return torch.tensor([row + [filler] * (width - len(row)) for row in rows])
