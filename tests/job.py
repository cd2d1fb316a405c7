"""What the processes of one torchrun job run: `job.py FOLDER`. Starting a job takes longer than all of it."""

import json
import os
import random
import sys
from pathlib import Path
from unittest import mock

import tiny
import torch

import offleash
from offleash.engine.distributed.placement import Replicas
from offleash.engine.distributed.sharding import Shards, whole
from offleash.engine.distributed.worker_group import WorkerGroup, in_worker_group
from offleash.engine.kernels import matmul
from offleash.engine.learner import Learner, continuation_of
from offleash.engine.selfcheck import make_policy
from offleash.engine.terms import Clipped, ReferenceKL, Term
from offleash.records.rollout import Turn

UPDATES = {
    f"{architecture}, tied: {tied}, {precision}, sharded: {sharded}": (architecture, tied, precision, sharded)
    for architecture, tied, precision in [
        ("llama", False, torch.float32),
        ("llama", True, torch.float32),
        ("llama", True, torch.bfloat16),
        ("bloom", True, torch.float32),
    ]
    for sharded in (False, True)
}


def start_learner(workers, architecture, tied, precision, sharded):
    # Shards round weights to the nearest and replicas do not, so these start as numbers that need no rounding.
    policy, _ = make_policy(tiny.model(architecture, tie_word_embeddings=tied).to(precision).float())
    sharded = sharded and workers.count > 1
    weights = (
        Shards(policy, workers, precision, policy.device) if sharded else Replicas(policy, workers, precision)
    )
    return Learner(weights, batch_tokens=12, max_grad_norm=0.1, importance_cap=2.0)


def gradient_and_weights(learner):
    """After one step from rest, AdamW's first moment is a tenth of the gradient."""
    moments = [
        whole(learner.optimiser.state[weight]["exp_avg"]).flatten() for weight in learner.trained.values()
    ]
    weights = [whole(weight.detach()).flatten() for weight in learner.trained.values()]
    return 10 * torch.cat(moments), torch.cat(weights)


def held_here(learner):
    parts = (
        getattr(weight, "to_local", lambda weight=weight: weight)() for weight in learner.trained.values()
    )
    return sum(part.numel() for part in parts)


def updates(workers, *case):
    """Uneven work, work for one process only, and none at all."""
    generator = random.Random(0)
    rollouts = [
        tiny.rollout(str(i), (7, 8, 9 + i % 3), turns=(Turn(tiny.words(n, generator), logprobs=(-5.0,) * n),))
        for i, n in enumerate([30, 2, 3, 9, 4, 5, 4])
    ]
    terms = [Term(rollout, Clipped(0.2, 0.2), generator.gauss(), rollout.length) for rollout in rollouts]
    terms += [Term(rollouts[1], ReferenceKL(), 0.5, 0), Term(rollouts[0], Clipped(0.2, 0.2), 0.0, 100)]
    learner = workers.first(workers, start_learner, [case] * workers.count)
    reference, old = learner.frozen_copy(), learner.score(map(continuation_of, terms))
    results = {"states": learner.mean_states([rollout.ids for rollout in rollouts], [1, 2]), "steps": []}
    for part in (terms, terms[1:2] + terms[-2:], terms[-1:]):
        anchor = reference.score(map(continuation_of, part))
        update = learner.step(part, 1e-3, old, anchor)
        readings = {name: torch.cat(values).mean() for name, values in update.token_metrics.items()}
        results["steps"].append(
            {"loss": update.loss, "norm": update.grad_norm, "applied": update.applied, **readings}
        )
        results.setdefault("gradient", workers.all(learner, gradient_and_weights)[0][0])
    return results | {
        "for adam": torch.from_numpy(learner.sketch(terms[:3], for_adam=True).for_adam),
        "weights": [weights for _, weights in workers.all(learner, gradient_and_weights)],
        "reference": torch.cat(list(reference.score(old).values())) - torch.cat(list(old.values())),
        "one state": learner.mean_states([rollouts[1].ids], [0]),
        "held": workers.all(learner, held_here),
    }


def alone(case):
    return updates(WorkerGroup(), *UPDATES[case])


def main(folder):
    with mock.patch.object(matmul, "SMALLEST_WEIGHT", 0):  # As a real model's products go.
        results = in_worker_group(
            lambda workers: {name: updates(workers, *case) for name, case in UPDATES.items()}
        )
    outcomes = {}
    for name, (function, arguments, options) in json.loads((folder / "calls.json").read_text()).items():
        try:
            outcomes[name] = type(getattr(offleash, function)(*arguments, **options, quiet=True)).__name__
        except offleash.OffleashError as error:
            outcomes[name] = str(error)
    torch.save((results, outcomes), folder / f"rank-{os.environ['RANK']}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
