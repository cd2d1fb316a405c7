"""A policy is the one differentiable entry point: it maps a packed batch to its targets' log-probabilities."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, compress, count, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from offleash.engine.kernels.attention import AttentionLayout, PackedLayout, Segment
from offleash.engine.kernels.head import LogitRule, target_logprobs
from offleash.engine.kernels.layer import LayerFunction, eagerly, layer_forwards, llama_layers
from offleash.engine.packing import Continuation, Packed
from offleash.engine.shared_prefix import SharedPrefix
from offleash.engine.swapping import Forwards
from offleash.engine.terms import TokenQuery

_ROWS_OF_LOGITS = 128


class Policy(nn.Module):
    """Runs the model's own forward pass, one sequence at a time, and so suits any architecture."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model.eval()  # Dropout would make the trained policy differ from the sampled one.

    @property
    def has_adapter(self) -> bool:
        return hasattr(self.model, "get_base_model")

    @property
    def language_model(self) -> Any:
        """Return the `transformers` model, with any adapter's layers inside it."""
        return self.model.get_base_model() if self.has_adapter else self.model

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def depth(self) -> int:
        return int(self.language_model.config.get_text_config().num_hidden_layers)

    @property
    def width(self) -> int:
        return int(self.language_model.config.get_text_config().hidden_size)

    def forward(self, batch: Packed, temperature: float) -> Tensor:
        """Return each continuation's log-probabilities in turn: its scored tokens', watches' and candidates'."""
        scores = []
        for continuation in batch.continuations:
            logprobs = self._all_logprobs(continuation, temperature)
            own = torch.tensor(
                list(compress(continuation.ids, continuation.scored)), device=self.device
            ).long()
            scores.append(logprobs.gather(1, own[:, None])[:, 0])
            if continuation.watches:
                places, tokens, wanted = _watched(continuation.watches, self.device)
                scores.append(_masked_logsumexp(logprobs[places[:, None], tokens], wanted))
            if continuation.candidates:
                scores.append(logprobs.gather(1, own.new_tensor(continuation.candidates)).flatten())
        return torch.cat(scores)

    def top_tokens(self, batch: Packed, count: int, temperature: float) -> tuple[Tensor, Tensor]:
        """Return the log-probabilities and ids of the likeliest tokens, in a row for each scored token."""
        return _top((self._all_logprobs(each, temperature) for each in batch.continuations), count)

    def _all_logprobs(self, continuation: Continuation, temperature: float) -> Tensor:
        """Return the whole vocabulary's log-probabilities, in a row for each scored token."""
        ids = torch.tensor([continuation.prompt + continuation.ids], device=self.device)
        logits = self.model(input_ids=ids[:, :-1], use_cache=False).logits[0, -len(continuation.ids) :]
        scored = torch.tensor(continuation.scored, device=self.device)
        logprobs: Tensor = (logits[scored].float() / temperature).log_softmax(-1)
        return logprobs

    def mean_states(self, sequences: Sequence[tuple[int, ...]], layers: Sequence[int]) -> Tensor:
        """Return each sequence's mean hidden states, without the first, as [sequences, layers, width]."""
        alone = (torch.tensor([ids], device=self.device) for ids in sequences)
        return torch.stack([_mean_without_sink(self._states(layers, input_ids=ids)) for ids in alone])

    def _states(self, layers: Sequence[int], **inputs: Any) -> Tensor:
        """Return hidden states as [tokens, layers, width]. Given a list, most models keep only those layers'."""
        output = self.language_model.base_model(**inputs, use_cache=False, output_hidden_states=list(layers))
        return torch.stack([output.hidden_states[layer][0] for layer in layers], 1).float()

    def prefill(self, ids: tuple[int, ...]) -> SharedPrefix | None:
        """Run a prompt's forward pass once for several micro-batches to share, or return None if it cannot."""
        return None


