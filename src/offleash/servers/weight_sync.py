"""Sending the learner's weights to the servers through a folder, and checking that they use them."""

import shutil
import uuid
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from offleash.engine.learner import Learner
from offleash.engine.packing import Continuation
from offleash.engine.sampling.base import Completion, Request, SamplingParams
from offleash.engine.weights import save_for_sampling
from offleash.errors import OffleashError
from offleash.records.seeds import derive_seed
from offleash.servers.client import VERSION_PREFIX, Server, Version
from offleash.servers.pool import ServerPool
from offleash.servers.trial_weights import trial_weights

_PROBES, _PROBE_TOKENS = 4, 32
_ROUNDING = 1e-3


def fresh_prefix() -> str:
    """Return a unique prefix for version names, so that not even a run and its resumption share a name."""
    return f"{VERSION_PREFIX}{uuid.uuid4().hex[:12]}"


class WeightSync:
    def __init__(
        self, learner: Learner, pool: ServerPool, folder: Path, largest_gap: float, *, unties: bool = False
    ) -> None:
        self._unties = unties
        self.learner, self._pool, self._folder, self._largest_gap = learner, pool, folder, largest_gap
        self._prefix, self._version = fresh_prefix(), Version("")

    def update(self, requests: Sequence[Request], sampling: SamplingParams) -> None:
        """Make the servers load the current weights, and test a new version on some of the requests' prompts."""
        name = f"{self._prefix}-{self.learner.version}"
        if name == self._version.name:
            self._pool.load_version(self._version)
            return
        if not self._version.name:
            self._prove_that_weights_arrive(requests, SamplingParams(sampling.max_new_tokens))
        self._send(name)
        self._check(requests, SamplingParams(sampling.max_new_tokens, self.learner.temperature))

    def _send(self, name: str) -> None:
        folder, before = self._folder / name, self._version.name
        save_for_sampling(self.learner, folder, unties=self._unties)
        kind = "adapter" if self.learner.policy.has_adapter else "weights"
        self._version = Version(name, **{kind: str(folder)})
        self._pool.load_version(self._version)
        if before:
            shutil.rmtree(self._folder / before)

    def _prove_that_weights_arrive(self, requests: Sequence[Request], sampling: SamplingParams) -> None:
        """Send very different weights once, and require that each server follows them, and not the real ones."""
        with trial_weights(self.learner):
            self._send(f"{self._prefix}-trial")
            probes = self._probes(requests, sampling)
            gaps = {server: self._gap(completions, 1) for server, completions in probes.items()}
        for server, gap in gaps.items():
            if not gap <= min(self._largest_gap, 2 * self._gap(probes[server], 1) + _ROUNDING):
                raise OffleashError(
                    f"The server {server.name} is not sampling from the weights being trained: after it was sent "
                    f"trial weights, its log-probabilities were {gap:.2g} from the trainer's on average. Restart it "
                    "on the same model, without quantisation, and repeat the command. vLLM for CPUs does not reload "
                    "an output layer that is tied to the embedding, so there give --lora-rank or --vllm. "
                    "If rounding explains the gap, raise --max-logprob-gap."
                )

    def _check(self, requests: Sequence[Request], sampling: SamplingParams) -> None:
        for server, completions in self._probes(requests, sampling).items():
            gap = self._gap(completions, sampling.temperature)
            if sampling.temperature != 1 and self._gap(completions, 1) < gap / 2 and gap > _ROUNDING:
                raise OffleashError(
                    f"The server {server.name} gives log-probabilities without the temperature. "
                    "Start it with --logprobs-mode processed_logprobs, and repeat the command."
                )
            if not gap <= self._largest_gap:
                raise OffleashError(
                    f"The server {server.name} is not sampling from the weights being trained: its log-probabilities "
                    f"are {gap:.2g} from the trainer's on average. Restart it on the same model, without "
                    "quantisation and with --logprobs-mode processed_logprobs, and repeat the command. "
                    "If rounding explains the gap, raise --max-logprob-gap."
                )

    def _probes(
        self, requests: Sequence[Request], sampling: SamplingParams
    ) -> dict[Server, list[Completion]]:
        chosen = (requests[index * len(requests) // _PROBES] for index in range(_PROBES))
        probes = [
            replace(
                each, seed=derive_seed(each.seed, index), max_tokens=min(_PROBE_TOKENS, each.limit(sampling))
            )
            for index, each in enumerate(chosen)
        ]
        asked = {
            server: [self._pool.submit(probe, sampling, server) for probe in probes]
            for server in self._pool.servers
        }
        return {server: [future.result() for future in futures] for server, futures in asked.items()}

    def _gap(self, completions: Sequence[Completion], temperature: float) -> float:
        """Return the mean absolute difference between the learner's and the server's log-probabilities."""
        keys = [Continuation.whole(each.request.prompt, tuple(each.ids)) for each in completions]
        ours = self.learner.score(keys, temperature)
        theirs = torch.tensor([logprob for completion in completions for logprob in completion.logprobs])
        return (torch.cat([ours[key] for key in keys]) - theirs).abs().mean().item()
