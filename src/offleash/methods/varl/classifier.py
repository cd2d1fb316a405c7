"""The classifier is a Hugging Face model with a binary head. It reads a long text one window at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from offleash.engine.packing import batch_by_tokens
from offleash.engine.weights import load_moments, moments_of

_HEAD_LR_FACTOR = 20
_LONGEST_WINDOW, _TOKENS_IN_A_PASS = 4096, 2048


class Example(NamedTuple):
    question: str
    text: str


class _Window(NamedTuple):
    ids: list[int]
    context: int
    """How many of the window's tokens come before the text."""


class Classifier:
    def __init__(self, body: Any, tokenizer: Any, lr: float, note: Callable[[str], None]) -> None:
        self._body, self._tokenizer, self._note = body.float().eval().requires_grad_(True), tokenizer, note
        config = body.config.get_text_config()
        self._head = nn.Linear(config.hidden_size, 1, device="meta").to_empty(device=body.device)
        for weight in self._head.parameters():
            nn.init.zeros_(weight)  # It starts undecided, so that it favours nothing by chance.
        positions = getattr(config, "max_position_embeddings", None) or _LONGEST_WINDOW
        # RoBERTa's first two positions are not for tokens.
        self._width = min(positions - 2, tokenizer.model_max_length, _LONGEST_WINDOW)
        self._trained = dict(nn.ModuleDict({"body": self._body, "head": self._head}).named_parameters())
        groups: list[dict[str, Any]] = [
            {"params": list(body.parameters())},
            {"params": list(self._head.parameters()), "lr": lr * _HEAD_LR_FACTOR},
        ]
        self._optimiser = torch.optim.AdamW(groups, lr, weight_decay=0, fused=True)

    @torch.no_grad()
    def probabilities(self, examples: Sequence[Example]) -> list[float]:
        """Return the probability that each example is human. Equal examples get exactly the same."""
        found = {
            example: value
            for batch, logits in self._passes(list(dict.fromkeys(examples)))
            for example, value in zip(batch, logits.sigmoid().tolist(), strict=True)
        }
        return [found[example] for example in examples]

    def step(self, human: Sequence[Example], policy: Sequence[Example]) -> float:
        """Take one optimiser step on the cross-entropy, and return that loss."""
        examples, total = [*human, *policy], 0.0
        signs = iter([1.0] * len(human) + [-1.0] * len(policy))
        for batch, logits in self._passes(examples):
            margins = logits * logits.new_tensor([next(signs) for _ in batch])
            loss = -nn.functional.logsigmoid(margins).sum() / len(examples)
            loss.backward()
            total += loss.item()
        if nn.utils.clip_grad_norm_(self._trained.values(), 1.0).isfinite():
            self._optimiser.step()
        self._optimiser.zero_grad()
        return total

    def state(self) -> dict[str, Tensor]:
        return self._trained | moments_of(self._optimiser, self._trained)

    @torch.no_grad()
    def load(self, state: Mapping[str, Tensor]) -> None:
        for name, weight in self._trained.items():
            weight.copy_(state[name])
        load_moments(self._optimiser, self._trained, (item for item in state.items() if ":" in item[0]))

    def _passes(self, examples: Sequence[Example]) -> Iterator[tuple[list[Example], Tensor]]:
        """Yield the examples in batches, with their logits: the head on the mean state of each text's tokens."""
        windowed = [(example, self._windows(example)) for example in examples]
        for batch in batch_by_tokens(
            windowed, lambda pair: sum(len(each.ids) for each in pair[1]), _TOKENS_IN_A_PASS
        ):
            windows = [window for _, of_one in batch for window in of_one]
            rows = [torch.tensor(window.ids) for window in windows]
            ids = nn.utils.rnn.pad_sequence(rows, batch_first=True).to(self._body.device)
            places = torch.arange(ids.shape[1], device=ids.device)
            present = places < ids.new_tensor([len(window.ids) for window in windows])[:, None]
            of_text = present & (places >= ids.new_tensor([window.context for window in windows])[:, None])
            states = self._body(input_ids=ids, attention_mask=present.long()).last_hidden_state
            sizes = [len(of_one) for _, of_one in batch]
            sums, counts = (states * of_text[..., None]).sum(1).split(sizes), of_text.sum(1).split(sizes)
            means = torch.stack(
                [total.sum(0) / count.sum() for total, count in zip(sums, counts, strict=True)]
            )
            yield [example for example, _ in batch], self._head(means)[:, 0]

    def _windows(self, example: Example) -> list[_Window]:
        tokenizer = self._tokenizer
        question, text = (
            tokenizer.encode(each.encode(errors="replace").decode(), add_special_tokens=False, verbose=False)
            for each in example
        )
        first, gap = (
            [token for token in tokens if token is not None][:1]
            for tokens in (
                (tokenizer.cls_token_id, tokenizer.bos_token_id),
                (tokenizer.sep_token_id, tokenizer.eos_token_id, 0),
            )
        )
        if len(question) + len(text) + 3 > self._width and len(question) > self._width // 2:
            question = question[-(self._width // 2) :]
            self._note(f"Of long questions, the discriminator sees only the last {len(question):,} tokens.")
        context = first + (question + gap if question else [])
        room = self._width - len(context) - 1
        if len(text) > room:
            self._note(
                f"Some texts are over the discriminator's {self._width:,} tokens. It reads all of each, in windows."
            )
        return [
            _Window(context + text[at : at + room] + gap, len(context))
            for at in range(0, len(text) or 1, room)
        ]