class ChunkedPolicy(Policy):
    """Runs the model's own body, and its output layer in slices, so that all logits never exist at once."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._rule = LogitRule.of(self.language_model.config.get_text_config())

    @property
    def mixes_precision(self) -> bool:
        """Return whether products are in 16 bits, while the residual stream and the norms are in float32."""
        return False

    def forward(self, batch: Packed, temperature: float) -> Tensor:
        hidden, targets, scored = self._predictions(batch)
        logprobs = self._target_logprobs(hidden, targets[:, None], temperature)[:, 0].index_select(0, scored)
        if not any(each.watches or each.candidates for each in batch.continuations):
            return logprobs
        sizes = [sum(each.scored) for each in batch.continuations]
        masses = self._watched_masses(batch, hidden, targets, scored, logprobs, temperature)
        parts = []
        for each, rows, own, watched in zip(
            batch.continuations, scored.split(sizes), logprobs.split(sizes), masses, strict=True
        ):
            parts += [own, watched]
            if each.candidates:
                candidates = targets.new_tensor(each.candidates)
                parts.append(self._target_logprobs(hidden[rows], candidates, temperature).flatten())
        return torch.cat(parts)

    def top_tokens(self, batch: Packed, count: int, temperature: float) -> tuple[Tensor, Tensor]:
        hidden, _, scored = self._predictions(batch)
        blocks = hidden[scored].split(_ROWS_OF_LOGITS)
        return _top(((self.logits(rows) / temperature).log_softmax(-1) for rows in blocks), count)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._rule.apply_(self.language_model.get_output_embeddings()(hidden).float())

    def _target_logprobs(self, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
        head = self.language_model.get_output_embeddings()
        return target_logprobs(hidden, head, targets, self._rule, temperature, centres=self.mixes_precision)

    def _watched_masses(
        self,
        batch: Packed,
        hidden: Tensor,
        targets: Tensor,
        scored: Tensor,
        logprobs: Tensor,
        temperature: float,
    ) -> Sequence[Tensor]:
        """Return the logarithm of each watch's total probability, for each continuation."""
        if not any(each.watches for each in batch.continuations):
            return [logprobs[:0]] * len(batch.continuations)
        head = self.language_model.get_output_embeddings()
        sizes = [sum(each.scored) for each in batch.continuations]
        watches = [
            TokenQuery(start + place, tokens)
            for each, start in zip(batch.continuations, accumulate(sizes, initial=0), strict=False)
            for place, tokens in each.watches
        ]
        places, tokens, wanted = _watched(watches, self.device)
        # ln p(token) = ln p(target) + logit(token) − logit(target), which needs only a few rows of the head.
        rows = scored[places]
        token_ids = torch.cat([tokens, targets[rows]])
        bias = None if head.bias is None else head.bias[token_ids].float()
        logits = nn.functional.linear(hidden[rows].float(), head.weight[token_ids].float(), bias)
        of_tokens, of_targets = self._rule.applied(logits, temperature).split([len(tokens), len(places)], 1)
        masses = logprobs[places] + _masked_logsumexp(of_tokens, wanted) - of_targets.diagonal()
        return list(masses.split([len(each.watches) for each in batch.continuations]))

    def _predictions(self, batch: Packed) -> tuple[Tensor, Tensor, Tensor]:
        """Return the hidden states that predict, their target tokens, and each scored token's index in those."""
        states, targets = [], []
        for each in batch.continuations:
            ids = torch.tensor([each.prompt + each.ids], device=self.device)
            places = ids.new_tensor(list(compress(count(len(each.prompt) - 1), each.scored)))
            output = self.language_model.base_model(input_ids=ids[:, :-1], use_cache=False)
            states.append(output.last_hidden_state[0].index_select(0, places))
            targets.append(ids[0, places + 1])
        return torch.cat(states), torch.cat(targets), torch.arange(len(batch.scored), device=self.device)


class FastPolicy(ChunkedPolicy):
    """Also packs a batch into one row, with our own attention and each shared prefix only once."""

    def __init__(self, model: Any, fuses: bool = False) -> None:
        super().__init__(model)
        self.fuses = fuses
        """Whether the self-check found that `decoder_layer` matches the model's own."""
        self.compiles_update = False

    @property
    def mixes_precision(self) -> bool:
        return self.fuses and self.language_model.dtype != torch.float32

    def layer_forwards(self, function: LayerFunction = eagerly, copied_for: int | None = None) -> Forwards:
        """Return what runs our own layer in place of the model's, if it can. Give the rows for a sampler's copy."""
        layers = llama_layers(self.language_model) if self.fuses else []
        return layer_forwards(self.language_model, layers, function, copied_for) if layers else {}

    def _predictions(self, batch: Packed) -> tuple[Tensor, Tensor, Tensor]:
        hidden = self.hidden_states(batch.ids, batch.positions, batch.layout)
        return hidden.index_select(0, batch.predicting), batch.targets, batch.scored

    def mean_states(self, sequences: Sequence[tuple[int, ...]], layers: Sequence[int]) -> Tensor:
        lengths = list(map(len, sequences))
        places = (range(*bounds) for bounds in pairwise(accumulate(lengths, initial=0)))
        states = self._states(
            layers,
            input_ids=torch.tensor([[token for ids in sequences for token in ids]], device=self.device),
            position_ids=torch.tensor(
                [[at for length in lengths for at in range(length)]], device=self.device
            ),
            layout=PackedLayout([Segment(range(0), own) for own in places], self.device),
        )
        return torch.stack([_mean_without_sink(part) for part in states.split(lengths)])

    def prefill(self, ids: tuple[int, ...]) -> SharedPrefix | None:
        if not ids:
            return None
        prefix = SharedPrefix(len(ids), self.device)
        self.hidden_states(
            torch.tensor(ids, device=self.device), torch.arange(len(ids), device=self.device), prefix
        )
        return prefix

    def hidden_states(self, ids: Tensor, positions: Tensor, layout: AttentionLayout) -> Tensor:
        body = self.language_model.base_model
        output = body(input_ids=ids[None], position_ids=positions[None], use_cache=False, layout=layout)
        hidden: Tensor = output.last_hidden_state.squeeze(0)
        return hidden


def _top(blocks: Iterable[Tensor], count: int) -> tuple[Tensor, Tensor]:
    values, ids = zip(*(rows.topk(min(count, rows.shape[1])) for rows in blocks), strict=True)
    return torch.cat(values), torch.cat(ids)


def _mean_without_sink(states: Tensor) -> Tensor:
    """Average all states but the first, or return zeros if there is no other.

    The first is an attention sink, often a hundred times as large as the others, so with it a mean measures 1/length.
    """
    return states[1:].sum(0) / max(1, len(states) - 1)


def _watched(watches: Sequence[TokenQuery], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Return the watches' positions, all watched tokens, and a [watches, tokens] mask of who watches which."""
    tokens = sorted({token for watch in watches for token in watch.tokens})
    wanted = [[token in own for token in tokens] for own in (set(watch.tokens) for watch in watches)]
    places = [watch.place for watch in watches]
    return (
        torch.tensor(places, device=device),
        torch.tensor(tokens, device=device),
        torch.tensor(wanted, device=device),
    )


def _masked_logsumexp(logits: Tensor, wanted: Tensor) -> Tensor:
    return logits.masked_fill(~wanted, -torch.inf).logsumexp(1)
